"""The plan of a failover or a switchover. Status, `explain`, a dry run and the operation itself all ask here."""

from dataclasses import replace

from tillerman_controller.model.operation import AUTOMATIC, OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    candidates,
    errant,
    feeds,
    history,
    primary,
    protection,
    scheduled_events,
)
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_controller.replication.decide.death import grounds_for_failover, stall, will_not_open
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus


def plan_failover(s: Situation, request: Request, by_received: bool = True) -> Plan:
    s = history.for_failover(s)
    if s.primary is None and s.state.tenure.record is None and s.compares_gtids:
        s = errant.with_verdicts(
            s, {name: errant.check_without_primary(s, name, one).errant for name, one in s.replicas()}
        )
    candidates.check_target(s, request)
    permission.check_may_operate(s)
    evidence = grounds_for_failover(s)
    if evidence is None:
        failure = s.primary_track.failure
        heard = "answers" if failure is None or failure.answered else "may be alive: it is still heard"
        advice = f"To move a working primary, run `tillerman switchover {s.name}`"
        raise Refused("primary_alive", f"the primary, {s.state.primary}, {heard}. {advice}")
    if by_hand := primary.promoted_by_hand(s):
        raise Refused("promoted_by_hand", primary.adoption_advice(s, by_hand))
    if request.automatic and (hindrance := permission.hindrance_to_automatic(s)):
        raise hindrance
    return replace(choose_successor(s, request, by_received), evidence=evidence)


def choose_successor(s: Situation, request: Request, by_received: bool = True) -> Plan:
    """Run before the receivers are stopped, as a check, and after, as the decision."""
    candidates.check_target(s, request)
    proof = _prove_nothing_is_lost(s, request)
    _check_histories_can_be_judged(s, request)
    plan = _with_side_effects(s, request, "failover", candidates.choose(s, request, by_received))
    candidate = plan.candidate
    usable = [name for name in s.others if not ReplicaAssessment(s, name).obstacle_to_passing_on(request)]
    fullest = candidates.best_first(s, [name for name in usable if not s.errant(name) or name == candidate], True)[0]
    if candidates.received(s, candidate).reaches(candidates.received(s, fullest)):
        fullest = candidate
    _check_no_acker_has_more(s, request, fullest)
    if fullest != candidate and (gap := _gap_between(s, candidate, fullest)):
        # MariaDB would send on from where its binlogs begin, with no word of the gap.
        passed_over = s.snapshot.obstacles_to_leading | {candidate: f"needs {gap}, which {fullest} has in no binlog"}
        return choose_successor(s.passing_over(passed_over), request, by_received)
    return replace(plan, proof=proof, donor=None if fullest == candidate else fullest)


def _with_side_effects(s: Situation, request: Request, kind: OperationKind, plan: Plan) -> Plan:
    effects = feeds.check_may_strand(s, request, kind) + scheduled_events.for_the_plan(s, plan.candidate)
    return replace(plan, choice=plan.choice + effects)


def _gap_between(s: Situation, candidate: str, donor: str) -> GtidSet:
    behind, ahead = s.status(candidate), s.status(donor)
    assert behind is not None and ahead is not None
    return EMPTY if s.can_follow(candidate, behind, ahead) else ahead.purged - behind.received


def _check_histories_can_be_judged(s: Situation, request: Request) -> None:
    if s.state.tenure.record is None and request.automatic and not request.accept_data_loss:
        message = f"{s.state.primary} was never seen alive, so the replicas can only be compared with one another"
        raise Refused("primary_never_seen", f"{message}. To go on, run `tillerman failover {s.name}`")


def doubt_about_data(s: Situation) -> Refused | None:
    """Why it cannot be proved that the replicas hold every acknowledged write."""
    if s.state.history.broken:
        return Refused("unprotected", history.describe(s.state.history.broken))
    if not s.lossless:
        return None if s.settings.allow_data_loss else Refused("unprotected", "replication is asynchronous")
    if disorder := feeds.doubt_about_order(s):
        return Refused("unprotected", disorder)
    if not s.state.protection.protected:
        return Refused("unprotected", f"the cluster is unprotected ({protection.why_unprotected(s)})")
    if s.state.history.silent_between_binlogs is not None or history.died_between_binlogs(s):
        return Refused(
            "unprotected", f"{s.state.primary} never began its next binlog, and may have committed without one"
        )
    needed = len(s.state.protection.ackers) - s.state.protection.protected_acks + 1
    missing = [
        name for name in s.state.protection.ackers if s.is_quarantined(name) or not protection.is_proven(s, name)
    ]
    if len(s.state.protection.ackers) - len(missing) >= needed:
        return None
    unproven = "has not passed a barrier since it joined, restarted or discarded its relay log"
    states = [
        f"{name} {'is quarantined' if s.is_quarantined(name) else unproven if s.status(name) else 'is unreachable'}"
        for name in missing
    ]
    return Refused(
        "ackers_missing",
        f"{needed} of the ackers {', '.join(s.state.protection.ackers)} are needed, but {' and '.join(states)}",
    )


def _prove_nothing_is_lost(s: Situation, request: Request) -> str:
    doubt = doubt_about_data(s)
    if doubt is None and not s.lossless:
        return "replication is asynchronous, and allow_data_loss is set"
    if doubt is None:
        holders = [name for name in s.state.protection.ackers if protection.is_proven(s, name)]
        return f"every acknowledged write has reached {' or '.join(holders)}"
    if request.accept_data_loss:
        return f"{request.by} accepted a loss of data: {doubt}"
    raise Refused(doubt.code, f"acknowledged writes could be lost: {doubt}.{_how_far_behind(s)} {_way_on(s)}")


def _how_far_behind(s: Situation) -> str:
    last, record = s.primary_track.last, s.state.tenure.record
    known = last.status.executed if last else GtidSet.parse(record.gtids if record else "")
    gaps = {name: known.size() - candidates.received(s, name).size() for name, _ in s.replicas()}
    return "".join(f" {name} lacks at least {gap} transaction(s)." for name, gap in gaps.items() if gap > 0)


def _way_on(s: Situation) -> str:
    return f"To go on regardless, run `tillerman failover {s.name} --accept-data-loss`"


def _check_no_acker_has_more(s: Situation, request: Request, fullest: str) -> None:
    if request.accept_data_loss:
        return
    kept = candidates.received(s, fullest)
    for name in s.state.protection.ackers:
        if s.status(name) and not s.is_quarantined(name) and not kept.reaches(candidates.received(s, name)):
            obstacle = ReplicaAssessment(s, name).obstacle_to_passing_on(request) or "has a different history"
            raise Refused(
                "writes_out_of_reach",
                f"only {name} has {candidates.received(s, name) - kept}, which may have been acknowledged, "
                f"and it {obstacle}. {_way_on(s)}",
                server=name,
            )


def plan_switchover(s: Situation, request: Request) -> Plan:
    candidates.check_target(s, request)
    permission.check_may_operate(s)
    if s.primary is None or not s.primary_is_open:
        message = f"a switchover needs a working primary, and {s.state.primary} is not"
        raise Refused("primary_unavailable", f"{message}. See `tillerman failover {s.name} --dry-run`")
    if stall(s) or protection.commits_have_waited(s) >= s.settings.failure_timeout:
        cause = stall(s) or f"commits on {s.state.primary} are waiting for an acknowledgement"
        raise Refused("primary_stalled", f"{cause}. See `tillerman failover {s.name} --dry-run`")
    for name, rebuild in s.state.rebuilds.running.items():
        raise Refused(
            "rebuild_in_progress", f"{name} is being rebuilt from the primary; wait for operation {rebuild.id}"
        )
    permission.check_proxies_would_follow(s)
    plan = candidates.choose(s, request, by_received=False)
    candidate, status = plan.candidate, s.status(plan.candidate)
    assert status is not None and status.source is not None
    if status.source.receiver != "running" or not status.source.applier_running:
        raise Refused("target_not_eligible", f"{candidate} is not replicating", server=candidate)
    lag = s.lag_seconds(candidate) or 0.0
    if lag > s.settings.max_lag or s.is_stuck(candidate):
        message = f"{candidate} is {lag:.1f} s behind, and writes would be held until it caught up; try again later"
        raise Refused("target_lagging", message, server=candidate)
    return _with_side_effects(s, request, "switchover", plan)


def replace_closed_primary(s: Situation) -> Plan | None:
    """A primary that cannot be opened is alive, and has every write. So it hands over, whatever the cooldown says."""
    cause, is_free = will_not_open(s), not (s.state.operation or s.state.controls.pause or s.state.tenure.cancelled_by)
    if not (cause and is_free and s.settings.mode == "auto" and s.state.primary in s.snapshot.repair_errors):
        return None
    try:
        untried = s.passing_over(dict.fromkeys(s.state.tenure.tried, "has been tried already"))
        plan = _with_side_effects(s, AUTOMATIC, "switchover", candidates.choose(untried, AUTOMATIC, by_received=False))
    except Refused:
        return None
    return replace(plan, evidence=cause)


def progress_of_applier(s: Situation, name: str, status: ServerStatus, gtids: GtidSet) -> str:
    """Of a server that has yet to apply `gtids`. It refuses if that will never be."""
    source = status.source
    if source is None or not source.applier_running:
        cause = source.applier_error if source and source.applier_error else "it was stopped"
        raise Refused("applier_stopped", f"the applier of {name} is not running: {cause}")
    if source.receiver == "stopped" and not status.has_received(gtids):
        raise Refused("catch_up_failed", f"{name} cannot get the rest: {source.receiver_error or 'it is stopped'}")
    left = max(1, gtids.size() - (status.executed - s.errant(name)).size())
    return f"{name} has {left} transaction(s) to apply ({source.applier_state})"
