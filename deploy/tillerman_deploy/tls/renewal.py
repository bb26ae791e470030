"""`tls renew`: new certificates for the same keys and names, from the same authority."""

from pathlib import Path

from cryptography import x509

from tillerman_core.errors import UsageError
from tillerman_core.settings.controller import ControllerSettings
from tillerman_deploy.tls import authority, names
from tillerman_deploy.tls.authority import CA, Authority
from tillerman_deploy.tls.changes import Changes

_END = "-----END CERTIFICATE-----"


def plan(path: Path, settings: ControllerSettings) -> Changes:
    folder, changes = path.parent, Changes()
    own = (before := Authority.load(folder)).prolonged()
    if own is not before:
        changes.put(folder / CA, authority.pem_of(own.certificate))
        changes.steps.append(
            f"Before {before.certificate.not_valid_after_utc:%Y-%m-%d}, copy {folder / CA} over each copy of it, and "
            "run `tillerman tls init` on each host."
        )
    of_api = settings.api.tls.certificate if settings.api.tls else None
    for file in [*filter(None, [of_api]), *sorted((folder / names.ISSUED).glob("*.pem"))]:
        _renew(changes, own, file)
    if of_api in changes.files:
        changes.steps.insert(0, "Run `systemctl reload tillerman-controller`.")
    changes.steps += [
        f"If {file.stem} uses {file}, copy it there again, and run FLUSH LOCAL SSL on MariaDB or "
        "ALTER INSTANCE RELOAD TLS on MySQL."
        for file in changes.files
        if file.parent.name == names.ISSUED
    ]
    return changes


def _renew(changes: Changes, own: Authority, file: Path) -> None:
    text = file.read_text(errors="replace")
    try:
        old = x509.load_pem_x509_certificate(text.encode())
    except ValueError:
        raise UsageError(f"{file} holds no PEM certificate; remove it, or restore it") from None
    if authority.has_signed(own.certificate, old):
        changes.put(file, own.renew(old) + text.partition(_END)[2].lstrip())
    else:
        changes.notes.append(f"{file} is from another authority, and is left as it is.")
