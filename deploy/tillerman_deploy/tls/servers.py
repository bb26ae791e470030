"""Finds what a cluster's servers can be verified against."""

import asyncio
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from tillerman_core.observation import ServerError
from tillerman_core.trust import client_context, if_offered
from tillerman_deploy.admin import CONNECT_TIMEOUT
from tillerman_deploy.tls import authority, names
from tillerman_mysql.connection import Connection, Login

Chain = Sequence[x509.Certificate]


@dataclass(frozen=True)
class Trust:
    # PEM. Empty if the servers cannot all be verified.
    certificates: str = ""
    verify_identity: bool = True
    # The hosts of the servers that have no certificate to go by.
    lacking: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def settings(self, cluster: str) -> dict[str, object]:
        return {"ca": names.trusted_by(cluster)} | ({} if self.verify_identity else {"verify_identity": False})


async def learn(logins: Mapping[str, Login], own_ca: x509.Certificate | None, earlier: Chain = ()) -> Trust:
    """What each server shows now is trusted, and so is `earlier`: a server that is down keeps its certificate."""
    answers = dict(zip(logins, await asyncio.gather(*map(_shown_to, logins.values())), strict=True))
    shown = {name: chain for name, chain in answers.items() if not isinstance(chain, ServerError)}
    lacking = [name for name, chain in shown.items() if not chain]
    obstacles = [f"{name} offers no TLS with a lasting certificate" for name in lacking]
    obstacles += [f"{name}: {answers[name]}" for name in answers.keys() - shown.keys() if not earlier]
    if obstacles:
        return _unverified(obstacles, [logins[name].address.host for name in lacking])
    anchors = {name: _anchor(chain, own_ca) for name, chain in shown.items()}
    unexpired = [certificate for certificate in earlier if certificate.not_valid_after_utc > datetime.now(UTC)]
    trusted = "".join(map(authority.pem_of, dict.fromkeys([*filter(None, [own_ca]), *unexpired, *anchors.values()])))
    for verify_identity in (True, False):
        if not (refusals := await _refusals({name: logins[name] for name in shown}, trusted, verify_identity)):
            return Trust(
                trusted, verify_identity, notes=[_describe(name, anchors[name], shown[name]) for name in shown]
            )
    return _unverified(refusals, [])


def _unverified(obstacles: list[str], lacking: list[str]) -> Trust:
    note = f"No way to verify the servers was found: {'; '.join(obstacles)}. `tillerman doctor` has the fix."
    return Trust(lacking=lacking, notes=[note])


def _anchor(chain: Chain, own_ca: x509.Certificate | None) -> x509.Certificate:
    """The highest authority that a server shows, so that its certificate can be replaced.

    Not the one that MySQL makes for itself: that has the same name on every server, and OpenSSL tries only one of them.
    """
    if own_ca and authority.has_signed(own_ca, chain[0]):
        return own_ca
    return chain[0] if "Auto_Generated" in chain[0].issuer.rfc4514_string() else chain[-1]


def _describe(name: str, anchor: x509.Certificate, chain: Chain) -> str:
    what = "its own certificate" if anchor == chain[0] else "the authority"
    fingerprint = anchor.fingerprint(hashes.SHA256()).hex(":").upper()
    return f"{name} is verified against {what} {anchor.subject.rfc4514_string()}, SHA-256 {fingerprint}."


async def _shown_to(login: Login) -> Chain | ServerError:
    """With a login, since a bare handshake counts against max_connect_errors."""
    try:
        connection = await Connection.open(replace(login, tls=login.tls or if_offered()), CONNECT_TIMEOUT)
        try:
            return [x509.load_pem_x509_certificate(pem.encode()) for pem in await connection.certificates()]
        finally:
            connection.quit()
    except ServerError as error:
        return error
    except (ValueError, x509.InvalidVersion):
        return ServerError("error", "its certificate cannot be read")


async def _refusals(logins: Mapping[str, Login], trusted: str, verify_identity: bool) -> list[str]:
    """Verification is turned on only once it has been seen to let every server in."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(trusted, file=file, flush=True)
        context = client_context(file.name, verify_identity)
    answers = await asyncio.gather(*(_shown_to(replace(login, tls=context)) for login in logins.values()))
    return [
        f"{name}: {answer}" for name, answer in zip(logins, answers, strict=True) if isinstance(answer, ServerError)
    ]
