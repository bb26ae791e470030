"""A replication channel's TLS options. `word` is how the server spells the source: Source or Master."""

from dataclasses import replace

from tillerman_core.database import Upstream
from tillerman_core.observation import ChannelTls
from tillerman_mysql.connection import Row, quote

# By the option of CHANGE REPLICATION SOURCE: its column in the replica's status.
_TLS_COLUMNS = {"ca": "CA_File", "capath": "CA_Path"} | {
    option: option for option in ("cert", "key", "cipher", "crl", "crlpath")
}


def tls_options(word: str, upstream: Upstream) -> str:
    """The TLS options for CHANGE REPLICATION SOURCE or CHANGE MASTER. An option left out keeps its value."""
    tls = upstream.tls
    if upstream.ca:
        tls = replace(tls or ChannelTls(), ca=upstream.ca, verifies_source=True)
    if tls is None:
        return ""
    texts = (f", {word}_SSL_{name.upper()} = {quote(text)}" for name in _TLS_COLUMNS if (text := getattr(tls, name)))
    return f", {word}_SSL = 1, {word}_SSL_VERIFY_SERVER_CERT = {tls.verifies_source:d}{''.join(texts)}"


def read_tls(row: Row, word: str) -> ChannelTls | None:
    if row[f"{word}_SSL_Allowed"] != "Yes":
        return None
    # The two servers differ in the case of some of these names.
    values = {column.lower(): value for column, value in row.items()}
    texts = {name: values[f"{word}_SSL_{column}".lower()] for name, column in _TLS_COLUMNS.items()}
    return ChannelTls(row[f"{word}_SSL_Verify_Server_Cert"] == "Yes", **texts)
