"""A lab's own authority, and a certificate for each of its nodes."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

_USES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")


def write(folder: Path, addresses: dict[str, str]) -> None:
    """`ca.pem`, and NAME.pem with NAME.key for each. Those hold for loopback too."""
    folder.mkdir(exist_ok=True)
    own_key, own_name = ec.generate_private_key(ec.SECP256R1()), _named(NameOID.ORGANIZATION_NAME, "tillerman lab")

    def sign(name: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        today = datetime.now(UTC)
        draft = x509.CertificateBuilder(
            own_name,
            name,
            key.public_key(),
            x509.random_serial_number(),
            today - timedelta(days=1),
            today + timedelta(days=90),
        )
        keys = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        for extension in (*extensions, keys, x509.AuthorityKeyIdentifier.from_issuer_public_key(own_key.public_key())):
            draft = draft.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return draft.sign(own_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs = x509.KeyUsage(
        **dict.fromkeys((*_USES, "encipher_only", "decipher_only"), False), key_cert_sign=True, crl_sign=True
    )
    (folder / "ca.pem").write_bytes(sign(own_name, own_key, x509.BasicConstraints(ca=True, path_length=0), signs))
    for node, address in addresses.items():
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(
            [x509.IPAddress(ipaddress.ip_address(one)) for one in (address, "127.0.0.1")]
        )
        (folder / f"{node}.pem").write_bytes(sign(_named(NameOID.ORGANIZATIONAL_UNIT_NAME, node), key, names))
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / f"{node}.key").write_bytes(key.private_bytes(serialization.Encoding.PEM, *plain))


def _named(kind: x509.ObjectIdentifier, text: str) -> x509.Name:
    """Never a common name, which etcd's gateway refuses in a client's certificate."""
    return x509.Name([x509.NameAttribute(kind, text)])
