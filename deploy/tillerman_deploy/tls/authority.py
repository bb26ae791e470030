"""tillerman's private certificate authority."""

import ipaddress
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tillerman_core.errors import UsageError

CA, CA_KEY = "ca.pem", "ca.key"
# Safari refuses a certificate that lasts longer than 825 days.
LIFETIME, CA_LIFETIME = timedelta(days=730), timedelta(days=20 * 365)
_CLOCKS_MAY_DIFFER_BY = timedelta(days=1)
_ORGANIZATION = x509.NameAttribute(NameOID.ORGANIZATION_NAME, "tillerman")
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
_SERVER_AND_CLIENT = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])

Key = ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class Issued:
    certificate: str
    key: str = field(repr=False)


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: Key = field(repr=False)

    @classmethod
    def new(cls) -> "Authority":
        return cls._self_signed(_named(f"authority {secrets.token_hex(4)}"), ec.generate_private_key(ec.SECP256R1()))

    @classmethod
    def _self_signed(cls, name: x509.Name, key: Key) -> "Authority":
        extensions = x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES
        return cls(_sign(name, key, name, key.public_key(), CA_LIFETIME, extensions), key)

    @classmethod
    def load(cls, folder: Path) -> "Authority":
        try:
            certificate = x509.load_pem_x509_certificate((folder / CA).read_bytes())
            key = serialization.load_pem_private_key((folder / CA_KEY).read_bytes(), password=None)
        except OSError as error:
            raise UsageError(
                f"cannot read {error.filename}: {error.strerror}. Run this as root where `init` or `tls init` made "
                f"{CA} and {CA_KEY}, or copy both here. A certificate of your own authority has to come from there"
            ) from None
        except (ValueError, TypeError):
            raise UsageError(f"{CA} or {CA_KEY} in {folder} is not PEM, or has a passphrase; restore them") from None
        if not isinstance(key, Key) or key.public_key() != certificate.public_key():
            raise UsageError(f"{CA} and {CA_KEY} in {folder} are not a pair that tillerman made; restore them")
        return cls(certificate, key)

    def files(self) -> dict[str, str]:
        return {CA: pem_of(self.certificate), CA_KEY: _pem_of_key(self.key)}

    def issue(self, hosts: Iterable[str], lifetime: timedelta = LIFETIME) -> Issued:
        key, names = ec.generate_private_key(ec.SECP256R1()), list(dict.fromkeys(hosts))
        known_as = x509.SubjectAlternativeName(map(_alternative_name, names))
        return Issued(self._certify(_named(names[0][:64]), key.public_key(), known_as, lifetime), _pem_of_key(key))

    def renew(self, old: x509.Certificate) -> str:
        """For the same key, since systemd hands a service its credentials only at a start."""
        key, names = old.public_key(), old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert isinstance(key, ec.EllipticCurvePublicKey)
        return self._certify(old.subject, key, names, LIFETIME)

    def prolonged(self) -> "Authority":
        """With the same name and key, so that the old copies of its certificate work until they expire."""
        outlasts_a_renewal = self.certificate.not_valid_after_utc > datetime.now(UTC) + 2 * LIFETIME
        return self if outlasts_a_renewal else self._self_signed(self.certificate.subject, self.key)

    def _certify(
        self, name: x509.Name, key: ec.EllipticCurvePublicKey, hosts: x509.SubjectAlternativeName, lifetime: timedelta
    ) -> str:
        return pem_of(_sign(self.certificate.subject, self.key, name, key, lifetime, (hosts, _SERVER_AND_CLIENT)))


def is_tillermans(ca: x509.Certificate) -> bool:
    return _ORGANIZATION in ca.subject


def has_signed(ca: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(ca)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def pem_of(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _pem_of_key(key: Key) -> str:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, *plain).decode()


def _sign(
    issuer: x509.Name,
    signer: Key,
    name: x509.Name,
    key: ec.EllipticCurvePublicKey,
    lifetime: timedelta,
    extensions: Iterable[x509.ExtensionType],
) -> x509.Certificate:
    today = datetime.now(UTC)
    draft = x509.CertificateBuilder(
        issuer, name, key, x509.random_serial_number(), today - _CLOCKS_MAY_DIFFER_BY, today + lifetime
    )
    own_id = x509.SubjectKeyIdentifier.from_public_key(key)
    for extension in (*extensions, own_id, x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())):
        draft = draft.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return draft.sign(signer, hashes.SHA256())


def _named(text: str) -> x509.Name:
    """Never a common name, which etcd's gateway refuses in a client's certificate."""
    return x509.Name([_ORGANIZATION, x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.rstrip("."))
