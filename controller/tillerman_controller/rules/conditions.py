"""What can be wrong with a cluster of any topology."""

from collections.abc import Iterator

from tillerman_controller.model.events import Event
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import NoPromotion
from tillerman_core import expiry
from tillerman_core.conditions import Condition
from tillerman_core.errors import Refused

_TLS_FIX = "check the certificates, and tls in [clusters.{}]. To trust a new one, run `tillerman tls init` on each host"
# By MySQL's error number.
_LOGIN_FIXES = {1045: "check user and password in [clusters.{}]", 2026: _TLS_FIX, 3159: _TLS_FIX}
# In units of failure_timeout. In a storm of short connections, many looks find a place free.
_FULL_FOR = 3


def of_logins(situation: Situation) -> Iterator[Event]:
    denied = {
        name: track.failure
        for name, track in situation.snapshot.servers.items()
        if track.failure and track.failure.kind == "denied" and not situation.is_left_alone(name)
    }
    if failure := next(iter(denied.values()), None):
        fix, user = _LOGIN_FIXES.get(failure.number, "check its grants").format(situation.name), situation.settings.user
        yield situation.report(Condition.LOGIN_REFUSED, servers=", ".join(denied), user=user, failure=failure, fix=fix)


def of_certificates(situation: Situation) -> Iterator[Event]:
    expiries, wall = situation.snapshot.expiries, situation.snapshot.wall
    for what, warning in expiry.warnings(expiries, wall).items():
        is_soon = expiries[what] - wall < expiry.PAGE_PERIOD
        found = Condition.CERTIFICATE_EXPIRES_SOON if is_soon else Condition.CERTIFICATE_EXPIRES
        yield situation.report(found, key=f"{found.kind}:{found.severity}:{what}", warning=warning)


def of_server(situation: Situation, name: str) -> Iterator[Event]:
    track, is_primary = situation.snapshot.servers[name], name == situation.state.primary
    if situation.is_down(name):
        yield situation.report(Condition.UNREACHABLE, name, failure=track.failure)
    elif track.failure and track.failure.kind == "error" and not track.failure.rejects_queries:
        yield situation.report(Condition.SERVER_ERROR, name, failure=track.failure)
    elif track.status and _was_full_lately(situation, name):
        yield situation.report(Condition.TOO_MANY_CONNECTIONS, name)
    elif refusals := _unexplained_refusals(situation, name):
        hosts = sorted(refusals)
        yield situation.report(Condition.CLIENTS_REFUSED, name, hosts=" and ".join(hosts), refusal=refusals[hosts[0]])
    if error := situation.snapshot.repair_errors.get(name):
        yield situation.report(Condition.REPAIR_FAILED, name, error=error)
    is_being_fenced = name in situation.state.members.unfenced or (is_primary and situation.state.tenure.fence_begun)
    if (status := situation.settled(name)) and status.is_in_offline_mode and not is_being_fenced:
        yield situation.report(Condition.PRIMARY_OFFLINE if is_primary else Condition.OFFLINE, name)
    elif status and status.sessions_begin_read_only and is_primary and not status.read_only:
        yield situation.report(Condition.SESSIONS_READ_ONLY, name)


def _was_full_lately(situation: Situation, name: str) -> bool:
    full_at = situation.snapshot.servers[name].full_at
    return full_at is not None and situation.snapshot.now - full_at < _FULL_FOR * situation.settings.failure_timeout


def _unexplained_refusals(situation: Situation, name: str) -> dict[str, str]:
    """By proxy host. A fence and offline_mode turn clients away too, and have been told already."""
    status = situation.settled(name)
    if status is None or status.offline or situation.is_left_alone(name):
        return {}
    views = {host: report.servers.get(name) for host, report in situation.serving_reports().items()}
    return {host: view.refusal for host, view in views.items() if view and view.refusal}


def not_promoted(situation: Situation, refusal: Refused, evidence: str) -> NoPromotion:
    name, key = situation.state.primary, f"refused:{refusal.code}"
    page = situation.report(Condition.NOT_PROMOTED, name, key, refusal=refusal, evidence=evidence)
    return NoPromotion(page, str(refusal))
