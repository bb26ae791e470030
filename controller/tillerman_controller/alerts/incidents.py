"""Which events make one incident, when people are told of it, and when it is over."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from tillerman_controller.model.events import DEGRADED, OUTAGE, StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.records import Incident, Trouble
from tillerman_controller.model.situation import Situation
from tillerman_core.advice import ECHOES
from tillerman_core.settings.values import Severity

# In units of failure_timeout. A warning waits for what may follow from it, such as a failover.
_GATHER_FOR = 2
# A trouble that is back so soon is the same one.
_SETTLE_FOR = 6
_ECHOES_FOR = 12
_MOST_TROUBLES, _MOST_REMEDIES = 100, 6

_SYMPTOMS = ("server_unreachable", "address_moved")
_NO_WRITES = (
    "promotion_refused",
    "primary_unreachable",
    "promoted_by_hand",
    "stalled",
    "history_broken",
    "no_writer",
    "no_quorum",
    "failover_waiting",
    "failover_failed",
    "failover_rolled_back",
    "switchover_failed",
    "adopt_failed",
)
_NEW_WRITER = ("failover", "adopt")
_REMEDIES = (
    "ready",
    "protected",
    "evicted",
    "in_service",
    "primary_found",
    "errant_acknowledged",
    "errant_cleared",
    "errant_repair",
    "rebuild",
)


def take(
    incidents: Sequence[Incident], event: StoredEvent, operation: Operation | None, s: Situation
) -> list[Incident] | None:
    """The open incidents with this event in its place. None if it is a notice that belongs to none."""
    promotion = operation if event.kind in _NEW_WRITER else None
    if promotion and (outages := [one for one in incidents if _is_ended_by(one, promotion, s)]):
        return [_remedied(one, event) if one in outages else one for one in incidents]
    if event.severity in ("info", "notice"):
        about = [one for one in incidents if event.kind in _REMEDIES and event.server in (None, *_servers(one))]
        return [_remedied(one, event) if one is about[-1] else one for one in incidents] if about else None
    trouble = Trouble(event=event, ended_at=None if event.condition else event.time)
    home = _home_of(incidents, event, s)
    joined = _joined(home or _begun_by(event), trouble)
    if promotion and promotion.old_primary:
        joined = _lasting_while_down(joined, event, promotion.old_primary)
    return [joined if one is home else one for one in incidents] + [joined] * (home is None)


def _begun_by(event: StoredEvent) -> Incident:
    return Incident(
        id=event.id,
        cluster=event.cluster,
        began_at=event.time,
        kind=event.kind,
        severity=event.severity,
        summary=event.message,
        troubles=[],
    )


def _home_of(incidents: Sequence[Incident], event: StoredEvent, s: Situation) -> Incident | None:
    def within(moment: datetime | None, timeouts: int) -> bool:
        return moment is None or (event.time - moment).total_seconds() < timeouts * s.settings.failure_timeout

    def is_repeated(incident: Incident) -> bool:
        return any(_key(one.event) == _key(event) and within(one.ended_at, _SETTLE_FOR) for one in incident.troubles)

    def is_being_gathered(incident: Incident) -> bool:
        return incident.opened_at is None

    def is_echoed(incident: Incident) -> bool:
        upsets_the_cluster = incident.severity == "page" or lead(incident).server is not None
        return event.kind in ECHOES and upsets_the_cluster and within(incident.opened_at, _ECHOES_FOR)

    tests: list[Callable[[Incident], bool]] = [is_repeated, is_being_gathered, is_echoed]
    return next((one for test in tests for one in reversed(incidents) if test(one)), None)


def _key(event: StoredEvent) -> tuple[str | None, ...]:
    """Each failover is news, though each attempt at one is not."""
    return (event.condition or event.kind, event.operation if event.kind == "failover" else event.server)


def _servers(incident: Incident) -> set[str | None]:
    return {one.event.server for one in incident.troubles}


def _is_ended_by(incident: Incident, promotion: Operation, s: Situation) -> bool:
    """It has paged for want of a writer, and that lasted until this promotion began."""
    since = promotion.started_at - timedelta(seconds=s.settings.failure_timeout)
    return incident.opened_at is not None and any(
        one.event.severity == "page" and one.event.kind in _NO_WRITES and (one.ended_at or since) >= since
        for one in incident.troubles
    )


def _remedied(incident: Incident, event: StoredEvent) -> Incident:
    return replace(incident, remedies=[*incident.remedies, event][-_MOST_REMEDIES:])


def _joined(incident: Incident, trouble: Trouble) -> Incident:
    troubles = {_key(one.event): one for one in (*incident.troubles, trouble)}
    return _led(incident, troubles.values())


def _led(incident: Incident, troubles: Iterable[Trouble]) -> Incident:
    """Until it is told, the weightiest trouble leads it."""
    kept = sorted(troubles, key=lambda one: _weight(one.event), reverse=True)[:_MOST_TROUBLES]
    if incident.opened_at:
        return replace(incident, troubles=kept)
    first = kept[0].event
    return replace(incident, troubles=kept, kind=first.kind, severity=first.severity, summary=first.message)


def _weight(event: StoredEvent) -> tuple[bool, ...]:
    return event.severity == "page", event.kind == "failover", event.kind not in ECHOES, event.kind not in _SYMPTOMS


def lead(incident: Incident) -> StoredEvent:
    events = [one.event for one in incident.troubles]
    return next((event for event in events if event.kind == incident.kind), events[0])


def _lasting_while_down(incident: Incident, failover: StoredEvent, old_primary: str) -> Incident:
    """A failover's incident lasts until the old primary is back, even if its silence was told of earlier."""
    key = f"server_unreachable:{old_primary}"
    if any(one.event.condition == key for one in incident.troubles):
        return incident
    down = replace(
        failover, kind="server_unreachable", severity="warning", message="", server=old_primary, condition=key
    )
    return _joined(incident, Trouble(event=down, ended_at=None))


def with_endings(incident: Incident, s: Situation) -> Incident:
    def ended_at(trouble: Trouble) -> datetime | None:
        if trouble.event.condition not in _lasting(s):
            return trouble.ended_at or s.snapshot.wall
        return trouble.ended_at if trouble.ended_at and _has_passed(s, trouble.ended_at, _SETTLE_FOR) else None

    incident = replace(incident, troubles=[replace(one, ended_at=ended_at(one)) for one in incident.troubles])
    # After a silence, only what is still wrong is told.
    lasting = [one for one in incident.troubles if one.ended_at is None and one.event.message]
    return _led(incident, lasting) if lasting and not incident.opened_at and _is_held_back(incident, s) else incident


def _has_passed(s: Situation, moment: datetime, timeouts: int) -> bool:
    return s.seconds_since(moment) >= timeouts * s.settings.failure_timeout


def is_silenced(s: Situation, severity: Severity) -> bool:
    silence = s.state.controls.silence
    return silence is not None and s.snapshot.wall < silence.until and (severity != "page" or silence.pages)


def _is_held_back(incident: Incident, s: Situation) -> bool:
    """What only follows from taking a server out of service is known to whoever did that."""
    events = [one.event for one in incident.troubles]
    planned = all(one.kind in ("not_ready", "no_fit_reader") or one.condition == DEGRADED for one in events)
    in_maintenance = any(map(s.is_away, s.others)) and planned and incident.severity != "page"
    return in_maintenance or is_silenced(s, incident.severity)


def is_due(incident: Incident, s: Situation) -> bool:
    """Whether to send its opening message now."""
    if incident.opened_at or _is_held_back(incident, s):
        return False
    failing_over = s.state.operation is not None and s.state.operation.kind == "failover"
    # Servers that come back together are often refused for a moment, and that page would advise a loss of data.
    if incident.kind == "promotion_refused" and incident.severity == "page":
        return _has_passed(s, lead(incident).time, 1) and not failing_over
    return incident.severity == "page" or (_has_passed(s, incident.began_at, _GATHER_FOR) and not failing_over)


def _deciding(incident: Incident) -> list[Trouble]:
    """A page is over when its cause is, whatever lesser thing is still wrong."""
    pages = [one for one in incident.troubles if one.event.severity == "page" and one.event.condition]
    pages = [] if incident.kind == "failover" else pages
    return pages or [one for one in incident.troubles if one.event.kind not in ECHOES] or incident.troubles


def new_writer(incident: Incident) -> StoredEvent | None:
    return next((event for event in incident.remedies if event.kind in _NEW_WRITER), None)


def over_since(incident: Incident, s: Situation) -> datetime | None:
    if promotion := new_writer(incident):
        return promotion.time
    endings = [one.ended_at for one in _deciding(incident)]
    returning = {name for name, one in s.state.members.maintenance.items() if one.phase == "returning"}
    if None in endings or s.state.operation or _servers(incident) & {*s.state.rebuilds.running, *returning}:
        return None
    last = max(filter(None, endings))
    # Nobody needs to hear of what came and went during a silence.
    unheard = incident.opened_at is None and _is_held_back(incident, s)
    # A server that is just back has yet to pass a barrier, and the closing would call the cluster not ready.
    calm_since = max([last, *(one.time for one in incident.remedies)])
    return last if unheard or _has_passed(s, calm_since, _SETTLE_FOR) else None


def needs_closing(incident: Incident) -> bool:
    """A warning that left nothing wrong, such as a refused request, is one message."""
    return incident.severity == "page" or any(one.event.condition for one in incident.troubles)


def _lasting(s: Situation) -> set[str]:
    """The keys of the conditions that hold."""
    holds = {
        DEGRADED: s.state.protection.degraded and s.lossless,
        OUTAGE: not s.primary_is_open or (s.state.operation is not None and s.state.operation.kind == "failover"),
    }
    return {*s.state.announced.conditions, *(key for key in holds if holds[key] and s.may_operate)}
