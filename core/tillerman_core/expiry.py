"""When certificates run out."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from cryptography import x509

WARNING_PERIOD, PAGE_PERIOD = timedelta(days=31), timedelta(days=2)
ADVICE = "replace it; if tillerman made it, run `tillerman tls renew` on the controller's host"
# By a description of each certificate.
Expiries = Mapping[str, datetime]


def ends_of(pem: bytes) -> list[datetime]:
    """When each certificate in `pem` expires. Empty for odd certificates that OpenSSL accepts but this cannot parse."""
    try:
        return [certificate.not_valid_after_utc for certificate in x509.load_pem_x509_certificates(pem)]
    except (ValueError, x509.InvalidVersion):
        return []


def warnings(expiries: Expiries, now: datetime) -> dict[str, str]:
    """A warning with its fix for each certificate that expires within a month, by the certificate's description."""
    return {what: f"{text}. {ADVICE[0].upper()}{ADVICE[1:]}" for what, text in running_out(expiries, now).items()}


def running_out(expiries: Expiries, now: datetime) -> dict[str, str]:
    return {
        what: f"{what} {'expires' if end > now else 'has expired'} on {end:%Y-%m-%d at %H:%M} UTC"
        for what, end in expiries.items()
        if end - now <= WARNING_PERIOD
    }
