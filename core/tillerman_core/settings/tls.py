"""Certificates. They are read with the settings, so a mistake shows at once and a reload takes new ones up."""

import ipaddress
import ssl
from collections.abc import Iterable
from typing import Self
from urllib.parse import urlsplit

from pydantic import PrivateAttr, model_validator

from tillerman_core.settings.values import FilePath, Section
from tillerman_core.trust import client_context


class TlsSettings(Section):
    """The other side is always verified, by its name too. With no `ca`, against the system's authorities."""

    ca: FilePath | None = None
    certificate: FilePath | None = None
    key: FilePath | None = None
    _context: ssl.SSLContext = PrivateAttr()

    @model_validator(mode="after")
    def _read(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("needs both a certificate and its key, or neither")
        try:
            self._context = client_context(self.ca)
        except OSError as error:
            raise ValueError(f"names the ca {self.ca}, {_fault(error)}") from None
        try:
            if self.certificate:
                # With an empty password, an encrypted key fails instead of being asked about.
                self._context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise ValueError(
                f"names the certificate {self.certificate} and the key {self.key}, {_fault(error)}"
            ) from None
        return self

    @property
    def context(self) -> ssl.SSLContext:
        """A client's."""
        return self._context


def _fault(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return "which must be PEM, belong together, and have no passphrase"
    return f"which cannot be read: {error.strerror}"


def context_of(tls: TlsSettings | None) -> ssl.SSLContext | None:
    return tls.context if tls else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_plain(url: str) -> bool:
    return url.startswith("http:") and not is_loopback(urlsplit(url).hostname or "")


def check_scheme(urls: Iterable[str], tls: TlsSettings | None) -> None:
    if tls and any(url.startswith("http:") for url in urls):
        raise ValueError("has tls, which a URL with http:// would not use; write https://")
