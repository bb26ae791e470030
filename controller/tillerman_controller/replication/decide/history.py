"""Notices when the primary's GTIDs stop describing its data, and so begin a history that no replica shares.

Every proof here compares GTIDs. They say nothing across such a break, since the same numbers come to name other
transactions, or rows are written with no number at all. So each other server is set aside until it has been rebuilt.
Nothing is erased unasked, and a person may instead give the primary up, and go on with the replicas.
"""

from collections.abc import Iterator
from dataclasses import replace

from tillerman_controller.model.members import FaultsAtRemoval
from tillerman_controller.model.operation import Request
from tillerman_controller.model.primary import History, HistoryBreak
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import death
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.settings.controller import MAX_SERVERS

_START_OF_A_BINLOG = 4


def review(s: Situation) -> Situation:
    if not (s.settings.manages_replication and s.compares_gtids):
        return s.storing(History(reset_as_primary=s.state.history.reset_as_primary))
    if (standing := s.state.history.broken) and standing.server != s.state.primary:
        s = after_promotion(s, standing.server)
    s = _forget_resets_that_are_over(_keep_marks_across_the_settings_file(s))
    if s.state.phase == "before_commit":
        return s
    s = _note_silence_between_binlogs(_note_those_that_left_it(s))
    if s.state.history.broken:
        s = _follow(s, s.state.history.broken)
    if found := _new_break(s):
        return _set_the_others_aside(s, found)
    return _note_primary_that_came_back_with_less(s)


def _keep_marks_across_the_settings_file(s: Situation) -> Situation:
    """A server that is taken out and put back, under whatever name, is known by its server id."""
    marks, faults = dict(s.state.history.strangers), dict(s.state.members.faults_at_removal)
    for name in marks.keys() - s.settings.servers.keys():
        why = marks.pop(name)
        if (server_id := s.state.members.server_ids.get(name)) is not None:
            faults[server_id] = replace(faults.get(server_id, FaultsAtRemoval()), other_history=why)
    for name in s.others:
        if (status := s.status(name)) and (found := faults.get(status.server_id)) and found.other_history:
            marks[name] = faults.pop(status.server_id).other_history
    return s.storing(replace(s.state.history, strangers=marks), s.state.members.with_faults(faults))


def _forget_resets_that_are_over(s: Situation) -> Situation:
    """A server that replicates from a member has been given its place in the new history."""
    following = {name for name in s.others if (status := s.settled(name)) and s.source_of(status)}
    still_reset = [name for name in s.state.history.reset_as_primary if name not in following]
    return s.storing(replace(s.state.history, reset_as_primary=still_reset))


def gone_from_primary(s: Situation) -> GtidSet:
    """What a primary that takes writes once had, and has no more."""
    primary, record = s.primary, s.state.tenure.record
    if primary is None or record is None or s.state.history.broken or (primary.read_only and not s.primary_is_open):
        return EMPTY
    known = (GtidSet.parse(record.gtids) - GtidSet.parse(record.inherited)) | _sent_while_unwatched(s, primary)
    gone = known - (primary.executed | primary.in_flight)
    # FLUSH BINARY LOGS DELETE_DOMAIN_ID drops a domain that nobody writes in.
    return gone if gone.flavor != "mariadb" else gone.in_domains({primary.domain, *primary.executed.domains()})


def _sent_while_unwatched(s: Situation, primary: ServerStatus) -> GtidSet:
    """After a gap in the watch the stored mark may be old, and what the ackers have fetched is a better one."""
    sent = EMPTY
    if s.snapshot.now - s.primary_track.watched_since > s.settings.failure_timeout:
        return sent
    for name, status in _unbroken_ackers(s):
        earlier = s.read_before_primary(name)
        if earlier and earlier.source and s.follows_primary(earlier) and status.boot == earlier.boot:
            sent |= earlier.source.fetched.of_origins([primary.origin]) - s.errant(name)
    return sent


def _unbroken_ackers(s: Situation) -> Iterator[tuple[str, ServerStatus]]:
    for name, status in s.replicas():
        acker = s.state.protection.ackers.get(name)
        if acker and acker.boot == status.boot and s.snapshot.servers[name].lost_ground_at is None:
            yield name, status


def _new_break(s: Situation) -> HistoryBreak | None:
    name, primary, standing = s.primary_name, s.primary, s.state.history.broken
    if (
        primary
        and primary.binlog_closed
        and not (standing and (standing.cause, standing.boot) == ("unlogged", primary.boot))
    ):
        return HistoryBreak(server=name, cause="unlogged", boot=primary.boot, writes="to_bar")
    if primary and (gone := gone_from_primary(s)):
        if s.primary_is_open:
            return HistoryBreak(server=name, cause="reset", boot=primary.boot, gone=gone.abridged())
        return HistoryBreak(server=name, cause="lost", boot=primary.boot, gone=gone.abridged(), writes="to_bar")
    boot = s.state.history.silent_between_binlogs
    if boot is not None and not standing and (primary.boot != boot if primary else death.has_ended(s)):
        return HistoryBreak(server=name, cause="unlogged", boot=boot)
    return None


def died_between_binlogs(s: Situation) -> bool:
    """The replicas were told to expect its next binlog, which never began. MariaDB then commits without one."""
    if s.primary is not None:
        return False
    places = [one.source.read_to for _, one in _unbroken_ackers(s) if one.source and one.flavor == "mariadb"]
    file, offset = max(places, key=lambda place: (len(place[0]), place), default=("", 0))
    return bool(file) and offset == _START_OF_A_BINLOG


def _note_silence_between_binlogs(s: Situation) -> Situation:
    """Its restart would wipe that trace out. If the same process answers again, a row shows whether it logs."""
    boot, last = s.state.history.silent_between_binlogs, s.primary_track.last
    if s.state.history.broken or (s.primary and s.primary.boot == boot):
        return s.storing(replace(s.state.history, silent_between_binlogs=None))
    if boot is None and died_between_binlogs(s) and (death.evidence_of_death(s) or death.unconfirmed_silence(s)):
        boot = s.state.tenure.opened_boot or (last.status.boot if last else 0)
        return s.storing(replace(s.state.history, silent_between_binlogs=boot))
    return s


def _set_the_others_aside(s: Situation, found: HistoryBreak) -> Situation:
    why = {
        "unlogged": f"it lacks what {found.server} committed without a binlog",
        "reset": f"the GTIDs of {found.server} were reset, and no longer name the transactions that it knows them for",
        "lost": f"{found.server} went on without transactions that it may have",
    }[found.cause]
    # One that is out of sight may follow the new history from a wrong place before it is stopped.
    in_sight = [name for name in s.others if s.status(name) and not s.cannot_be_compared(name)]
    heirs = s.state.history.broken.heirs if s.state.history.broken else in_sight
    reset = s.state.history.reset_as_primary + [found.server] * (found.cause != "unlogged")
    aside, protection = s.state.history.setting_aside(dict.fromkeys(s.others, why)), s.state.protection
    stops_waiting = protection.degraded or s.settings.without_ackers == "degrade"
    return s.storing(
        replace(aside, broken=replace(found, heirs=heirs), reset_as_primary=list(dict.fromkeys(reset))[-MAX_SERVERS:]),
        protection.starting_over(list(protection.ackers), "off" if stops_waiting else "strict"),
    )


def _follow(s: Situation, standing: HistoryBreak) -> Situation:
    heirs = [name for name in standing.heirs if name in s.others]
    primary, writes = s.settled(standing.server), standing.writes
    if primary and writes == "to_bar" and primary.read_only and not primary.semi_sync.source_on:
        writes = "barred"
    # A person has made it writable, or has restarted it so that it logs again.
    is_mended = primary is not None and standing.cause == "unlogged" and primary.boot != standing.boot
    if is_mended or (primary and writes == "barred" and not primary.read_only):
        writes = "allowed"
    # A failover that was undone had let the heirs back in, and the settings file may have new servers.
    not_copied = [name for name in s.others if name not in s.state.rebuilds.half_done]
    aside = s.state.history.setting_aside(dict.fromkeys(not_copied, f"{standing.server} has begun a new history"))
    return s.storing(replace(aside, broken=replace(standing, heirs=heirs, writes=writes)))


def _note_primary_that_came_back_with_less(s: Situation) -> Situation:
    """It is about to be replaced."""
    name = s.primary_name
    if (evidence := death.lost_transactions(s)) and s.primary and _was_reset(name, s.primary):
        return s.storing(s.state.history.setting_aside({name: evidence}))
    if s.primary and not s.primary.read_only:
        return s.storing(s.state.history.letting_in(name))
    return s


def _was_reset(name: str, status: ServerStatus) -> bool:
    """Of a server whose GTIDs went back: its rows did not go back with them, as they do when a backup is restored.

    It has the journal row that it wrote as primary, and no record of a backup that reaches into that time.
    """
    restored = (status.purged | status.restored_at).of_origins([status.origin])
    return status.journal_primary == name and status.source is None and status.has_binlog and not restored


def _note_those_that_left_it(s: Situation) -> Situation:
    """A former primary may have done so unseen, before it was replaced."""
    found = {}
    for name in s.others:
        if (status := s.status(name)) is None or s.cannot_be_compared(name):
            continue
        kept = s.state.errant.missed.get(name)
        own = GtidSet.parse(kept.gtids).of_origins([status.origin]) if kept else EMPTY
        if status.binlog_closed:
            found[name] = "it stopped writing its binlog, which now has a gap. First restart its mysqld"
        elif (gone := own - (status.executed | status.in_flight)) and _was_reset(name, status):
            found[name] = f"its GTIDs were reset: it no longer lists {gone.abridged()}, which it wrote"
    return s.storing(s.state.history.setting_aside(found))


def bars_writes(s: Situation) -> bool:
    return s.state.history.broken is not None and s.state.history.broken.writes != "allowed"


def for_failover(s: Situation) -> Situation:
    """To replace a primary that has begun a new history is to go back to the replicas'."""
    heirs = s.state.history.broken.heirs if s.state.history.broken else []
    return s.storing(s.state.history.letting_in(*heirs))


def after_promotion(s: Situation, old: str) -> Situation:
    """The replaced primary's history is given up, and so is each copy of it that has been begun."""
    standing, aside = s.state.history.broken, {}
    if standing:
        strangers = [name for name in s.others if name not in standing.heirs]
        aside = dict.fromkeys(strangers, f"it may have a copy of the history that {old} began")
        aside[old] = f"it began a history of its own while it was the primary: {describe(standing)}"
    elif s.state.history.silent_between_binlogs is not None:
        aside[old] = "it may have committed without a binlog while it was the primary"
    return s.storing(
        History(reset_as_primary=s.state.history.reset_as_primary, strangers=s.state.history.strangers | aside)
    )


def accept(s: Situation, joined: str) -> Situation:
    """Once a second server has the new history, that is the cluster's, and there is no way back to the old one."""
    if s.state.history.broken is None or joined in s.state.history.strangers:
        return s
    return s.storing(replace(s.state.history, broken=None), s.state.tenure.with_record(None))


def check_may_erase(s: Situation, name: str, request: Request) -> None:
    if name in s.state.history.strangers and not request.accept_data_loss:
        message = f"what only {name} has cannot be told from its GTIDs, and so cannot be saved"
        raise Refused("not_saved", f"{message}: {s.state.history.strangers[name]}. To erase it, add --accept-data-loss")


def joining(s: Situation, name: str) -> Situation:
    """A copy of the primary is about to replace the server's data."""
    standing = s.state.history.broken
    standing = standing and replace(standing, heirs=[other for other in standing.heirs if other != name])
    return s.storing(replace(s.state.history.letting_in(name), broken=standing))


def describe(found: HistoryBreak) -> str:
    return {
        "unlogged": f"{found.server} stopped writing its binlog, and may have acknowledged writes that no replica has",
        "reset": f"the GTIDs of {found.server} have gone back, as after RESET MASTER: it no longer has {found.gone}",
        "lost": f"{found.server} has restarted without {found.gone}, and was writable",
    }[found.cause]


def ways_on(s: Situation, found: HistoryBreak) -> Iterator[str]:
    name = found.server
    first = ""
    if found.cause == "unlogged" and (s.primary is None or s.primary.boot == found.boot):
        first = f"see that its disk has room, {'restart' if s.primary else 'start'} mysqld on it, and then "
    elif bars_writes(s):
        first = "run SET GLOBAL read_only = 0 on it, and then "
    rebuild = f"tillerman rebuild {s.name} SERVER --accept-data-loss"
    yield f"To go on with the data of {name}, {first}run `{rebuild}` for each other server"
    if found.heirs:
        yield (
            f"To go on with the data of {' or '.join(found.heirs)} instead, and lose what only {name} has, "
            f"run `tillerman failover {s.name} --accept-data-loss`"
        )
