"""A failover, up to its commit point."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from tillerman_controller.model.changes import Fence
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Track
from tillerman_controller.operations import hooks, steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import candidates, errant, history, promotion
from tillerman_controller.replication.decide.death import evidence_of_death
from tillerman_controller.replication.decide.promotion import Plan
from tillerman_controller.routing import routes
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_service.commands import CommandError
from tillerman_service.tasks import now

_FRESH_FOR = 0.02


async def run(cluster: Cluster) -> None:
    operation = steps.running(cluster)
    s = steps.noted(cluster, routes.publish(history.for_failover(cluster.situation()), writer=None), "bar_writes")
    if operation.old_primary and (s.primary or _needs_fence_command(s)):
        steps.stop_if_cancelled(cluster, operation)
        await cluster.save(s.state)
        await _fence(cluster, operation.old_primary)
        s = cluster.situation()

    # With enough ackers stopped, the old primary can acknowledge nothing new.
    stopped = await steps.revoke(cluster, s.storing(revoked=True))
    s = _among(cluster.situation(), stopped)
    s = errant.with_verdicts(
        s, {name: errant.check_without_primary(s, name, one).errant for name, one in stopped.items()}
    )
    s, plan = await _choose(cluster, s)
    chosen = steps.running(cluster).but(target=plan.candidate, reasons=[operation.reasons[0], *plan.reasons])

    s, status = s.storing(operation=chosen), stopped.get(plan.candidate)
    # An acker that was not seen to stop may go on acknowledging for the old primary.
    was_fenced = any(step.name == "fence" for step in chosen.steps)
    if s.settings.fence and operation.old_primary and not was_fenced and _needs_fence_command(s):
        await cluster.save(s.state)
        await _run_fence_command(cluster, s.settings.fence, operation.old_primary)
        s, status = replace(s, state=cluster.state), None
    if s.settings.before_promotion:
        await cluster.save(s.state)
        await hooks.before_promotion(cluster)
        steps.stop_if_primary_is_back(cluster)
        # However short it was, it may have written to the candidate.
        s, status = replace(s, state=cluster.state), None

    s = steps.noted(cluster, s, "apply", plan.candidate)
    if status is None or plan.donor or not _has_just_shown_all_applied(cluster, s, plan.candidate, status):
        steps.stop_if_cancelled(cluster, operation)
        await cluster.save(s.state)
        status = await steps.apply(cluster, plan.candidate, candidates.received(s, plan.candidate))
        if plan.donor:
            await steps.begin(cluster, "catch_up", f"{plan.candidate} from {plan.donor}")
            status = await _catch_up(cluster, plan.candidate, plan.donor, candidates.received(s, plan.donor))
        s = _among(cluster.situation(), stopped | {plan.candidate: status})
    try:
        await steps.commit(cluster, s, status, errant.check_without_primary(s, plan.candidate, status))
    except Refused:
        # The verdicts and the choice may not be stored yet, and they explain the refusal.
        await cluster.save(s.state)
        raise


async def _choose(cluster: Cluster, s: Situation) -> tuple[Situation, Plan]:
    """If every candidate is locked, the best one's backlog is waited for, and the first to come free is taken."""
    choose = partial(promotion.choose_successor, request=steps.running(cluster).request)

    async def with_a_free_one() -> Plan | None:
        with suppress(Refused):
            return await steps.plan_for_one_that_can_lead(cluster, s, choose)
        return None

    if plan := await with_a_free_one():
        return s, plan
    best = choose(s).candidate
    await steps.begin(cluster, "apply", best, s)
    await steps.apply(cluster, best, candidates.received(s, best), unless=with_a_free_one)
    s = replace(s, state=cluster.state)
    return s, await steps.plan_for_one_that_can_lead(cluster, s, choose)


def _has_just_shown_all_applied(cluster: Cluster, s: Situation, name: str, status: ServerStatus) -> bool:
    """The errant check must not rest on an old answer."""
    track = cluster.observer.tracks[name]
    is_fresh = track.last is not None and track.status is status and now() - track.last.answered_at < _FRESH_FOR
    return is_fresh and status.has_applied(candidates.received(s, name))


def _needs_fence_command(s: Situation) -> bool:
    return bool(s.settings.fence) and not (s.lossless and promotion.doubt_about_data(s) is None)


async def _fence(cluster: Cluster, old: str) -> None:
    if cluster.situation().primary:
        if not evidence_of_death(cluster.situation()):
            await _check_has_logged_everything(cluster, old)
            await steps.begin(cluster, "fence_stalled", old, cluster.situation().storing(fence_begun=True))
        cluster.repairs.start([Fence(old)], row=None)
    if cluster.settings.fence and _needs_fence_command(cluster.situation()):
        await _run_fence_command(cluster, cluster.settings.fence, old)


async def _check_has_logged_everything(cluster: Cluster, old: str) -> None:
    """A disk that fills up may close the binlog first, and stall the commits a moment later."""
    if not steps.running(cluster).request.accept_data_loss and await cluster.databases[old].has_closed_its_binlog():
        raise Refused("unprotected", f"{old} has stopped writing its binlog, so no replica has its last writes")


async def _run_fence_command(cluster: Cluster, command: list[str], server: str) -> None:
    """Where stopping the receivers does not stop the old primary, this has to."""
    await steps.begin(cluster, "fence", server)
    try:
        await cluster.run_command(command, server, cluster.settings.fence_timeout)
    except CommandError as error:
        operation = steps.running(cluster)
        if not operation.request.accept_data_loss:
            way_on = f"To go on regardless, run `tillerman failover {cluster.name} --accept-data-loss`"
            raise Refused("fence_failed", f"{server} could not be fenced: {error}. {way_on}") from None
        await cluster.save(cluster.state.but(operation=operation.with_detail(f"failed: {error}")))


async def _catch_up(cluster: Cluster, candidate: str, donor: str, gtids: GtidSet) -> ServerStatus:
    await steps.apply(cluster, donor, gtids)
    # The candidate has applied all that it acknowledged, so nothing rests on its relay log any more.
    ackers = {
        name: acker.but(relay_log_marks=[]) if name == candidate else acker
        for name, acker in cluster.state.ackers.items()
    }
    await cluster.save(cluster.state.but(interrupted=cluster.state.interrupted | {candidate: True}, ackers=ackers))
    database = cluster.databases[candidate]
    await database.attach(cluster.settings.upstream(candidate, donor), acknowledge=False, start_applier=True)
    await steps.apply(cluster, candidate, gtids)
    status = await steps.ask(cluster, candidate, database.stop_receiver())
    return await steps.apply(cluster, candidate, status.received)


def _among(s: Situation, stopped: dict[str, ServerStatus]) -> Situation:
    """A replica counts only as it was when its receiver was seen stopped."""
    tracks: dict[str, Track] = dict(s.snapshot.servers)
    for name in s.others:
        track = tracks[name]
        if name in stopped and track.last:
            tracks[name] = replace(track, last=replace(track.last, status=stopped[name]), failure=None)
        elif track.status and track.status.source and s.in_replica_role(name, track.status):
            failure = ServerError("silent", "its receiver could not be stopped")
            tracks[name] = track.failed(s.snapshot.now, failure, s.snapshot.now)
    return replace(s, snapshot=replace(s.snapshot, servers=tracks))
