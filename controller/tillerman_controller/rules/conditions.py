"""What can be wrong with a cluster of any topology."""

from collections.abc import Iterator

from tillerman_controller.model.events import Event, condition
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import NoPromotion
from tillerman_core import expiry
from tillerman_core.errors import Refused
from tillerman_core.settings.values import Severity

_CHECK_CERTIFICATES = (
    "check the certificates, and tls in [clusters.{}]. To trust a new one, run `tillerman tls init` on each host"
)


def of_logins(situation: Situation) -> Iterator[Event]:
    failures = {name: track.failure for name, track in situation.snapshot.servers.items() if track.failure}
    denied = [
        name for name, failure in failures.items() if failure.kind == "denied" and not situation.is_left_alone(name)
    ]
    if denied:
        failure = failures[denied[0]]
        fix = (
            f"check user and password in [clusters.{situation.name}]" if failure.number == 1045 else "check its grants"
        )
        fix = _CHECK_CERTIFICATES.format(situation.name) if failure.number in (2026, 3159) else fix
        yield condition(
            "login_refused",
            "page",
            f"{', '.join(denied)} refused the account {situation.settings.user!r}: {failure}; {fix}",
        )


def of_certificates(situation: Situation) -> Iterator[Event]:
    for what, message in expiry.warnings(situation.snapshot.expiries, situation.snapshot.wall).items():
        severity: Severity = (
            "page" if situation.snapshot.expiries[what] - situation.snapshot.wall < expiry.PAGE_PERIOD else "warning"
        )
        yield condition("certificate_expires", severity, message, key=f"certificate_expires:{severity}:{what}")


def of_server(situation: Situation, name: str) -> Iterator[Event]:
    track = situation.snapshot.servers[name]
    if situation.is_down(name):
        yield condition("server_unreachable", "warning", f"{name} is unreachable: {track.failure}", name)
    elif track.failure and track.failure.kind == "error" and not track.failure.rejects_queries:
        yield condition("server_error", "warning", f"{name} is alive, but answers with an error: {track.failure}", name)
    elif track.status and track.status.connections_full:
        message = f"{name} is alive, but has too many connections and refuses new clients"
        yield condition("too_many_connections", "warning", message, name)
    if error := situation.snapshot.repair_errors.get(name):
        yield condition("repair_failed", "warning", f"{name} could not be put right: {error}", name)
    is_being_fenced = name in situation.state.members.unfenced or (
        name == situation.state.primary and situation.state.tenure.fence_begun
    )
    if (status := situation.settled(name)) and status.offline and not is_being_fenced:
        message = f"{name} turns applications away. To undo that, run SET GLOBAL offline_mode = 0 on it"
        yield condition("offline_mode", "page" if name == situation.state.primary else "warning", message, name)


def not_promoted(situation: Situation, refusal: Refused, evidence: str) -> NoPromotion:
    message = f"the primary is dead and nothing is promoted: {refusal}. Evidence: {evidence}"
    page = condition("promotion_refused", "page", message, situation.state.primary, key=f"refused:{refusal.code}")
    return NoPromotion(page, str(refusal))
