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
# A trouble that returns within this time counts as the same trouble.
_SETTLE_FOR = 6
_ECHOES_FOR = 12
_MOST_TROUBLES, _MOST_REMEDIES = 100, 6

_SYMPTOMS = ("server_unreachable", "address_moved")
_NO_WRITES = (
    "promotion_refused",
    "primary_unreachable",
    "promoted_by_hand",
    "stalled",
    "primary_cut_off",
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
    "rewind",
)


def take(
    incidents: Sequence[Incident], event: StoredEvent, operation: Operation | None, situation: Situation
) -> list[Incident] | None:
    """Return the open incidents with this event added, or None if it is a notice that belongs to no incident."""
    promotion = operation if event.kind in _NEW_WRITER else None
    if promotion and (outages := [incident for incident in incidents if _is_ended_by(incident, promotion, situation)]):
        return [_remedied(incident, event) if incident in outages else incident for incident in incidents]
    if event.severity in ("info", "notice"):
        about = [
            incident
            for incident in incidents
            if event.kind in _REMEDIES and event.server in (None, *_servers(incident))
        ]
        return (
            [_remedied(incident, event) if incident is about[-1] else incident for incident in incidents]
            if about
            else None
        )
    trouble = Trouble(event=event, ended_at=None if event.condition else event.time)
    home = _home_of(incidents, event, situation)
    joined = _joined(home or _begun_by(event), trouble)
    if promotion and promotion.old_primary:
        joined = _lasting_while_down(joined, event, promotion.old_primary)
    return [joined if incident is home else incident for incident in incidents] + [joined] * (home is None)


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


def _home_of(incidents: Sequence[Incident], event: StoredEvent, situation: Situation) -> Incident | None:
    def within(moment: datetime | None, timeouts: int) -> bool:
        return moment is None or (event.time - moment).total_seconds() < timeouts * situation.settings.failure_timeout

    def is_repeated(incident: Incident) -> bool:
        return any(
            _key(trouble.event) == _key(event) and within(trouble.ended_at, _SETTLE_FOR)
            for trouble in incident.troubles
        )

    def is_being_gathered(incident: Incident) -> bool:
        return incident.opened_at is None

    def is_echoed(incident: Incident) -> bool:
        upsets_the_cluster = incident.severity == "page" or lead(incident).server is not None
        return event.kind in ECHOES and upsets_the_cluster and within(incident.opened_at, _ECHOES_FOR)

    tests: list[Callable[[Incident], bool]] = [is_repeated, is_being_gathered, is_echoed]
    return next((incident for test in tests for incident in reversed(incidents) if test(incident)), None)


def _key(event: StoredEvent) -> tuple[str | None, ...]:
    """Return the key by which repeats are merged. Each completed failover has its own key; failed attempts do not."""
    return (event.condition or event.kind, event.operation if event.kind == "failover" else event.server)


def _servers(incident: Incident) -> set[str | None]:
    return {trouble.event.server for trouble in incident.troubles}


def _is_ended_by(incident: Incident, promotion: Operation, situation: Situation) -> bool:
    """Whether the incident paged for a missing writer, and that trouble lasted until this promotion began."""
    since = promotion.started_at - timedelta(seconds=situation.settings.failure_timeout)
    return incident.opened_at is not None and any(
        trouble.event.severity == "page" and trouble.event.kind in _NO_WRITES and (trouble.ended_at or since) >= since
        for trouble in incident.troubles
    )


def _remedied(incident: Incident, event: StoredEvent) -> Incident:
    return replace(incident, remedies=[*incident.remedies, event][-_MOST_REMEDIES:])


def _joined(incident: Incident, trouble: Trouble) -> Incident:
    troubles = {_key(known.event): known for known in (*incident.troubles, trouble)}
    return _led(incident, troubles.values())


def _led(incident: Incident, troubles: Iterable[Trouble]) -> Incident:
    """Set the incident's troubles. Until it is announced, the most important one gives its kind and summary."""
    kept = sorted(troubles, key=lambda trouble: _weight(trouble.event), reverse=True)[:_MOST_TROUBLES]
    if incident.opened_at:
        return replace(incident, troubles=kept)
    first = kept[0].event
    return replace(incident, troubles=kept, kind=first.kind, severity=first.severity, summary=first.message)


def _weight(event: StoredEvent) -> tuple[bool, ...]:
    return event.severity == "page", event.kind == "failover", event.kind not in ECHOES, event.kind not in _SYMPTOMS


def lead(incident: Incident) -> StoredEvent:
    events = [trouble.event for trouble in incident.troubles]
    return next((event for event in events if event.kind == incident.kind), events[0])


def _lasting_while_down(incident: Incident, failover: StoredEvent, old_primary: str) -> Incident:
    """Keep a failover's incident open until the old primary is back, even if its outage was announced earlier."""
    key = f"server_unreachable:{old_primary}"
    if any(trouble.event.condition == key for trouble in incident.troubles):
        return incident
    down = replace(
        failover, kind="server_unreachable", severity="warning", message="", server=old_primary, condition=key
    )
    return _joined(incident, Trouble(event=down, ended_at=None))


def with_endings(incident: Incident, situation: Situation) -> Incident:
    def ended_at(trouble: Trouble) -> datetime | None:
        if trouble.event.condition not in _lasting(situation):
            return trouble.ended_at or situation.snapshot.wall
        return trouble.ended_at if trouble.ended_at and _has_passed(situation, trouble.ended_at, _SETTLE_FOR) else None

    incident = replace(
        incident, troubles=[replace(trouble, ended_at=ended_at(trouble)) for trouble in incident.troubles]
    )
    # While the incident is held back, drop the troubles that have ended, so that only current ones are announced.
    lasting = [trouble for trouble in incident.troubles if trouble.ended_at is None and trouble.event.message]
    return (
        _led(incident, lasting)
        if lasting and not incident.opened_at and _is_held_back(incident, situation)
        else incident
    )


def _has_passed(situation: Situation, moment: datetime, timeouts: int) -> bool:
    return situation.seconds_since(moment) >= timeouts * situation.settings.failure_timeout


def is_silenced(situation: Situation, severity: Severity) -> bool:
    silence = situation.state.controls.silence
    return silence is not None and situation.snapshot.wall < silence.until and (severity != "page" or silence.pages)


def _is_held_back(incident: Incident, situation: Situation) -> bool:
    """Whether the incident is silenced, or is only an expected effect of taking a server out of service."""
    events = [trouble.event for trouble in incident.troubles]
    planned = all(event.kind in ("not_ready", "no_fit_reader") or event.condition == DEGRADED for event in events)
    in_maintenance = any(map(situation.is_away, situation.others)) and planned and incident.severity != "page"
    return in_maintenance or is_silenced(situation, incident.severity)


def is_due(incident: Incident, situation: Situation) -> bool:
    """Whether to send its opening message now."""
    if incident.opened_at or _is_held_back(incident, situation):
        return False
    failing_over = situation.state.operation is not None and situation.state.operation.kind == "failover"
    # Delay this page: servers that restart together cause brief refusals, and the page would advise losing data.
    if incident.kind == "promotion_refused" and incident.severity == "page":
        return _has_passed(situation, lead(incident).time, 1) and not failing_over
    return incident.severity == "page" or (_has_passed(situation, incident.began_at, _GATHER_FOR) and not failing_over)


def _deciding(incident: Incident) -> list[Trouble]:
    """Return the troubles that must end for the incident to close. A page does not wait for lesser troubles."""
    pages = [trouble for trouble in incident.troubles if trouble.event.severity == "page" and trouble.event.condition]
    pages = [] if incident.kind == "failover" else pages
    return pages or [trouble for trouble in incident.troubles if trouble.event.kind not in ECHOES] or incident.troubles


def new_writer(incident: Incident) -> StoredEvent | None:
    return next((event for event in incident.remedies if event.kind in _NEW_WRITER), None)


def over_since(incident: Incident, situation: Situation) -> datetime | None:
    state = situation.state
    if promotion := new_writer(incident):
        return promotion.time
    endings = [trouble.ended_at for trouble in _deciding(incident)]
    returning = {name for name, entry in state.members.maintenance.items() if entry.phase == "returning"}
    if None in endings or state.operation or _servers(incident) & {*state.rebuilds.running, *returning}:
        return None
    last = max(filter(None, endings))
    # Nobody needs to hear of what came and went during a silence.
    unheard = incident.opened_at is None and _is_held_back(incident, situation)
    # Let things settle: a server that is just back has yet to pass a barrier, and the closing would say not ready.
    calm_since = max([last, *(event.time for event in incident.remedies)])
    return last if unheard or _has_passed(situation, calm_since, _SETTLE_FOR) else None


def needs_closing(incident: Incident) -> bool:
    """Whether to send a closing message. A warning with no lasting condition, such as a refused request, gets none."""
    return incident.severity == "page" or any(trouble.event.condition for trouble in incident.troubles)


def _lasting(situation: Situation) -> set[str]:
    """The keys of the conditions that hold."""
    holds = {
        DEGRADED: situation.state.protection.degraded and situation.wants_semi_sync,
        OUTAGE: not situation.primary_is_open
        or (situation.state.operation is not None and situation.state.operation.kind == "failover"),
    }
    return {*situation.state.announced.conditions, *(key for key in holds if holds[key] and situation.may_operate)}
