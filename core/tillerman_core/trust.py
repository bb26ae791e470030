"""TLS contexts for tillerman's outgoing connections."""

import ssl
from functools import cache
from pathlib import Path


def client_context(ca: Path | str | None, verify_identity: bool = True) -> ssl.SSLContext:
    """A context that verifies the server against `ca`, or against the system's authorities if that is None."""
    context = ssl.create_default_context(cafile=ca)
    # From Python 3.13 on the default refuses a CA with no key-usage extension, as many private ones are.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # So the file may hold a server's own certificate, or an intermediate authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = verify_identity
    return context


@cache
def if_offered() -> ssl.SSLContext:
    """A context like MySQL's ssl-mode=PREFERRED: it encrypts if the server can, and verifies nothing."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
