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
from tillerman_core.observation import ServerStatus
from tillerman_core.schedule import ScheduledEvent

# How far two readings of one event's time may differ, and how far ahead it must lie to be sure that it has not run.
_SAME_TIME, _SURELY_AHEAD = timedelta(seconds=0.5), timedelta(seconds=1)
# In units of failure_timeout.
_TRY_AGAIN_AFTER = 10
_MOST_NAMED = 10


def review(s: Situation) -> tuple[Situation, list[Event]]:
    primary = s.settled(s.state.primary)
    if not s.settings.manages_replication:
        return s.storing(Schedule()), []
    if primary is None or primary.read_only or not s.primary_is_open or s.state.operation:
        return s, []
    if not s.state.schedule.to_start:
        return recording(s, primary), list(_stopped_by_a_restart(s, primary))
    if not s.snapshot.events_started:
        return s, []
    running = {str(event) for event in primary.schedule.running}
    passed_over = [event for event in s.state.schedule.events if event.due_at and str(event) not in running]
    s = recording(s.storing(replace(s.state.schedule, to_start=False)), primary)
    if not passed_over:
        return s, []
    message = (
        f"{_listed(passed_over)} was to run once, about when {s.state.primary} became the primary. It may have run "
        "already, so it was not started. Check its work, and create it again if that is not done"
    )
    return s, [Event(kind="scheduled_events", severity="warning", message=message, server=s.state.primary)]


def _stopped_by_a_restart(s: Situation, primary: ServerStatus) -> Iterator[Event]:
    """The scheduler may have been on only until then. Perhaps that is meant, so it is named and left."""
    has_just_opened = (
        s.state.tenure.opened_at is not None and s.seconds_since(s.state.tenure.opened_at) < s.settings.failure_timeout
    )
    if has_just_opened and s.state.schedule.events and not (primary.schedule.running or primary.schedule.problem):
        message = (
            f"{_listed(s.state.schedule.events)} no longer runs, since {s.state.primary} has restarted with its "
            "scheduler off. Unless that is meant, set event_scheduler = ON there, and in its option file"
        )
        yield Event(kind="scheduled_events", severity="warning", message=message, server=s.state.primary)


def recording(s: Situation, primary: ServerStatus) -> Situation:
    """A list that could not be read takes nothing away from the stored one, nor does one that is yet to be started."""
    stored = {str(event): event for event in s.state.schedule.events}
    events = dict(stored) if primary.schedule.problem or s.state.schedule.to_start else {}
    for event in primary.schedule.running:
        known = stored.get(str(event))
        is_unchanged = known and known.due_at and event.due_at and abs(known.due_at - event.due_at) < _SAME_TIME
        events[str(event)] = known if known and is_unchanged else event
    return s.storing(replace(s.state.schedule, events=list(events.values())))


def next_change(s: Situation, name: str, status: ServerStatus) -> SwitchEvents | None:
    failed_at, _ = s.snapshot.event_failures.get(name, (None, ""))
    if failed_at is not None and s.snapshot.now - failed_at < _TRY_AGAIN_AFTER * s.settings.failure_timeout:
        return None
    if name != s.state.primary:
        astray = _astray(s, name, status)
        return SwitchEvents(name, astray, on=False) if astray and name not in s.state.rebuilds.half_done else None
    if not s.state.schedule.to_start or s.snapshot.events_started or status.read_only or s.state.operation:
        return None
    later = s.snapshot.wall + _SURELY_AHEAD
    due = tuple(event for event in s.state.schedule.events if event.due_at is None or event.due_at > later)
    return SwitchEvents(name, due, on=True)


def _astray(s: Situation, name: str, status: ServerStatus) -> tuple[ScheduledEvent, ...]:
    """All of a former primary's. A replica may have events of its own, which are left."""
    of_the_primary = {str(event) for event in s.state.schedule.events}
    was_primary = status.source is None and (name in s.state.members.unfenced or s.is_quarantined(name))
    return tuple(event for event in status.schedule.running if was_primary or str(event) in of_the_primary)


def for_the_plan(s: Situation, candidate: str) -> list[str]:
    events = s.state.schedule.events
    lines = [f"the scheduled event(s) {_listed(events)} will run on {candidate}, and only there"] if events else []
    if s.primary and s.primary.schedule.problem:
        lines.append(f"scheduled events may not follow, since {s.primary.schedule.problem}")
    return lines


def troubles(s: Situation) -> Iterator[tuple[str, str]]:
    """A server, and what is wrong with its events."""
    grant = "`tillerman doctor --fix` grants what tillerman needs for that"
    for name in s.settings.servers if s.settings.manages_replication else ():
        status, is_primary = s.status(name), name == s.state.primary
        _, error = s.snapshot.event_failures.get(name, (None, ""))
        if error and is_primary and s.state.schedule.to_start:
            message = f"{_listed(s.state.schedule.events)} could not be started on {name}: {error}"
            yield name, f"{message}. If its scheduler is off, run SET GLOBAL event_scheduler = ON. Otherwise {grant}"
        elif error and status and not is_primary and (astray := _astray(s, name, status)):
            yield name, f"{_listed(list(astray))} still runs on {name}, which is not the primary: {error}. {grant}"
        elif is_primary and status and status.schedule.problem:
            yield name, f"the events of {name} would not follow a promotion, since {status.schedule.problem}. {grant}"


def _listed(events: list[ScheduledEvent]) -> str:
    more = len(events) - _MOST_NAMED
    return ", ".join(map(str, events[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")
