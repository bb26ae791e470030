"""Errant transactions: those that a server has and that did not come through the primary."""

from dataclasses import dataclass, replace
from itertools import chain

from tillerman_controller.model.primary import PrimaryRecord
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import feeds, history
from tillerman_controller.replication.decide.primary import promoted_by_hand
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

# The primary's set is stored again once its own transactions have grown by this factor, so that a reset is noticed.
_MARK_AGAIN_AT = 1.1

# In characters. A set can take a megabyte, which no alert can hold.
_LONGEST_IN_A_COMMAND = 2000


@dataclass(frozen=True)
class ErrantVerdict:
    """The errant check's result for one server's exact GTID set. Every promotion needs one."""

    server: str
    checked: GtidSet
    errant: GtidSet


def against_live_primary(replica: GtidSet, primary: ServerStatus) -> GtidSet:
    """Return the GTIDs in `replica` that the primary lacks. `replica` must have been read before `primary`."""
    return replica - (primary.executed | primary.in_flight)


def against_dead_primary(replica: GtidSet, record: PrimaryRecord) -> GtidSet:
    return (replica - GtidSet.parse(record.gtids)).without_origins(record.origins)


def check_without_primary(situation: Situation, server: str, status: ServerStatus) -> ErrantVerdict:
    """Run the errant check when the primary cannot be asked. GTIDs that are stored as errant stay errant."""
    record = situation.state.tenure.record
    found = against_dead_primary(status.executed, record or _record_from_replicas(situation, server, status))
    return ErrantVerdict(server, status.executed, found | situation.errant(server))


def _record_from_replicas(situation: Situation, server: str, status: ServerStatus) -> PrimaryRecord:
    """Infer a record for a primary that was never seen, from its origin and from what the other replicas have."""
    shared = EMPTY
    for name, other in situation.replicas():
        shared |= other.executed if name != server else EMPTY
    return PrimaryRecord(origins=[status.source.origin] if status.source else [], gtids=str(shared))


def record_of(situation: Situation, primary: ServerStatus) -> PrimaryRecord:
    return replace(_sources_of(situation, primary), gtids=str(primary.executed))


def _sources_of(situation: Situation, primary: ServerStatus) -> PrimaryRecord:
    """Return the primary's record without its GTID set, which is slow to format if it is large."""
    found = feeds.found_on(situation, primary)
    inherited = situation.state.tenure.record.inherited if situation.state.tenure.record else ""
    return PrimaryRecord(origins=[primary.origin, *feeds.origins(found)], gtids="", feeds=found, inherited=inherited)


def with_verdicts(situation: Situation, verdicts: dict[str, GtidSet]) -> Situation:
    errant = situation.state.errant.sets | {name: str(gtids) for name, gtids in verdicts.items()}
    errant = {name: gtids for name, gtids in errant.items() if gtids and name in situation.others}
    return situation.with_parts(situation.state.errant.with_sets(errant))


def review(situation: Situation) -> Situation:
    """Bring the stored errant sets up to date. Only a comparison with a live primary can clear one."""
    if not situation.compares_gtids:
        return situation.with_parts(situation.state.errant.with_sets({}), situation.state.tenure.with_record(None))
    if promoted_by_hand(situation):
        return situation  # What the stored primary lacks may be the new history.
    if situation.state.history.broken or history.gone_from_primary(situation):
        return situation  # The primary is what differs. Keep its record for a failover back to the replicas.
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
        # Count the relay log too, unless the server follows its proper source and is out of quarantine.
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
            continue  # Comparing the replicas only with one another is too unreliable to store.
        if name in quarantined:
            # Keep the old set. A rebuilt server numbers its transactions again from where its copy ends, so the
            # primary may come to have the same GTIDs for other transactions.
            found |= (situation.errant(name) & held).without_origins([status.origin])
        left_behind = _left_behind(status, missed[name]) if name in missed else EMPTY
        if situation.settled(name):
            missed.pop(name, None)  # Any earlier answer may be from before the promotion.
        # Transactions from a stranded feed are not errant: they reach the primary when the feed is moved.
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
    """Return what an absent server had received from a replaced primary, and that primary's successor had not."""
    extra = status.received - GtidSet.parse(kept.gtids)
    return extra - extra.without_origins(kept.origins)


def _has_diverged(situation: Situation, name: str, status: ServerStatus, errant: GtidSet) -> bool:
    """Whether to quarantine a server that does not follow the primary.

    With no source in the cluster, any unsilenced errant GTID counts. Otherwise only new ones of another origin do.
    """
    errant -= situation.fed_directly(name, status)
    if situation.source_of(status) is None:
        return not errant <= GtidSet.parse(situation.state.errant.silenced)
    return bool((errant - situation.errant(name)).without_origins([status.origin]))


def _primary_lost(situation: Situation, name: str, errant: GtidSet) -> bool:
    """Whether, for the second pass in a row, the replica has transactions that the primary wrote and has lost."""
    lasting = errant & situation.errant(name)
    return situation.primary is not None and lasting != lasting.without_origins([situation.primary.origin])


def _record_last_seen(situation: Situation) -> Situation:
    """Record the primary's last known GTIDs and feeds, so that it can be compared with them when it comes back."""
    track, record = situation.primary_track, situation.state.tenure.record
    for sample in (track.last, track.previous):
        if record and sample and sample.status.boot == situation.state.tenure.opened_boot:
            # Keep the stored GTIDs of its own origin too, because they reveal a reset just before it went down.
            seen = sample.status.executed | GtidSet.parse(record.gtids).of_origins([sample.status.origin])
            record = replace(_sources_of(situation, sample.status), gtids=str(seen))
            return situation.with_parts(situation.state.tenure.with_record(record))
    return situation


def _keep_record_current(situation: Situation, primary: ServerStatus) -> Situation:
    """Store the primary's set when the part that the check relies on has changed, or the set has grown enough."""
    old, new = situation.state.tenure.record, _sources_of(situation, primary)
    if old and (old.origins, old.feeds) == (new.origins, new.feeds) and not against_dead_primary(primary.executed, old):
        marked, reached = (
            gtids.of_origins([primary.origin]).size() for gtids in (GtidSet.parse(old.gtids), primary.executed)
        )
        # A large set takes long to store, so leave it to the next pass if this one publishes the new writer.
        is_opening = (operation := situation.state.operation) is not None and operation.steps[-1].name == "open"
        if reached <= marked * _MARK_AGAIN_AT or is_opening:
            return situation
    return situation.with_parts(situation.state.tenure.with_record(record_of(situation, primary)))


def repair_command(situation: Situation, server: str) -> str:
    gtids = str(situation.errant(server))
    named = gtids if len(gtids) <= _LONGEST_IN_A_COMMAND else "THE SET THAT errant show PRINTS"
    return f"tillerman errant repair {situation.name} {server} --gtids '{named}'"
