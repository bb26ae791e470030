"""What is known of each errant set: whether it still grows, and what its transactions did."""

from dataclasses import replace

from tillerman_controller.model.changes import Inspect
from tillerman_controller.model.errant import ErrantNote, Finding
from tillerman_controller.model.situation import Situation
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

# In units of failure_timeout.
_GROWS_FOR, _READ_AFTER = 3, 0.5


def review(situation: Situation) -> Situation:
    """Note when each errant set last changed, and what was found in it."""
    errant = situation.state.errant
    wall, notes = situation.snapshot.wall, {}
    for name, gtids in errant.sets.items():
        note = errant.notes.get(name) or ErrantNote(gtids=gtids, since=wall, changed_at=wall)
        if note.gtids != gtids:
            # Only the server's own writes count as growth. What it got from a former primary ends by itself.
            new, status = situation.errant(name) - GtidSet.parse(note.gtids), situation.status(name)
            grew = status is not None and new != new.without_origins([status.origin])
            grew = grew and not _were_under_way(situation, name)
            note = ErrantNote(gtids=gtids, since=note.since if grew else wall, changed_at=wall)
        found = situation.snapshot.findings.get(name)
        note = replace(note, finding=found) if found and found.gtids == gtids else note
        notes[name] = replace(note, finding=None) if _has_applied_more(situation, name, note.finding) else note
    silenced = GtidSet.parse(errant.silenced)
    in_use = any(silenced.in_streams_of(situation.errant(name)) for name in errant.sets)
    return situation.with_parts(replace(errant, notes=notes, silenced=errant.silenced if in_use else ""))


def _were_under_way(situation: Situation, name: str) -> bool:
    """Whether the set has only the commits that a former primary had begun before its fence, and that end with it."""
    former, status = situation.state.errant.former.get(name), situation.status(name)
    if former is None or status is None or status.boot != former.boot:
        return False
    return former.fenced_with is None or situation.errant(name) <= GtidSet.parse(former.fenced_with)


def _has_applied_more(situation: Situation, name: str, found: Finding | None) -> bool:
    status = situation.status(name)
    return bool(found and found.unapplied and status and GtidSet.parse(found.unapplied) & status.executed)


def finding(situation: Situation, name: str) -> Finding | None:
    note = situation.state.errant.notes.get(name)
    return note.finding if note and note.gtids == situation.state.errant.sets.get(name) else None


def is_growing(situation: Situation, name: str) -> bool:
    note = situation.state.errant.notes.get(name)
    if note is None:
        return False
    lately = situation.seconds_since(note.changed_at) < _GROWS_FOR * situation.settings.failure_timeout
    return note.gtids != situation.state.errant.sets.get(name) or (note.changed_at > note.since and lately)


def may_have_changed_data(situation: Situation, name: str) -> bool:
    """Whether the errant transactions may have changed data. That is assumed until the binlogs have been read."""
    found = finding(situation, name)
    return bool(_unexplained(situation, name)) and (found is None or found.effect == "data")


def is_silenced(situation: Situation, name: str) -> bool:
    """Whether a person has acknowledged the errant set, or it came through another channel of the replica."""
    errant = situation.state.errant
    return name not in errant.quarantined and _unexplained(situation, name) <= GtidSet.parse(errant.silenced)


def _unexplained(situation: Situation, name: str) -> GtidSet:
    """Return the errant set without the transactions that came through the replica's other channels."""
    last = situation.snapshot.servers[name].last
    fed = set().union(*map(situation.origins_of, last.status.other_channels if last else ()))
    return situation.errant(name).without_origins(fed)


def what_to_read(situation: Situation, name: str, save: bool) -> Inspect:
    errant, status, known = situation.errant(name), situation.status(name), situation.primary_history
    unapplied = errant - status.executed if status else EMPTY
    # Leave out any GTID stream whose numbers the primary has reused, as it cannot show where the errant part begins.
    return Inspect(name, errant, known - known.in_streams_of(errant & known), unapplied, save)


def inspections(situation: Situation) -> list[Inspect]:
    due = []
    for name, note in situation.state.errant.notes.items():
        status, save = situation.status(name), name in situation.state.errant.quarantined
        if (
            status is None
            or situation.is_left_alone(name)
            or name in situation.state.history.strangers
            or (save and not _is_at_rest(situation, name, status))
        ):
            continue
        unread = note.finding is None or note.finding.error or (save and not note.finding.saved_to)
        if unread and _has_settled(situation, name, note, status):
            due.append(what_to_read(situation, name, save))
    return due


def _has_settled(situation: Situation, name: str, note: ErrantNote, status: ServerStatus) -> bool:
    """A set that grows would be read again and again. What a primary had committed when it crashed is complete."""
    former = situation.state.errant.former.get(name)
    has_restarted = former is not None and former.boot not in (None, status.boot)
    if has_restarted and note.changed_at == note.since and note.finding is None:
        return True
    return situation.seconds_since(note.changed_at) >= _READ_AFTER * situation.settings.failure_timeout


def _is_at_rest(situation: Situation, name: str, status: ServerStatus) -> bool:
    """Whether the server is fenced, and has applied as much of its relay log as it is going to."""
    source = status.source
    applying = source and source.applier_running and status.has_backlog and not situation.is_stuck(name)
    return status.read_only and not status.semi_sync.waiting_commits and not applying
