"""The commit point: the one place where tillerman makes a replica the primary, and its last checks."""

from dataclasses import replace

from tillerman_controller.model.errant import Errant
from tillerman_controller.model.operation import Request
from tillerman_controller.model.primary import PrimaryRecord, Tenure
from tillerman_controller.model.protection import Protection
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import candidates, errant, feeds, history, promotion, protection
from tillerman_controller.replication.decide.assessment import accepts
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus


def promote(s: Situation, request: Request, status: ServerStatus, verdict: ErrantVerdict) -> Situation:
    """`status` is the candidate's, and `verdict` the errant check's answer for exactly that."""
    name, before, old = verdict.server, s.state, s.primary_name
    if verdict.checked != status.executed or name == old:
        raise Refused("errant_check_stale", f"{name} has changed since its errant check")
    if not accepts(request, name, verdict.errant):
        raise candidates.errant_refusal(errant.with_verdicts(s, {name: verdict.errant}), name)
    check_is_not_being_rebuilt(s, name)
    _check_all_is_applied(s, request, status)
    nothing_is_lost = s.lossless and status.read_only and promotion.doubt_about_data(s) is None

    inherited, fed = _inherited_by(s, status), feeds.of_primary(s)
    record = PrimaryRecord(origins=[status.origin], gtids=str(status.executed | inherited), inherited=str(inherited))
    tried = before.tenure.tried if s.primary_is_open or s.primary is None else sorted({*before.tenure.tried, old})
    state = before.with_parts(
        before.schedule.to_be_started(),
        replace(before.errant, missed=_who_missed_it(s, status) | before.errant.missed),
        replace(before.channels, stranded=before.channels.stranded | ({old: fed} if fed else {})),
        replace(before.members, unfenced=before.members.unfenced | {old: before.tenure.opened_boot}),
    )
    s = s.with_state(state.with_primary(name, before.epoch + 1, Tenure(record=record, tried=tried)))
    s = _quarantine_those_ahead(errant.with_verdicts(history.after_promotion(s, old), {}), status)
    return s.storing(_noting_unacknowledged(before.errant, s.state.errant, nothing_is_lost), _first_ackers(s, status))


def _noting_unacknowledged(before: Errant, after: Errant, nothing_is_lost: bool) -> Errant:
    """The new primary has every acknowledged write, so a replica that is ahead of it has only others."""
    still_ahead = [name for name in before.ahead_unacknowledged if name in before.quarantined]
    newly_ahead = [name for name in after.quarantined if name not in before.quarantined]
    return replace(after, ahead_unacknowledged=still_ahead + newly_ahead if nothing_is_lost else [])


def _first_ackers(s: Situation, primary: ServerStatus) -> Protection:
    wanted, stored = protection.wanted_ackers(s), s.state.protection
    too_few = len(wanted) < s.settings.acks and s.settings.without_ackers == "degrade"
    # One that cannot be asked may still have semi-sync on, and point at this server from an earlier epoch.
    unsure = {name for name in stored.locks.get(s.primary_name, {}) if name in s.others and not s.status(name)}
    ackers = (wanted | unsure | stored.ackers.keys()) - {s.primary_name} if s.lossless else set()
    can_wait = s.lossless and not too_few and protection.can_wait_for_acks(s, primary)
    return stored.starting_over(sorted(ackers), "strict" if can_wait else "off")


def _inherited_by(s: Situation, leader: ServerStatus) -> GtidSet:
    """MariaDB's binlog state lists only what it has logged.

    It has applied more if it was restored from a backup, or was sent a statement about a temporary table.
    """
    if leader.flavor != "mariadb":
        return EMPTY
    record = s.state.tenure.record
    past = GtidSet.parse(record.gtids if record else "") if s.state.history.broken else s.primary_history
    position = leader.source.applied if leader.source else leader.restored_at
    return (past.reached_by(position) | position) - leader.executed


def check_is_not_being_rebuilt(s: Situation, name: str) -> None:
    if why := s.state.history.strangers.get(name):
        raise Refused("target_not_eligible", f"{name} needs a rebuild: {why}")
    if name in s.state.rebuilds.running or name in s.state.rebuilds.half_done:
        raise Refused("target_not_eligible", f"a rebuild of {name} has not finished")


def _check_all_is_applied(s: Situation, request: Request, status: ServerStatus) -> None:
    """The last line of defence, whatever the steps before have done."""
    for name in s.state.protection.ackers:
        counts = protection.is_proven(s, name) and not s.is_quarantined(name) and not request.accept_data_loss
        if counts and not status.has_applied(candidates.received(s, name)):
            missing = candidates.received(s, name) - status.executed
            raise Refused("writes_out_of_reach", f"the candidate has not applied {missing}, which {name} received")


def _who_missed_it(s: Situation, leader: ServerStatus) -> dict[str, PrimaryRecord]:
    old = s.state.tenure.record
    if old is None or (s.primary and s.primary.read_only and leader.has_applied(s.primary.executed)):
        return {}
    # Only the old primary's own history is compared, and the whole set may have a megabyte.
    kept = replace(old, gtids=str((leader.executed | _inherited_by(s, leader)).of_origins(old.origins)), inherited="")
    return {name: kept for name in s.settings.servers if name == s.state.primary or not s.status(name)}


def _quarantine_those_ahead(s: Situation, leader: ServerStatus) -> Situation:
    """A server with more of the old primary's history than the new one has cannot follow it."""
    ahead = {}
    for name in s.others:
        if (status := s.status(name)) and not s.cannot_be_compared(name):
            extra = s.clean_received(name, status) - leader.executed
            # An adopted server may have been followed, and written to, since it was read.
            extra = extra if leader.read_only else extra.without_origins([leader.origin])
            if not leader.has_applied(extra):
                ahead[name] = str(extra | s.errant(name))
    return s.storing(s.state.errant.quarantining(ahead))
