"""A promotion's last checks, and the state with its new primary. Storing that state is the commit point."""

from dataclasses import replace

from tillerman_controller.model.errant import Errant
from tillerman_controller.model.operation import Request
from tillerman_controller.model.primary import PrimaryRecord, Tenure
from tillerman_controller.model.protection import Protection
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    acknowledgements,
    candidates,
    errant,
    feeds,
    former_primaries,
    history,
    promotion,
)
from tillerman_controller.replication.decide.assessment import accepts
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal


def promote(situation: Situation, request: Request, status: ServerStatus, verdict: ErrantVerdict) -> Situation:
    """Make the candidate the primary, or refuse. `verdict` must be the errant check's result for exactly `status`."""
    name, before, old = verdict.server, situation.state, situation.primary_name
    if verdict.checked != status.executed or name == old:
        raise Refusal.ERRANT_CHECK_STALE(server=name)
    if not accepts(request, name, verdict.errant):
        raise candidates.errant_refusal(errant.with_verdicts(situation, {name: verdict.errant}), name)
    check_is_not_being_rebuilt(situation, name)
    if name in before.channels.relaxed:
        raise Refusal.NOT_ELIGIBLE(server=name, obstacle="has yet to sync what it applied in the last failover")
    _check_all_is_applied(situation, request, status)
    nothing_is_lost = situation.wants_semi_sync and status.read_only and promotion.doubt_about_data(situation) is None

    inherited, fed = _inherited_by(situation, status), feeds.of_primary(situation)
    record = PrimaryRecord(origins=[status.origin], gtids=str(status.executed | inherited), inherited=str(inherited))
    tried = (
        before.tenure.tried
        if situation.primary_is_open or situation.primary is None
        else sorted({*before.tenure.tried, old})
    )
    # A switchover keeps all that the old primary has, whether or not the cluster is protected.
    is_switchover = before.operation is not None and before.operation.kind == "switchover"
    former = former_primaries.after_promotion(
        situation, name, is_switchover or (nothing_is_lost and not request.accept_data_loss)
    )
    channels = replace(before.channels, stranded=before.channels.stranded | ({old: fed} if fed else {}))
    # One that never opened still has its channel, which its own promotion has stopped.
    if (seen := situation.last_seen.get(old)) and situation.source_of(seen):
        channels = channels.to_be_started(old)
    state = before.with_parts(
        before.schedule.to_be_started(),
        replace(
            before.errant, missed=_records_for_absent_servers(situation, status) | before.errant.missed, former=former
        ),
        channels,
        replace(before.members, unfenced=before.members.unfenced | {old: before.tenure.opened_boot}),
    )
    situation = situation.with_state(state.with_primary(name, before.epoch + 1, Tenure(record=record, tried=tried)))
    situation = _quarantine_those_ahead(errant.with_verdicts(history.after_promotion(situation, old), {}), status)
    after = former_primaries.noting_receivers(before.errant, situation.state.errant, old)
    return situation.with_parts(
        _noting_unacknowledged(before.errant, after, nothing_is_lost), _first_ackers(situation, status)
    )


def _noting_unacknowledged(before: Errant, after: Errant, nothing_is_lost: bool) -> Errant:
    """Note which quarantined replicas are ahead of the new primary only by writes that were never acknowledged.

    That is known only if the promotion is proved to lose nothing. Otherwise the list is emptied.
    """
    still_ahead = [name for name in before.ahead_unacknowledged if name in before.quarantined]
    newly_ahead = [name for name in after.quarantined if name not in before.quarantined]
    return replace(after, ahead_unacknowledged=still_ahead + newly_ahead if nothing_is_lost else [])


def _first_ackers(situation: Situation, primary: ServerStatus) -> Protection:
    wanted, stored = acker_set.wanted_ackers(situation), situation.state.protection
    too_few = len(wanted) < situation.settings.acks and situation.settings.without_ackers == "degrade"
    # An unreachable, locked-out replica may still have semi-sync on, and point at this server from an earlier epoch.
    unsure = {name for name in situation.locked_out if name in situation.others and not situation.status(name)}
    ackers = (wanted | unsure | stored.ackers.keys()) - {situation.primary_name} if situation.wants_semi_sync else set()
    can_wait = situation.wants_semi_sync and not too_few and acknowledgements.can_wait_for_acks(situation, primary)
    return stored.starting_over(sorted(ackers), "strict" if can_wait else "off")


def _inherited_by(situation: Situation, leader: ServerStatus) -> GtidSet:
    """Return what a MariaDB server has applied but not logged, and what its binlog state therefore omits.

    That happens if it was restored from a backup, or was sent a statement about a temporary table.
    """
    state = situation.state
    if leader.flavor != "mariadb":
        return EMPTY
    record = state.tenure.record
    past = GtidSet.parse(record.gtids if record else "") if state.history.broken else situation.primary_history
    position = leader.source.applied if leader.source else leader.restored_at
    return (past.reached_by(position) | position) - leader.executed


def check_is_not_being_rebuilt(situation: Situation, name: str) -> None:
    if why := situation.state.history.strangers.get(name):
        raise Refusal.CANDIDATE_NEEDS_REBUILD(server=name, why=why)
    if name in situation.state.rebuilds.running or name in situation.state.rebuilds.half_done:
        raise Refusal.CANDIDATE_IS_HALF_REBUILT(server=name)


def _check_all_is_applied(situation: Situation, request: Request, status: ServerStatus) -> None:
    """Refuse unless the candidate has applied all that each proven acker outside quarantine has received.

    The plan has already checked that there are enough such ackers.
    """
    for name in situation.state.protection.ackers:
        counts = (
            acker_set.is_proven(situation, name) and not situation.is_quarantined(name) and not request.accept_data_loss
        )
        if counts and not status.has_applied(candidates.received(situation, name)):
            missing = candidates.received(situation, name) - status.executed
            raise Refusal.CANDIDATE_LACKS_WRITES(missing=missing, server=name)


def _records_for_absent_servers(situation: Situation, leader: ServerStatus) -> dict[str, PrimaryRecord]:
    """Record how much of the old primary's history was kept, for that server and for each unreachable one.

    The errant check compares each with this record when it returns. A clean switchover needs no record.
    """
    state = situation.state
    old = state.tenure.record
    if old is None or (
        situation.primary and situation.primary.read_only and leader.has_applied(situation.primary.executed)
    ):
        return {}
    # Keep only the old primary's origins. Nothing else is compared, and the whole set can take a megabyte.
    kept = replace(
        old, gtids=str((leader.executed | _inherited_by(situation, leader)).of_origins(old.origins)), inherited=""
    )
    return {name: kept for name in situation.settings.servers if name == state.primary or not situation.status(name)}


def _quarantine_those_ahead(situation: Situation, leader: ServerStatus) -> Situation:
    """Quarantine each server that has more of the old primary's history than the new primary, as it cannot follow."""
    ahead = {}
    for name in situation.others:
        if (status := situation.status(name)) and not situation.cannot_be_compared(name):
            extra = situation.clean_received(name, status) - leader.executed
            # An adopted server may have taken writes since it was read, and replicas may already have them.
            extra = extra if leader.read_only else extra.without_origins([leader.origin])
            if not leader.has_applied(extra):
                ahead[name] = str(extra | situation.errant(name))
    return situation.with_parts(situation.state.errant.quarantining(ahead))
