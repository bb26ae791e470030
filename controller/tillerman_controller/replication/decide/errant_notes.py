"""What is known of each errant set: whether it still grows, and what its transactions did."""

from dataclasses import replace

from tillerman_controller.model.changes import Inspect
from tillerman_controller.model.errant import ErrantNote, Finding
from tillerman_controller.model.situation import Situation
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

# In units of failure_timeout.
_GROWS_FOR, _READ_AFTER = 3, 0.5


def review(s: Situation) -> Situation:
    """Note when each errant set last changed, and what was found in it."""
    wall, notes = s.snapshot.wall, {}
    for name, gtids in s.state.errant.sets.items():
        note = s.state.errant.notes.get(name) or ErrantNote(gtids=gtids, since=wall, changed_at=wall)
        if note.gtids != gtids:
            # What it got from a former primary is not written on it, and comes to an end by itself.
            new, status = s.errant(name) - GtidSet.parse(note.gtids), s.status(name)
            grew = status is not None and new != new.without_origins([status.origin])
            note = ErrantNote(gtids=gtids, since=note.since if grew else wall, changed_at=wall)
        found = s.snapshot.findings.get(name)
        note = replace(note, finding=found) if found and found.gtids == gtids else note
        notes[name] = replace(note, finding=None) if _has_applied_more(s, name, note.finding) else note
    silenced = GtidSet.parse(s.state.errant.silenced)
    in_use = any(silenced.in_streams_of(s.errant(name)) for name in s.state.errant.sets)
    return s.storing(replace(s.state.errant, notes=notes, silenced=s.state.errant.silenced if in_use else ""))


def _has_applied_more(s: Situation, name: str, found: Finding | None) -> bool:
    status = s.status(name)
    return bool(found and found.unapplied and status and GtidSet.parse(found.unapplied) & status.executed)


def finding(s: Situation, name: str) -> Finding | None:
    note = s.state.errant.notes.get(name)
    return note.finding if note and note.gtids == s.state.errant.sets.get(name) else None


def is_growing(s: Situation, name: str) -> bool:
    note = s.state.errant.notes.get(name)
    if note is None:
        return False
    lately = s.seconds_since(note.changed_at) < _GROWS_FOR * s.settings.failure_timeout
    return note.gtids != s.state.errant.sets.get(name) or (note.changed_at > note.since and lately)


def may_have_changed_data(s: Situation, name: str) -> bool:
    """Until its binlogs have been read, any errant transaction may have."""
    found = finding(s, name)
    return bool(_unexplained(s, name)) and (found is None or found.effect == "data")


def is_silenced(s: Situation, name: str) -> bool:
    """A person has acknowledged the set, or has given the replica the channel that brings it."""
    return name not in s.state.errant.quarantined and _unexplained(s, name) <= GtidSet.parse(s.state.errant.silenced)


def _unexplained(s: Situation, name: str) -> GtidSet:
    """The errant set, but for what a channel of the replica's own has brought."""
    last = s.snapshot.servers[name].last
    fed = set().union(*map(s.origins_of, last.status.other_channels if last else ()))
    return s.errant(name).without_origins(fed)


def what_to_read(s: Situation, name: str, save: bool) -> Inspect:
    errant, status, known = s.errant(name), s.status(name), s.primary_history
    unapplied = errant - status.executed if status else EMPTY
    # A stream that the primary has numbered again says nothing of where the errant part begins.
    return Inspect(name, errant, known - known.in_streams_of(errant & known), unapplied, save)


def inspections(s: Situation) -> list[Inspect]:
    due = []
    for name, note in s.state.errant.notes.items():
        status, save = s.status(name), name in s.state.errant.quarantined
        if (
            status is None
            or s.is_left_alone(name)
            or name in s.state.history.strangers
            or (save and not _is_at_rest(s, name, status))
        ):
            continue
        unread = note.finding is None or note.finding.error or (save and not note.finding.saved_to)
        if unread and s.seconds_since(note.changed_at) >= _READ_AFTER * s.settings.failure_timeout:
            due.append(what_to_read(s, name, save))
    return due


def _is_at_rest(s: Situation, name: str, status: ServerStatus) -> bool:
    """Fenced, and done with its relay log as far as it will get."""
    source = status.source
    applying = source and source.applier_running and status.has_backlog and not s.is_stuck(name)
    return status.read_only and not status.semi_sync.waiting_commits and not applying
