"""How every client of tillerman's verifies the other side."""

import ssl
from pathlib import Path


def client_context(ca: Path | str | None) -> ssl.SSLContext:
    """With no `ca`, the system's authorities are trusted."""
    context = ssl.create_default_context(cafile=ca)
    # From Python 3.13 on the default refuses a CA with no key-usage extension, as many private ones are.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
