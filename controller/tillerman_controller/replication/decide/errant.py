"""Errant transactions: those that a server has and that did not come through the primary."""

from dataclasses import dataclass, replace
from itertools import chain

from tillerman_controller.model.primary import PrimaryRecord
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import feeds, history
from tillerman_controller.replication.decide.primary import promoted_by_hand
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

# A primary whose GTIDs were reset has to get this close to its old count to pass unnoticed.
_MARK_AGAIN_AT = 1.1


@dataclass(frozen=True)
class ErrantVerdict:
    """The check's answer for one server's exact set. No promotion happens without one."""

    server: str
    checked: GtidSet
    errant: GtidSet


def against_live_primary(replica: GtidSet, primary: ServerStatus) -> GtidSet:
    """`replica` must have been read before `primary`."""
    return replica - (primary.executed | primary.in_flight)


def against_dead_primary(replica: GtidSet, record: PrimaryRecord) -> GtidSet:
    return (replica - GtidSet.parse(record.gtids)).without_origins(record.origins)


def check_without_primary(situation: Situation, server: str, status: ServerStatus) -> ErrantVerdict:
    """The verdict when the primary cannot be asked. A stored verdict stands."""
    record = situation.state.tenure.record
    found = against_dead_primary(status.executed, record or _record_from_replicas(situation, server, status))
    return ErrantVerdict(server, status.executed, found | situation.errant(server))


def _record_from_replicas(situation: Situation, server: str, status: ServerStatus) -> PrimaryRecord:
    """For a primary that was never seen: what another replica has too, or the source wrote, came through it."""
    shared = EMPTY
    for name, other in situation.replicas():
        shared |= other.executed if name != server else EMPTY
    return PrimaryRecord(origins=[status.source.origin] if status.source else [], gtids=str(shared))


def record_of(situation: Situation, primary: ServerStatus) -> PrimaryRecord:
    return replace(_sources_of(situation, primary), gtids=str(primary.executed))


def _sources_of(situation: Situation, primary: ServerStatus) -> PrimaryRecord:
    """Without the set, which takes long to print if it is large."""
    found = feeds.found_on(situation, primary)
    inherited = situation.state.tenure.record.inherited if situation.state.tenure.record else ""
    return PrimaryRecord(origins=[primary.origin, *feeds.origins(found)], gtids="", feeds=found, inherited=inherited)


def with_verdicts(situation: Situation, verdicts: dict[str, GtidSet]) -> Situation:
    errant = situation.state.errant.sets | {name: str(gtids) for name, gtids in verdicts.items()}
    errant = {name: gtids for name, gtids in errant.items() if gtids and name in situation.others}
    return situation.with_parts(situation.state.errant.with_sets(errant))


def review(situation: Situation) -> Situation:
    """Bring the stored verdicts up to date. Only a live primary can clear one."""
    if not situation.compares_gtids:
        return situation.with_parts(situation.state.errant.with_sets({}), situation.state.tenure.with_record(None))
    if promoted_by_hand(situation):
        return situation  # What the stored primary lacks may be the new history.
    if situation.state.history.broken or history.gone_from_primary(situation):
        return situation  # It is the primary that differs. The record is kept for a failover back to the replicas.
    primary = situation.primary if situation.primary_is_open else None
    situation = _keep_record_current(situation, primary) if primary else _record_last_seen(situation)
    verdicts = {}
    quarantined, missed = list(situation.state.errant.quarantined), dict(situation.state.errant.missed)
    for name in situation.others:
        status = situation.read_before_primary(name) if primary else situation.status(name)
        if status is None or situation.cannot_be_compared(name):
            continue
        follows = (
            situation.follows_primary(status) or situation.follows_its_own_source(name, status)
        ) and name not in quarantined
        # The relay log of a server that follows another holds what that one sent.
        held = status.executed if follows else status.received
        if primary:
            found = against_live_primary(held, primary)
        elif record := situation.state.tenure.record:
            # A stranded feed may have been started on the primary since it last answered.
            moved = (
                map(situation.stranded_origins, situation.state.channels.stranded)
                if follows and not status.other_channels
                else ()
            )
            found = against_dead_primary(held, record).without_origins(chain(*moved)) | situation.errant(name)
        else:
            continue  # What the replicas' sets show of one another is too weak to keep.
        if name in quarantined:
            # A rebuilt server numbers its transactions again from where its copy ends. So the primary may
            # come to have these GTIDs, for other transactions.
            found |= (situation.errant(name) & held).without_origins([status.origin])
        left_behind = _left_behind(status, missed.pop(name)) if name in missed else EMPTY
        # What a stranded feed has brought is no slip: it reaches the primary when the feed is moved.
        found, left_behind = (gtids.without_origins(situation.stranded_origins(name)) for gtids in (found, left_behind))
        verdicts[name] = found | left_behind
        diverged = left_behind or (
            _primary_lost(situation, name, found) if follows else _has_diverged(situation, name, status, found)
        )
        if diverged and situation.settings.managed and name not in quarantined:
            quarantined.append(name)
    missed = {name: record for name, record in missed.items() if name in situation.others}
    return with_verdicts(
        situation.with_parts(replace(situation.state.errant, quarantined=quarantined, missed=missed)), verdicts
    )


def _left_behind(status: ServerStatus, kept: PrimaryRecord) -> GtidSet:
    """What a server got from a primary that was replaced in its absence, and the next one did not."""
    extra = status.received - GtidSet.parse(kept.gtids)
    return extra - extra.without_origins(kept.origins)


def _has_diverged(situation: Situation, name: str, status: ServerStatus, errant: GtidSet) -> bool:
    """A replica's own slips are no bar to replicating. A history that the cluster has left behind is."""
    errant -= situation.fed_directly(name, status)
    if situation.source_of(status) is None:
        return not errant <= GtidSet.parse(situation.state.errant.silenced)
    return bool((errant - situation.errant(name)).without_origins([status.origin]))


def _primary_lost(situation: Situation, name: str, errant: GtidSet) -> bool:
    """For the second look running, the replica has transactions that the primary wrote and has no more."""
    lasting = errant & situation.errant(name)
    return situation.primary is not None and lasting != lasting.without_origins([situation.primary.origin])


def _record_last_seen(situation: Situation) -> Situation:
    """What the primary had when it went, for whatever comes back to be measured against."""
    track, record = situation.primary_track, situation.state.tenure.record
    for sample in (track.last, track.previous):
        if record and sample and sample.status.boot == situation.state.tenure.opened_boot:
            # If its GTIDs went back just before, the higher mark is what shows that.
            seen = sample.status.executed | GtidSet.parse(record.gtids).of_origins([sample.status.origin])
            return situation.with_parts(situation.state.tenure.with_record(replace(record, gtids=str(seen))))
    return situation


def _keep_record_current(situation: Situation, primary: ServerStatus) -> Situation:
    """Store the primary's set when the part that the check relies on has changed, and now and then as a mark."""
    old, new = situation.state.tenure.record, _sources_of(situation, primary)
    if old and (old.origins, old.feeds) == (new.origins, new.feeds) and not against_dead_primary(primary.executed, old):
        marked, reached = (
            gtids.of_origins([primary.origin]).size() for gtids in (GtidSet.parse(old.gtids), primary.executed)
        )
        if reached <= marked * _MARK_AGAIN_AT:
            return situation
    return situation.with_parts(situation.state.tenure.with_record(record_of(situation, primary)))


def repair_command(situation: Situation, server: str) -> str:
    return f"tillerman errant repair {situation.name} {server} --gtids '{situation.errant(server)}'"
