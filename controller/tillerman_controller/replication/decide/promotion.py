"""The plan of a failover or a switchover. Status, `explain`, a dry run and the operation itself all ask here."""

from dataclasses import replace

from tillerman_controller.model.operation import AUTOMATIC, OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    acknowledgements,
    backlog,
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
from tillerman_core.refusals import Refusal


def plan_failover(situation: Situation, request: Request, by_received: bool = True) -> Plan:
    situation = history.for_failover(situation)
    if situation.primary is None and situation.state.tenure.record is None and situation.compares_gtids:
        situation = errant.with_verdicts(
            situation,
            {
                name: errant.check_without_primary(situation, name, status).errant
                for name, status in situation.replicas()
            },
        )
    candidates.check_target(situation, request)
    permission.check_may_operate(situation)
    evidence = grounds_for_failover(situation)
    if evidence is None:
        failure = situation.primary_track.failure
        heard = "answers" if failure is None or failure.answered else "may be alive: it is still heard"
        raise Refusal.PRIMARY_ALIVE(situation, heard=heard)
    if by_hand := primary.promoted_by_hand(situation):
        raise Refusal.PROMOTED_BY_HAND(situation, writable=" and ".join(by_hand), server=by_hand[0])
    if request.automatic and (hindrance := permission.hindrance_to_automatic(situation)):
        raise hindrance
    return replace(choose_successor(situation, request, by_received), evidence=evidence)


def choose_successor(situation: Situation, request: Request, by_received: bool = True) -> Plan:
    """Choose the new primary. This runs as a check before the receivers stop, and as the decision afterwards."""
    candidates.check_target(situation, request)
    proof = _prove_nothing_is_lost(situation, request)
    _check_histories_can_be_judged(situation, request)
    plan = _with_side_effects(situation, request, "failover", candidates.choose(situation, request, by_received))
    candidate = plan.candidate
    usable = [
        name for name in situation.others if not ReplicaAssessment(situation, name).obstacle_to_passing_on(request)
    ]
    fullest = candidates.best_first(
        situation, [name for name in usable if not situation.errant(name) or name == candidate], True
    )[0]
    if candidates.received(situation, candidate).reaches(candidates.received(situation, fullest)):
        fullest = candidate
    _check_no_acker_has_more(situation, request, fullest)
    if fullest != candidate and (gap := _gap_between(situation, candidate, fullest)):
        # Pass this candidate over, because MariaDB would silently skip the gap and start at its oldest binlog.
        passed_over = situation.snapshot.obstacles_to_leading | {
            candidate: f"needs {gap}, which {fullest} has in no binlog"
        }
        return choose_successor(situation.passing_over(passed_over), request, by_received)
    return replace(plan, proof=proof, donor=None if fullest == candidate else fullest)


def ready_in_place_of(
    situation: Situation, candidate: str, stopped: dict[str, ServerStatus], request: Request
) -> dict[str, ServerStatus]:
    """The replicas that have applied all that any had received, while the candidate's applier has got nowhere."""
    if request.to or not situation.is_stuck(candidate):
        return {}
    received = [situation.clean_received(name, status) for name, status in stopped.items()]
    return {
        name: status
        for name, status in situation.replicas()
        if name in stopped.keys() - {candidate}
        and status.boot == stopped[name].boot
        and situation.snapshot.servers[name].receiver == "stopped"
        and all(map(status.has_applied, received))
    }


def _with_side_effects(situation: Situation, request: Request, kind: OperationKind, plan: Plan) -> Plan:
    effects = feeds.check_may_strand(situation, request, kind) + scheduled_events.for_the_plan(
        situation, plan.candidate
    )
    return replace(plan, choice=plan.choice + effects + _older_followers(situation, plan.candidate))


def _older_followers(situation: Situation, candidate: str) -> list[str]:
    series = {name: seen.version[:2] for name, seen in situation.last_seen.items()}
    shown = {name: ".".join(map(str, numbers)) for name, numbers in series.items()}
    return [
        f"{name} ({shown[name]}) would be older than its source, {candidate} ({shown[candidate]}), and may fail to "
        "replicate; upgrade it next"
        for name in series
        if series[name] < series.get(candidate, ())
    ]


def _gap_between(situation: Situation, candidate: str, donor: str) -> GtidSet:
    behind, ahead = situation.status(candidate), situation.status(donor)
    assert behind is not None and ahead is not None
    return EMPTY if situation.can_follow(candidate, behind, ahead) else ahead.purged - behind.received


def _check_histories_can_be_judged(situation: Situation, request: Request) -> None:
    if situation.state.tenure.record is None and request.automatic and not request.accept_data_loss:
        raise Refusal.PRIMARY_NEVER_SEEN(situation)


def doubt_about_data(situation: Situation) -> Refused | None:
    """Why an acknowledged write could be lost. None if none can be, or if `allow_data_loss` waives the proof.

    Each write reached `protected_acks` ackers, so any `len(ackers) - protected_acks + 1` proven ones hold every write.
    """
    ackers = situation.state.protection.ackers
    if situation.state.history.broken:
        return Refusal.HISTORY_IS_BROKEN(how=history.describe(situation.state.history.broken))
    if not situation.wants_semi_sync:
        return None if situation.settings.allow_data_loss else Refusal.ASYNCHRONOUS()
    if disorder := feeds.doubt_about_order(situation):
        return Refusal.FEED_SHARES_DOMAIN(disorder=disorder)
    if not situation.state.protection.protected:
        return Refusal.UNPROTECTED(why=protection.why_unprotected(situation))
    if situation.state.history.silent_between_binlogs is not None or history.died_between_binlogs(situation):
        return Refusal.DIED_BETWEEN_BINLOGS(situation)
    needed = len(ackers) - situation.state.protection.protected_acks + 1
    missing = [name for name in ackers if situation.is_quarantined(name) or not acker_set.is_proven(situation, name)]
    if len(ackers) - len(missing) >= needed:
        return None
    states = [f"{name} {_why_it_proves_nothing(situation, name)}" for name in missing]
    return Refusal.ACKERS_MISSING(needed=needed, ackers=", ".join(ackers), states=" and ".join(states))


def _why_it_proves_nothing(situation: Situation, acker: str) -> str:
    if situation.is_quarantined(acker):
        return "is quarantined"
    unproven = "has not passed a barrier since it joined, restarted or discarded its relay log"
    return unproven if situation.status(acker) else "is unreachable"


def _prove_nothing_is_lost(situation: Situation, request: Request) -> str:
    doubt = doubt_about_data(situation)
    if doubt is None and not situation.wants_semi_sync:
        return "replication is asynchronous, and allow_data_loss is set"
    if doubt is None:
        holders = [name for name in situation.state.protection.ackers if acker_set.is_proven(situation, name)]
        return f"every acknowledged write has reached {' or '.join(holders)}"
    if request.accept_data_loss:
        return f"{request.by} accepted a loss of data: {doubt}"
    raise Refusal.COULD_LOSE_WRITES.around(doubt, situation, gaps=_how_far_behind(situation))


def _how_far_behind(situation: Situation) -> str:
    last, record = situation.primary_track.last, situation.state.tenure.record
    known = last.status.executed if last else GtidSet.parse(record.gtids if record else "")
    gaps = {name: known.size() - candidates.received(situation, name).size() for name, _ in situation.replicas()}
    return "".join(f" {name} lacks at least {gap} transaction(s)." for name, gap in gaps.items() if gap > 0)


def _check_no_acker_has_more(situation: Situation, request: Request, fullest: str) -> None:
    if request.accept_data_loss:
        return
    kept = candidates.received(situation, fullest)
    for name in situation.state.protection.ackers:
        if (
            situation.status(name)
            and not situation.is_quarantined(name)
            and not kept.reaches(candidates.received(situation, name))
        ):
            obstacle = ReplicaAssessment(situation, name).obstacle_to_passing_on(request) or "has a different history"
            raise Refusal.WRITES_OUT_OF_REACH(
                situation, server=name, gtids=candidates.received(situation, name) - kept, obstacle=obstacle
            )


def plan_switchover(situation: Situation, request: Request) -> Plan:
    candidates.check_target(situation, request)
    permission.check_may_operate(situation)
    if situation.primary is None or not situation.primary_is_open:
        raise Refusal.NO_PRIMARY_TO_SWITCH_FROM(situation)
    if stall(situation) or acknowledgements.commits_have_waited(situation) >= situation.settings.failure_timeout:
        cause = stall(situation) or f"commits on {situation.state.primary} are waiting for an acknowledgement"
        raise Refusal.PRIMARY_STALLED(situation, cause=cause)
    for name, rebuild in situation.state.rebuilds.running.items():
        if rebuild.kind == "rebuild":
            raise Refusal.PRIMARY_IS_BEING_COPIED(server=name, operation=rebuild.id)
    permission.check_proxies_would_follow(situation)
    plan = candidates.choose(situation, request, by_received=False)
    candidate, status = plan.candidate, situation.status(plan.candidate)
    assert status is not None and status.source is not None
    if status.source.receiver != "running" or not status.source.applier_running:
        raise Refusal.CANDIDATE_DOES_NOT_REPLICATE(server=candidate)
    lag = situation.lag_seconds(candidate) or 0.0
    if lag > situation.settings.max_lag or situation.is_stuck(candidate):
        raise Refusal.CANDIDATE_LAGS(server=candidate, lag=lag)
    return _with_side_effects(situation, request, "switchover", plan)


def replace_closed_primary(situation: Situation) -> Plan | None:
    """Plan a switchover from a primary that cannot be opened. It has every write, so the cooldown does not apply."""
    state = situation.state
    cause = will_not_open(situation)
    is_free = not (state.operation or state.controls.pause or state.tenure.cancelled_by)
    if not (
        cause and is_free and situation.settings.mode == "auto" and state.primary in situation.snapshot.repair_errors
    ):
        return None
    try:
        untried = situation.passing_over(dict.fromkeys(state.tenure.tried, "has been tried already"))
        plan = _with_side_effects(
            situation, AUTOMATIC, "switchover", candidates.choose(untried, AUTOMATIC, by_received=False)
        )
    except Refused:
        return None
    return replace(plan, evidence=cause)


def progress_of_applier(situation: Situation, name: str, status: ServerStatus, gtids: GtidSet) -> str:
    """Describe how much of `gtids` the server has yet to apply. Raise `Refused` if it can never finish."""
    source = status.source
    if source is None or not source.applier_running:
        cause = source.applier_error if source and source.applier_error else "it was stopped"
        raise Refusal.APPLIER_STOPPED(server=name, cause=cause)
    if source.receiver == "stopped" and not status.has_received(gtids):
        raise Refusal.CATCH_UP_FAILED(server=name, error=source.receiver_error or "it is stopped")
    left = max(1, gtids.size() - (status.executed - situation.errant(name)).size())
    if source.applier_waits_for_lock:
        return f"{name} has {left} transaction(s) to apply, and its applier is blocked ({source.applier_state})"
    seconds = max(1, round(backlog.seconds_left(situation, name)))
    return f"{name} has {left} transaction(s) to apply, in about {seconds} s"
