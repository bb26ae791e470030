"""Certificates. They are read with the settings, so a mistake shows at once and a reload takes new ones up."""

import ipaddress
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import PlainValidator, PrivateAttr, ValidationInfo, model_validator

from tillerman_core import expiry
from tillerman_core.settings.values import FilePath, Section, credential_path, parse_path
from tillerman_core.trust import client_context, if_offered


def _key_path(value: object, info: ValidationInfo) -> Path:
    if isinstance(value, dict) and value.keys() == {"credential"}:
        return credential_path(value["credential"], info)
    return parse_path(value, info)


@dataclass(frozen=True)
class _Loaded:
    # A reload changes nothing unless these differ.
    contents: dict[Path, bytes] = field(repr=False)
    context: ssl.SSLContext = field(compare=False)
    expiries: expiry.Expiries


class TlsSettings(Section):
    """The other side is always verified, by its name too. With no `ca`, against the system's authorities."""

    ca: FilePath | None = None
    certificate: FilePath | None = None
    key: Annotated[Path, PlainValidator(_key_path)] | None = None
    _loaded: _Loaded = PrivateAttr()

    @model_validator(mode="after")
    def _read(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("needs both a certificate and its key, or neither")
        try:
            context = self._new_context()
        except OSError as error:
            raise ValueError(f"names the ca {self.ca}, {_fault(error, 'be PEM')}; restore it from a copy") from None
        try:
            if self.certificate:
                # With an empty password, an encrypted key fails instead of being asked about.
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            unreadable = [path for path in (self.certificate, self.key) if path and not os.access(path, os.R_OK)]
            named = unreadable[0] if unreadable else f"the certificate {self.certificate} and the key {self.key}"
            fault = _fault(error, "be PEM, belong together, and have no passphrase")
            raise ValueError(
                f"names {named}, {fault}; mend that, or remove this key and run `tillerman tls init`"
            ) from None
        contents = {path: path.read_bytes() for path in (self.certificate, self.ca) if path}
        # A chain ends with its first link to expire. A list of authorities may well hold old ones.
        expiries = {
            f"the certificate {path}": decisive(ends)
            for path, decisive in ((self.certificate, min), (self.ca, max))
            if path and (ends := expiry.ends_of(contents[path]))
        }
        self._loaded = _Loaded(contents, context, expiries)
        return self

    def _new_context(self) -> ssl.SSLContext:
        return client_context(self.ca)

    @property
    def context(self) -> ssl.SSLContext:
        """A client's."""
        return self._loaded.context


class ServerTlsSettings(TlsSettings):
    """For database servers. The certificate that MySQL makes for itself names no host."""

    verify_identity: bool = True

    def _new_context(self) -> ssl.SSLContext:
        if not (self.verify_identity or self.ca):
            raise ValueError("needs a ca with verify_identity = false, or anyone's certificate would pass")
        return client_context(self.ca, self.verify_identity)


def _table_or_false(value: object, info: ValidationInfo) -> ServerTlsSettings | Literal[False]:
    """Not left to the union, which would also report a mistake in the table as a value that is not false."""
    if not (value is False or isinstance(value, dict | ServerTlsSettings)):
        raise ValueError("must be a table, or false. Without it, TLS is used wherever a server offers it")
    return False if value is False else ServerTlsSettings.model_validate(value, context=info.context)


ServerTls = Annotated[ServerTlsSettings | Literal[False] | None, PlainValidator(_table_or_false)]


def _fault(error: OSError, rule: str) -> str:
    if isinstance(error, ssl.SSLError):
        return f"which must {rule}"
    return f"which cannot be read: {error.strerror}"


def context_of(tls: TlsSettings | None) -> ssl.SSLContext | None:
    return tls.context if tls else None


def context_for_servers(tls: ServerTls) -> ssl.SSLContext | None:
    return if_offered() if tls is None else context_of(tls or None)


def expiries_of(tables: Iterable[TlsSettings | Literal[False] | None]) -> expiry.Expiries:
    """Of the files as they were when the settings were read."""
    return {what: end for tls in tables if tls for what, end in tls._loaded.expiries.items()}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_plain(url: str) -> bool:
    return url.startswith("http:") and not is_loopback(urlsplit(url).hostname or "")


class HttpSection(Section):
    """A table for a link over which a token or a password goes by HTTP."""

    tls: TlsSettings | None = None
    allow_plain_http: bool = False

    def http_urls(self) -> list[str]:
        raise NotImplementedError

    @model_validator(mode="after")
    def _check_scheme(self) -> Self:
        if self.tls and any(url.startswith("http:") for url in self.http_urls()):
            raise ValueError("has tls, which a URL with http:// would not use; write https://")
        return self

    @property
    def is_plain(self) -> bool:
        """A secret leaves this host unencrypted."""
        return any(map(is_plain, self.http_urls()))


def describe_plain_http(table: str) -> tuple[str, str]:
    """The harm, and the way to TLS."""
    is_ours = table in ("api", "controller")
    fix = "run `tillerman tls init` on this host" if is_ours else f"give it an https:// URL and {table}.tls"
    return f"[{table}] is plain HTTP beyond this host, so secrets can be read on the way", fix
