"""What to do about a server that is errant, has diverged, or cannot catch up."""

from tillerman_controller.model.changes import AnyChange, DropRelayLog, Heal, Inspect
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ErrantNote, Finding, Request
from tillerman_controller.replication.decide import feeds, history, protection
from tillerman_controller.replication.decide.errant import repair_command
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

MAX_EMPTY_TRANSACTIONS = 10_000
# In units of failure_timeout.
_GROWS_FOR = 3
_READ_AFTER = 0.5
_REBUILD_AGAIN_AFTER = 10


def review(s: Situation) -> Situation:
    """Note when each errant set last changed, and what was found in it."""
    wall, notes = s.snapshot.wall, {}
    for name, gtids in s.state.errant.items():
        note = s.state.errant_notes.get(name) or ErrantNote(gtids=gtids, since=wall, changed_at=wall)
        if note.gtids != gtids:
            # What it got from a former primary is not written on it, and comes to an end by itself.
            new, status = s.errant(name) - GtidSet.parse(note.gtids), s.status(name)
            grew = status is not None and new != new.without_origins([status.origin])
            note = ErrantNote(gtids=gtids, since=note.since if grew else wall, changed_at=wall)
        found = s.snapshot.findings.get(name)
        note = note.but(finding=found) if found and found.gtids == gtids else note
        notes[name] = note.but(finding=None) if _has_applied_more(s, name, note.finding) else note
    silenced = GtidSet.parse(s.state.silenced_errant)
    in_use = any(silenced.in_streams_of(s.errant(name)) for name in s.state.errant)
    return s.storing(errant_notes=notes, silenced_errant=s.state.silenced_errant if in_use else "")


def _has_applied_more(s: Situation, name: str, found: Finding | None) -> bool:
    status = s.status(name)
    return bool(found and found.unapplied and status and GtidSet.parse(found.unapplied) & status.executed)


def finding(s: Situation, name: str) -> Finding | None:
    note = s.state.errant_notes.get(name)
    return note.finding if note and note.gtids == s.state.errant.get(name) else None


def is_growing(s: Situation, name: str) -> bool:
    note = s.state.errant_notes.get(name)
    if note is None:
        return False
    lately = s.seconds_since(note.changed_at) < _GROWS_FOR * s.settings.failure_timeout
    return note.gtids != s.state.errant.get(name) or (note.changed_at > note.since and lately)


def may_have_changed_data(s: Situation, name: str) -> bool:
    """Until its binlogs have been read, any errant transaction may have."""
    found = finding(s, name)
    return bool(_unexplained(s, name)) and (found is None or found.effect == "data")


def is_silenced(s: Situation, name: str) -> bool:
    """A person has acknowledged the set, or has given the replica the channel that brings it."""
    return name not in s.state.quarantined and _unexplained(s, name) <= GtidSet.parse(s.state.silenced_errant)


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
    for name, note in s.state.errant_notes.items():
        status, save = s.status(name), name in s.state.quarantined
        if (
            status is None
            or s.is_left_alone(name)
            or name in s.state.other_history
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


def next_change(s: Situation, name: str, status: ServerStatus) -> AnyChange | None:
    """For a quarantined server that is fenced and receives nothing."""
    errant, found = s.errant(name), finding(s, name)
    if not s.primary_is_open or s.state.operation or s.state.primary is None or not s.may_heal(name) or not errant:
        return None
    is_delayed = status.source is not None and status.source.delay > 0
    if is_delayed and name in s.state.ahead_unacknowledged and not errant & status.executed:
        return DropRelayLog(name)
    return Heal(name, s.state.primary, errant) if found and _heals_by_itself(s, name, status, found) else None


def _heals_by_itself(s: Situation, name: str, status: ServerStatus, found: Finding) -> bool:
    errant = s.errant(name)
    too_many = errant.flavor == "mysql" and errant.size() > MAX_EMPTY_TRANSACTIONS
    return found.effect != "data" and not errant.without_origins([status.origin]) and not too_many


def will_heal(s: Situation, name: str) -> bool:
    status, found = s.status(name), finding(s, name)
    return bool(name in s.state.quarantined and status and found and _heals_by_itself(s, name, status, found))


def advice(s: Situation, name: str) -> str:
    """What the errant set of a server did, and the way on."""
    found = finding(s, name)
    if is_growing(s, name):
        return f"The set still grows: something writes to {name} in spite of read_only. Stop that first"
    when = "" if s.primary_can_be_copied else ", once the cluster has a working primary"
    if found and found.effect == "no_data":
        return f"No data changed ({found.summary}). To clear them, run `tillerman errant repair {s.name}`{when}"
    known = f"{found.error or found.summary}. " if found else ""
    saved = f"They are saved in {found.saved_to}. " if found and found.saved_to else ""
    return (
        f"{known}{saved}`tillerman errant show {s.name} {name}` lists them. `tillerman rebuild {s.name} {name}` "
        f"makes its data equal to the primary's{when}; `{repair_command(s, name)}` only clears the GTIDs"
    )


def check_repair(s: Situation, server: str, gtids: GtidSet | None) -> None:
    """Refuse unless `gtids` is exactly what is errant on `server` now, or that changed no data."""
    errant, found = s.errant(server), finding(s, server)
    if not s.primary_is_open:
        raise Refused("primary_unavailable", "a repair needs a working primary to compare with")
    if s.status(server) is None:
        raise Refused("server_unreachable", f"{server} does not answer")
    if why := s.state.other_history.get(server):
        raise Refused("nothing_to_repair", f"only a rebuild mends {server}: {why}")
    if not errant:
        raise Refused("nothing_to_repair", f"{server} has no errant transactions")
    facts = {"server": server, "errant": str(errant)}
    if is_growing(s, server):
        raise Refused("errant_set_growing", advice(s, server), **facts)
    if gtids is None and not (found and found.effect == "no_data"):
        message = f"the errant transactions of {server} may have changed data, so a repair must name them"
        raise Refused("errant_changed_data", f"{message}. {advice(s, server)}", **facts)
    if gtids is not None and gtids != errant:
        message = f"the errant set of {server} is {errant}; a repair must name exactly that set"
        raise Refused("errant_set_differs", message, **facts)
    if errant.flavor == "mysql" and errant.size() > MAX_EMPTY_TRANSACTIONS:
        message = f"a repair covers at most {MAX_EMPTY_TRANSACTIONS:,} transactions; rebuild {server} instead"
        raise Refused("errant_set_too_large", message)


def why_it_needs_a_rebuild(s: Situation, name: str) -> str | None:
    """Apart from errant transactions."""
    status = s.status(name)
    if why := s.state.other_history.get(name):
        return why
    if name in s.state.half_rebuilt:
        return "a rebuild has begun to replace its data, and has not finished"
    if missing := s.lacks_binlogs(name):
        return f"it needs {missing}, which {s.state.primary} has purged from its binlogs"
    if status and status.source and status.source.receiver_gave_up and s.follows_primary(status):
        return f"{s.state.primary} cannot send what it needs: {status.source.receiver_error}"
    return None


def check_rebuild(s: Situation, name: str, request: Request) -> None:
    status, primary = s.status(name), s.primary
    if name == s.state.primary:
        raise Refused("server_is_primary", f"{name} is the primary; switch over first")
    if rebuild := s.state.rebuilds.get(name):
        raise Refused("rebuild_in_progress", f"{name} is being rebuilt; see operation {rebuild.id}")
    if primary is None or not s.primary_can_be_copied:
        raise Refused("primary_unavailable", "a rebuild needs a working primary to copy from")
    if status is None:
        raise Refused("server_unreachable", f"{name} does not answer; start it first")
    history.check_may_erase(s, name, request)
    check_can_copy(s, name, status, primary)
    check_can_spare(s, name, request)


def check_can_copy(s: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> None:
    for channel in feeds.outside_channels(s, name, status) if name not in s.state.half_rebuilt else ():
        message = f"a rebuild would erase the channel of {name} from {channel.host}, and all that it has brought"
        raise Refused("has_outside_channel", f"{message}; remove that channel first")
    if s.settings.rebuild_command:
        return
    if status.flavor == "mariadb":
        raise Refused("no_rebuild_command", f"MariaDB has no clone plugin; set rebuild_command in [clusters.{s.name}]")
    if ":" in s.settings.servers[s.state.primary or ""].replication_address.host:
        message = f"MySQL cannot clone from an IPv6 address; give {s.state.primary} a name as its replication_host"
        raise Refused("no_rebuild_command", f"{message}, or set rebuild_command")
    if status.version[:2] != primary.version[:2]:
        ours, theirs = (".".join(map(str, one.version[:2])) for one in (status, primary))
        message = f"{name} runs MySQL {ours} and the primary {theirs}, and a clone cannot cross release series"
        raise Refused("release_series_differ", f"{message}; start {name} on {theirs} first")


def check_can_spare(s: Situation, name: str, request: Request) -> None:
    """Refuse to take away an acker that the cluster's protection rests on."""
    others = protection.staying(s) & set(protection.connected_ackers(s)) - {name}
    if name not in protection.staying(s) or s.state.degraded or len(others) >= s.settings.acks:
        return
    if s.settings.without_ackers == "block":
        raise Refused("last_acker", f"without {name} no commit could be acknowledged, and without_ackers is block")
    if not request.accept_data_loss:
        message = f"without {name} the cluster is unprotected; to go on regardless, add --accept-data-loss"
        raise Refused("last_acker", message)


def next_rebuild(s: Situation, request: Request) -> tuple[str, str] | None:
    """The server that `rejoin = "rebuild"` rebuilds now, and why. One at a time spares the primary."""
    if s.settings.rejoin != "rebuild" or s.state.pause or s.state.operation or s.state.rebuilds:
        return None
    for name in s.others:
        failed_at, found = s.state.rebuild_failed_at.get(name), finding(s, name)
        if not s.may_heal(name) or (
            failed_at and s.seconds_since(failed_at) < _REBUILD_AGAIN_AFTER * s.settings.failure_timeout
        ):
            continue
        reason = why_it_needs_a_rebuild(s, name)
        if s.errant(name) and name not in s.state.half_rebuilt:
            # Nothing that only this server has is erased unasked, unless it is safe in a file.
            is_safe = (
                found and found.saved_to and not found.incomplete and not (will_heal(s, name) and s.primary_is_open)
            )
            reason = f"it has {s.errant(name)}, which {s.state.primary} lacks" if is_safe else None
        if reason and s.settled(name):
            try:
                check_rebuild(s, name, request)
            except Refused:
                continue
            return name, reason
    return None
