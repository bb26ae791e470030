"""Scheduled events run on the primary, and only there.

A server disables each event that it replicates, and does not record whether it was enabled at its source. So the
primary's are stored while it lives, and are enabled on its successor.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

from tillerman_controller.model.changes import SwitchEvents
from tillerman_controller.model.events import Event
from tillerman_controller.model.primary import Schedule
from tillerman_controller.model.situation import Situation
from tillerman_core.conditions import Condition
from tillerman_core.observation import ServerStatus
from tillerman_core.schedule import ScheduledEvent

# How far two readings of one event's time may differ, and how far ahead it must lie to be sure that it has not run.
_SAME_TIME, _SURELY_AHEAD = timedelta(seconds=0.5), timedelta(seconds=1)
# In units of failure_timeout.
_TRY_AGAIN_AFTER = 10
_MOST_NAMED = 10


def review(situation: Situation) -> tuple[Situation, list[Event]]:
    primary = situation.settled(situation.state.primary)
    if not situation.settings.manages_replication:
        return situation.with_parts(Schedule()), []
    if primary is None or primary.read_only or not situation.primary_is_open or situation.state.operation:
        return situation, []
    if not situation.state.schedule.to_start:
        return recording(situation, primary), list(_stopped_by_a_restart(situation, primary))
    if not situation.snapshot.events_started:
        return situation, []
    running = {str(event) for event in primary.schedule.running}
    passed_over = [event for event in situation.state.schedule.events if event.due_at and str(event) not in running]
    situation = recording(situation.with_parts(replace(situation.state.schedule, to_start=False)), primary)
    if not passed_over:
        return situation, []
    message = (
        f"{_listed(passed_over)} was to run once, about when {situation.state.primary} became the primary. "
        "It may have run "
        "already, so it was not started. Check its work, and create it again if that is not done"
    )
    return situation, [
        Event(kind="scheduled_events", severity="warning", message=message, server=situation.state.primary)
    ]


def _stopped_by_a_restart(situation: Situation, primary: ServerStatus) -> Iterator[Event]:
    """Warn if events stopped because the primary restarted with its scheduler off. That may be meant, so leave it."""
    schedule, tenure = situation.state.schedule, situation.state.tenure
    has_just_opened = (
        tenure.opened_at is not None and situation.seconds_since(tenure.opened_at) < situation.settings.failure_timeout
    )
    if has_just_opened and schedule.events and not (primary.schedule.running or primary.schedule.problem):
        message = (
            f"{_listed(schedule.events)} no longer runs, "
            f"since {situation.state.primary} has restarted with its "
            "scheduler off. Unless that is meant, set event_scheduler = ON there, and in its option file"
        )
        yield Event(kind="scheduled_events", severity="warning", message=message, server=situation.state.primary)


def recording(situation: Situation, primary: ServerStatus) -> Situation:
    """Store the primary's running events. Keep the stored ones too if the read failed or they have yet to start."""
    stored = {str(event): event for event in situation.state.schedule.events}
    events = dict(stored) if primary.schedule.problem or situation.state.schedule.to_start else {}
    for event in primary.schedule.running:
        known = stored.get(str(event))
        is_unchanged = known and known.due_at and event.due_at and abs(known.due_at - event.due_at) < _SAME_TIME
        events[str(event)] = known if known and is_unchanged else event
    return situation.with_parts(replace(situation.state.schedule, events=list(events.values())))


def next_change(situation: Situation, name: str, status: ServerStatus) -> SwitchEvents | None:
    snapshot, state = situation.snapshot, situation.state
    failed_at, _ = snapshot.event_failures.get(name, (None, ""))
    if failed_at is not None and snapshot.now - failed_at < _TRY_AGAIN_AFTER * situation.settings.failure_timeout:
        return None
    if name != state.primary:
        astray = _astray(situation, name, status)
        return SwitchEvents(name, astray, on=False) if astray and name not in state.rebuilds.half_done else None
    if not state.schedule.to_start or snapshot.events_started or status.read_only or state.operation:
        return None
    later = snapshot.wall + _SURELY_AHEAD
    due = tuple(event for event in state.schedule.events if event.due_at is None or event.due_at > later)
    return SwitchEvents(name, due, on=True)


def _astray(situation: Situation, name: str, status: ServerStatus) -> tuple[ScheduledEvent, ...]:
    """Return the events to disable: all on a former primary, and on a replica only those of the primary."""
    of_the_primary = {str(event) for event in situation.state.schedule.events}
    was_primary = status.source is None and (name in situation.state.members.unfenced or situation.is_quarantined(name))
    return tuple(event for event in status.schedule.running if was_primary or str(event) in of_the_primary)


def for_the_plan(situation: Situation, candidate: str) -> list[str]:
    events = situation.state.schedule.events
    lines = [f"the scheduled event(s) {_listed(events)} will run on {candidate}, and only there"] if events else []
    if situation.primary and situation.primary.schedule.problem:
        lines.append(f"scheduled events may not follow, since {situation.primary.schedule.problem}")
    return lines


def conditions(situation: Situation) -> Iterator[Event]:
    schedule = situation.state.schedule
    for name in situation.settings.servers if situation.settings.manages_replication else ():
        status, is_primary = situation.status(name), name == situation.state.primary
        _, error = situation.snapshot.event_failures.get(name, (None, ""))
        if error and is_primary and schedule.to_start:
            yield situation.report(Condition.EVENTS_NOT_STARTED, name, events=_listed(schedule.events), error=error)
        elif error and status and not is_primary and (astray := _astray(situation, name, status)):
            yield situation.report(Condition.EVENTS_ASTRAY, name, events=_listed(list(astray)), error=error)
        elif is_primary and status and status.schedule.problem:
            yield situation.report(Condition.EVENTS_WOULD_NOT_FOLLOW, name, problem=status.schedule.problem)


def _listed(events: list[ScheduledEvent]) -> str:
    more = len(events) - _MOST_NAMED
    return ", ".join(map(str, events[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")
