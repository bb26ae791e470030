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
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus, furthest_read
from tillerman_core.refusals import Refusal
from tillerman_core.settings.controller import MAX_SERVERS

_START_OF_A_BINLOG = 4


def review(situation: Situation) -> Situation:
    if not (situation.settings.manages_replication and situation.compares_gtids):
        return situation.with_parts(History(reset_as_primary=situation.state.history.reset_as_primary))
    if (standing := situation.state.history.broken) and standing.server != situation.state.primary:
        situation = after_promotion(situation, standing.server)
    situation = _forget_resets_that_are_over(_keep_marks_across_the_settings_file(situation))
    if situation.state.phase == "before_commit":
        return situation
    situation = _note_silence_between_binlogs(_note_those_that_left_it(situation))
    if situation.state.history.broken:
        situation = _follow(situation, situation.state.history.broken)
    if found := _new_break(situation):
        return _set_the_others_aside(situation, found)
    return _note_primary_that_came_back_with_less(situation)


def _keep_marks_across_the_settings_file(situation: Situation) -> Situation:
    """Keep a server's need for a rebuild by its server id, in case it is removed and put back under any name."""
    history = situation.state.history
    marks, faults = dict(history.strangers), dict(situation.state.members.faults_at_removal)
    for name in marks.keys() - situation.settings.servers.keys():
        why = marks.pop(name)
        if (server_id := situation.state.members.server_ids.get(name)) is not None:
            faults[server_id] = replace(faults.get(server_id, FaultsAtRemoval()), other_history=why)
    for name in situation.others:
        if (status := situation.status(name)) and (found := faults.get(status.server_id)) and found.other_history:
            marks[name] = faults.pop(status.server_id).other_history
    return situation.with_parts(replace(history, strangers=marks), situation.state.members.with_faults(faults))


def _forget_resets_that_are_over(situation: Situation) -> Situation:
    """Forget the GTID reset of each server that replicates from a member again, and so has joined the new history."""
    following = {
        name for name in situation.others if (status := situation.settled(name)) and situation.source_of(status)
    }
    still_reset = [name for name in situation.state.history.reset_as_primary if name not in following]
    return situation.with_parts(replace(situation.state.history, reset_as_primary=still_reset))


def gone_from_primary(situation: Situation) -> GtidSet:
    """Return the GTIDs that the primary once had and has lost. A primary that restarted read-only is not judged."""
    primary, record = situation.primary, situation.state.tenure.record
    if (
        primary is None
        or record is None
        or situation.state.history.broken
        or (primary.read_only and not situation.primary_is_open)
    ):
        return EMPTY
    known = (GtidSet.parse(record.gtids) - GtidSet.parse(record.inherited)) | _sent_while_unwatched(situation, primary)
    gone = known - (primary.executed | primary.in_flight)
    # FLUSH BINARY LOGS DELETE_DOMAIN_ID drops a domain that nobody writes in.
    return gone if gone.flavor != "mariadb" else gone.in_domains({primary.domain, *primary.executed.domains()})


def _sent_while_unwatched(situation: Situation, primary: ServerStatus) -> GtidSet:
    """Return what the ackers fetched from the primary. Just after a gap in polling, the stored record may be older."""
    sent = EMPTY
    if situation.snapshot.now - situation.primary_track.watched_since > situation.settings.failure_timeout:
        return sent
    for name, status in _unbroken_ackers(situation):
        earlier = situation.read_before_primary(name)
        if earlier and earlier.source and situation.follows_primary(earlier) and status.boot == earlier.boot:
            sent |= earlier.source.fetched.of_origins([primary.origin]) - situation.errant(name)
    return sent


def _unbroken_ackers(situation: Situation) -> Iterator[tuple[str, ServerStatus]]:
    for name, status in situation.replicas():
        acker = situation.state.protection.ackers.get(name)
        if acker and acker.boot == status.boot and situation.snapshot.servers[name].lost_ground_at is None:
            yield name, status


def _new_break(situation: Situation) -> HistoryBreak | None:
    name, primary, standing = situation.primary_name, situation.primary, situation.state.history.broken
    if (
        primary
        and primary.binlog_closed
        and not (standing and (standing.cause, standing.boot) == ("unlogged", primary.boot))
    ):
        return HistoryBreak(server=name, cause="unlogged", boot=primary.boot, writes="to_bar")
    if primary and (gone := gone_from_primary(situation)):
        if situation.primary_is_open:
            return HistoryBreak(server=name, cause="reset", boot=primary.boot, gone=gone.abridged())
        return HistoryBreak(server=name, cause="lost", boot=primary.boot, gone=gone.abridged(), writes="to_bar")
    boot = situation.state.history.silent_between_binlogs
    if boot is not None and not standing and (primary.boot != boot if primary else death.has_ended(situation)):
        return HistoryBreak(server=name, cause="unlogged", boot=boot)
    return None


def died_between_binlogs(situation: Situation) -> bool:
    """Whether the lost primary announced a next binlog that never began. MariaDB then commits without a binlog."""
    if situation.primary is not None:
        return False
    file, offset = furthest_read(
        status.source for _, status in _unbroken_ackers(situation) if status.flavor == "mariadb"
    )
    return bool(file) and offset == _START_OF_A_BINLOG


def _note_silence_between_binlogs(situation: Situation) -> Situation:
    """Store that the primary fell silent between two binlogs, because its restart would erase the evidence.

    If the same process answers again, the mark is cleared: a committed row then shows whether it still logs.
    """
    boot, last = situation.state.history.silent_between_binlogs, situation.primary_track.last
    if situation.state.history.broken or (situation.primary and situation.primary.boot == boot):
        return situation.with_parts(replace(situation.state.history, silent_between_binlogs=None))
    if (
        boot is None
        and died_between_binlogs(situation)
        and (death.evidence_of_death(situation) or death.unconfirmed_silence(situation))
    ):
        boot = situation.state.tenure.opened_boot or (last.status.boot if last else 0)
        return situation.with_parts(replace(situation.state.history, silent_between_binlogs=boot))
    return situation


def _set_the_others_aside(situation: Situation, found: HistoryBreak) -> Situation:
    why = {
        "unlogged": f"it lacks what {found.server} committed without a binlog",
        "reset": f"the GTIDs of {found.server} were reset, and no longer name the transactions that it knows them for",
        "lost": f"{found.server} went on without transactions that it may have",
    }[found.cause]
    # An unreachable replica is no heir: it may replicate the new history from a wrong position before it is stopped.
    in_sight = [name for name in situation.others if situation.status(name) and not situation.cannot_be_compared(name)]
    heirs = situation.state.history.broken.heirs if situation.state.history.broken else in_sight
    reset = situation.state.history.reset_as_primary + [found.server] * (found.cause != "unlogged")
    aside = situation.state.history.setting_aside(dict.fromkeys(situation.others, why))
    protection = situation.state.protection
    stops_waiting = protection.degraded or situation.settings.without_ackers == "degrade"
    return situation.with_parts(
        replace(aside, broken=replace(found, heirs=heirs), reset_as_primary=list(dict.fromkeys(reset))[-MAX_SERVERS:]),
        protection.starting_over(list(protection.ackers), "off" if stops_waiting else "strict"),
    )


def _follow(situation: Situation, standing: HistoryBreak) -> Situation:
    state = situation.state
    heirs = [name for name in standing.heirs if name in situation.others]
    primary, writes = situation.settled(standing.server), standing.writes
    if primary and writes == "to_bar" and primary.read_only and not primary.semi_sync.source_on:
        writes = "barred"
    # Writes are allowed once a person has made the primary writable, or has restarted it so that it logs again.
    is_mended = primary is not None and standing.cause == "unlogged" and primary.boot != standing.boot
    if is_mended or (primary and writes == "barred" and not primary.read_only):
        writes = "allowed"
    # Mark the others again: an undone failover may have unmarked the heirs, and the file may have new servers.
    not_copied = [name for name in situation.others if name not in state.rebuilds.half_done]
    aside = state.history.setting_aside(dict.fromkeys(not_copied, f"{standing.server} has begun a new history"))
    return situation.with_parts(replace(aside, broken=replace(standing, heirs=heirs, writes=writes)))


def _note_primary_that_came_back_with_less(situation: Situation) -> Situation:
    """Mark a primary that came back with its GTIDs reset as needing a rebuild. Unmark a writable primary."""
    name = situation.primary_name
    if (evidence := death.lost_transactions(situation)) and situation.primary and _was_reset(name, situation.primary):
        return situation.with_parts(situation.state.history.setting_aside({name: evidence}))
    if situation.primary and not situation.primary.read_only:
        return situation.with_parts(situation.state.history.letting_in(name))
    return situation


def _was_reset(name: str, status: ServerStatus) -> bool:
    """Whether a server whose GTIDs went back was reset, and not restored from a backup.

    A reset one still has the journal row that it wrote as primary, and no record of a backup from that time.
    """
    restored = (status.purged | status.restored_at).of_origins([status.origin])
    return status.journal_primary == name and status.source is None and status.has_binlog and not restored


def _note_those_that_left_it(situation: Situation) -> Situation:
    """Mark other servers that closed their binlog or were reset, as a former primary may have done unseen."""
    found = {}
    for name in situation.others:
        if (status := situation.status(name)) is None or situation.cannot_be_compared(name):
            continue
        kept = situation.state.errant.missed.get(name)
        own = GtidSet.parse(kept.gtids).of_origins([status.origin]) if kept else EMPTY
        if status.binlog_closed:
            found[name] = "it stopped writing its binlog, which now has a gap. First restart its mysqld"
        # An answer from before the promotion may lack what the replicas went on to receive.
        elif (
            situation.settled(name)
            and (gone := own - (status.executed | status.in_flight))
            and _was_reset(name, status)
        ):
            found[name] = f"its GTIDs were reset: it no longer lists {gone.abridged()}, which it wrote"
    return situation.with_parts(situation.state.history.setting_aside(found))


def bars_writes(situation: Situation) -> bool:
    return situation.state.history.broken is not None and situation.state.history.broken.writes != "allowed"


def for_failover(situation: Situation) -> Situation:
    """Let the heirs be candidates, because a failover after a history break goes back to the replicas' history."""
    heirs = situation.state.history.broken.heirs if situation.state.history.broken else []
    return situation.with_parts(situation.state.history.letting_in(*heirs))


def after_promotion(situation: Situation, old: str) -> Situation:
    """Clear the history break, and mark the old primary and any possible copy of its history as needing a rebuild."""
    history = situation.state.history
    standing, aside = history.broken, {}
    if standing:
        strangers = [name for name in situation.others if name not in standing.heirs]
        aside = dict.fromkeys(strangers, f"it may have a copy of the history that {old} began")
        aside[old] = f"it began a history of its own while it was the primary: {describe(standing)}"
    elif history.silent_between_binlogs is not None:
        aside[old] = "it may have committed without a binlog while it was the primary"
    return situation.with_parts(History(reset_as_primary=history.reset_as_primary, strangers=history.strangers | aside))


def accept(situation: Situation, joined: str) -> Situation:
    """Clear the history break once a second server has the new history. There is then no way back to the old one."""
    if situation.state.history.broken is None or joined in situation.state.history.strangers:
        return situation
    return situation.with_parts(replace(situation.state.history, broken=None), situation.state.tenure.with_record(None))


def check_may_erase(situation: Situation, name: str, request: Request) -> None:
    if name in situation.state.history.strangers and not request.accept_data_loss:
        raise Refusal.CANNOT_BE_SAVED(server=name, why=situation.state.history.strangers[name])


def joining(situation: Situation, name: str) -> Situation:
    """Take a server out of the strangers and the heirs, because a copy of the primary is about to replace its data."""
    standing = situation.state.history.broken
    standing = standing and replace(standing, heirs=[other for other in standing.heirs if other != name])
    return situation.with_parts(replace(situation.state.history.letting_in(name), broken=standing))


def describe(found: HistoryBreak) -> str:
    return {
        "unlogged": f"{found.server} stopped writing its binlog, and may have acknowledged writes that no replica has",
        "reset": f"the GTIDs of {found.server} have gone back, as after RESET MASTER: it no longer has {found.gone}",
        "lost": f"{found.server} has restarted without {found.gone}, and was writable",
    }[found.cause]


def ways_on(situation: Situation, found: HistoryBreak) -> Iterator[str]:
    name = found.server
    first = ""
    if found.cause == "unlogged" and (situation.primary is None or situation.primary.boot == found.boot):
        first = f"see that its disk has room, {'restart' if situation.primary else 'start'} mysqld on it, and then "
    elif bars_writes(situation):
        first = "run SET GLOBAL read_only = 0 on it, and then "
    rebuild = f"tillerman rebuild {situation.name} SERVER --accept-data-loss"
    yield f"To go on with the data of {name}, {first}run `{rebuild}` for each other server"
    if found.heirs:
        yield (
            f"To go on with the data of {' or '.join(found.heirs)} instead, and lose what only {name} has, "
            f"run `tillerman failover {situation.name} --accept-data-loss`"
        )
