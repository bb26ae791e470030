"""Whether a failover or a switchover can succeed, and the commit point."""

from dataclasses import dataclass
from datetime import timedelta

from tillerman_controller.decide import candidates, errant, protection
from tillerman_controller.decide.death import grounds_for_failover
from tillerman_controller.decide.errant import ErrantVerdict
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import Acker, PrimaryRecord, Request
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerStatus

AUTOMATIC = Request(by="tillerman")


@dataclass(frozen=True)
class Plan:
    candidate: str
    reasons: list[str]
    # A replica that has received more, from which the candidate first catches up.
    donor: str | None = None


def check_may_operate(s: Situation) -> None:
    if not s.settings.managed:
        message = f'{s.name} is in {s.settings.mode} mode, which changes no server; set mode = "manual" or "auto"'
        raise Refused("mode_forbids", message)
    if operation := s.state.operation:
        message = f"a {operation.kind} is still running; wait for operation {operation.id}"
        raise Refused("operation_in_progress", message, operation=operation.id)
    if s.state.primary is None:
        raise Refused("no_primary", f"the primary of {s.name} is not known yet; make exactly one server writable")


def plan_failover(s: Situation, request: Request) -> Plan:
    candidates.check_target(s, request)
    check_may_operate(s)
    evidence = grounds_for_failover(s)
    failure = s.snapshot.servers[s.state.primary or ""].failure
    if evidence is None:
        seen = (
            "answers" if failure is None or failure.answered else "may be alive: a replica or an agent still hears it"
        )
        advice = f"To move a working primary, run `tillerman switchover {s.name}`"
        raise Refused("primary_alive", f"the primary, {s.state.primary}, {seen}. {advice}")
    if request == AUTOMATIC and (wait := cooldown_left(s)):
        message = f"the last failover was recent, and the cooldown has {wait:.0f} s left"
        raise Refused("cooldown", f"{message}. To go on now, run `tillerman failover {s.name}`")
    plan = choose_successor(s, request)
    return Plan(plan.candidate, [evidence, *plan.reasons], plan.donor)


def choose_successor(s: Situation, request: Request) -> Plan:
    """Run before the receivers are stopped, as a check, and after, as the decision."""
    candidates.check_target(s, request)
    proof = _prove_nothing_is_lost(s, request)
    candidate, reasons = candidates.choose(s, request, by_received=True)
    usable = [name for name in s.others if not candidates.cannot_pass_on(s, name, request)]
    fullest = candidates.best_first(s, [name for name in usable if not s.errant(name) or name == candidate], True)[0]
    if candidates.received(s, candidate).reaches(candidates.received(s, fullest)):
        fullest = candidate
    _check_no_acker_has_more(s, request, fullest)
    if fullest == candidate:
        return Plan(candidate, [proof, *reasons])
    return Plan(candidate, [proof, *reasons, f"{candidate} first catches up from {fullest}"], fullest)


def doubt_about_data(s: Situation) -> tuple[str, str] | None:
    """Why it cannot be proved that the replicas hold every acknowledged write: a code and a reason."""
    if not s.lossless:
        return None if s.settings.allow_data_loss else ("unprotected", "replication is asynchronous")
    if not s.state.protected:
        why = "semi-sync is off for want of ackers" if s.state.degraded else "no barrier has passed yet"
        return "unprotected", f"the cluster is unprotected ({why})"
    needed = len(s.state.ackers) - s.settings.acks + 1
    missing = [name for name in s.state.ackers if not protection.is_proven(s, name)]
    if len(s.state.ackers) - len(missing) >= needed:
        return None
    states = [
        f"{name} {'has not passed a barrier since it joined or restarted' if s.status(name) else 'is unreachable'}"
        for name in missing
    ]
    return (
        "ackers_missing",
        f"{needed} of the ackers {', '.join(s.state.ackers)} are needed, but {' and '.join(states)}",
    )


def _prove_nothing_is_lost(s: Situation, request: Request) -> str:
    doubt = doubt_about_data(s)
    if doubt is None and not s.lossless:
        return "replication is asynchronous, and allow_data_loss is set"
    if doubt is None:
        holders = [name for name in s.state.ackers if protection.is_proven(s, name)]
        return f"every acknowledged write has reached {' or '.join(holders)}"
    if request.accept_data_loss:
        return f"{request.by} accepted a loss of data: {doubt[1]}"
    raise Refused(doubt[0], f"acknowledged writes could be lost: {doubt[1]}.{_how_far_behind(s)} {_way_on(s)}")


def _how_far_behind(s: Situation) -> str:
    last = s.snapshot.servers[s.state.primary or ""].last
    if last is None:
        return ""
    gaps = {name: last.status.executed.size() - candidates.received(s, name).size() for name, _ in s.replicas()}
    return "".join(f" {name} lacks at least {gap} transaction(s)." for name, gap in gaps.items() if gap > 0)


def _way_on(s: Situation) -> str:
    return f"To go on regardless, run `tillerman failover {s.name} --accept-data-loss`"


def _check_no_acker_has_more(s: Situation, request: Request, fullest: str) -> None:
    if request.accept_data_loss:
        return
    kept = candidates.received(s, fullest)
    for name in s.state.ackers:
        if s.status(name) and name not in s.state.quarantined and not kept.reaches(candidates.received(s, name)):
            obstacle = candidates.cannot_pass_on(s, name, request) or "has a different history"
            raise Refused(
                "writes_out_of_reach",
                f"only {name} has {candidates.received(s, name) - kept}, which may have been acknowledged, "
                f"and it {obstacle}. {_way_on(s)}",
                server=name,
            )


def cooldown_left(s: Situation) -> float:
    if s.state.last_failover_at is None:
        return 0.0
    ends = s.state.last_failover_at + timedelta(seconds=s.settings.failover_cooldown)
    return max(0.0, (ends - s.snapshot.wall).total_seconds())


def plan_switchover(s: Situation, request: Request) -> Plan:
    candidates.check_target(s, request)
    check_may_operate(s)
    if s.primary is None or not s.primary_is_open:
        message = f"a switchover needs a working primary, and {s.state.primary} is not"
        raise Refused("primary_unavailable", f"{message}. See `tillerman failover {s.name} --dry-run`")
    if protection.commits_have_waited(s) >= s.settings.failure_timeout:
        raise Refused("primary_stalled", f"commits on {s.state.primary} are waiting for an acknowledgement")
    candidate, reasons = candidates.choose(s, request, by_received=False)
    status = s.status(candidate)
    assert status is not None and status.source is not None
    if status.source.receiver != "running" or not status.source.applier_running:
        raise Refused("target_not_eligible", f"{candidate} is not replicating", server=candidate)
    lag = lag_seconds(s, candidate) or 0.0
    if lag > s.settings.max_lag or s.is_stuck(candidate):
        message = f"{candidate} is {lag:.1f} s behind, and writes would be held until it caught up; try again later"
        raise Refused("target_lagging", message, server=candidate)
    return Plan(candidate, reasons)


def lag_seconds(s: Situation, name: str) -> float | None:
    """The agents' pt-heartbeat figure, or failing that the replica's own."""
    if name == s.state.primary:
        return 0.0 if s.primary else None
    views = (sighting.report.clusters[s.name].servers.get(name) for sighting in s.live_agents().values())
    measured = [view.lag_seconds for view in views if view and view.reachable and view.lag_seconds is not None]
    if measured:
        return min(measured)
    status = s.status(name)
    return status.source.lag_seconds if status and status.source else None


def reasons_not_ready(s: Situation) -> list[str]:
    """What would stop an automatic failover if the primary died now."""
    reasons = []
    try:
        check_may_operate(s)
        if s.settings.mode == "manual":
            reasons.append("the mode is manual, so a failover has to be asked for")
        if wait := cooldown_left(s):
            reasons.append(f"the failover cooldown has {wait:.0f} s left")
        if doubt := doubt_about_data(s):
            reasons.append(doubt[1])
        for name in s.state.ackers:
            if s.status(name) and (obstacle := candidates.cannot_pass_on(s, name, AUTOMATIC)):
                reasons.append(f"{name} could be the only holder of an acknowledged write, and it {obstacle}")
        candidates.choose(s, AUTOMATIC, by_received=False)
    except Refused as refusal:
        reasons.append(str(refusal))
    return reasons


def promote(s: Situation, request: Request, status: ServerStatus, verdict: ErrantVerdict) -> Situation:
    """The commit point: the only way in which tillerman makes a server the primary."""
    name = verdict.server
    if verdict.checked != status.executed or name == s.state.primary:
        raise Refused("errant_check_stale", f"{name} has changed since its errant check")
    if not candidates.accepts(request, name, verdict.errant):
        raise candidates.errant_refusal(errant.with_verdicts(s, {name: verdict.errant}), name)
    _check_all_is_applied(s, request, status)
    s = s.storing(
        epoch=s.state.epoch + 1,
        primary=name,
        primary_record=PrimaryRecord(origins=[status.origin], gtids=str(status.executed)),
        opened_boot=None,
        revoked=False,
        protected=False,
        interrupted={other: start for other, start in s.state.interrupted.items() if other != name},
    )
    s = _quarantine_those_ahead(errant.with_verdicts(s, {}), status)
    ackers = protection.wanted_ackers(s)
    too_few = len(ackers) < s.settings.acks and s.settings.without_ackers == "degrade"
    return protection.new_round(
        s, ackers={other: Acker() for other in sorted(ackers)}, degraded=too_few or not s.lossless
    )


def _check_all_is_applied(s: Situation, request: Request, status: ServerStatus) -> None:
    """The last line of defence, whatever the steps before have done."""
    for name in s.state.ackers:
        counts = protection.is_proven(s, name) and name not in s.state.quarantined and not request.accept_data_loss
        if counts and not status.has_applied(candidates.received(s, name)):
            missing = candidates.received(s, name) - status.executed
            raise Refused("writes_out_of_reach", f"the candidate has not applied {missing}, which {name} received")


def _quarantine_those_ahead(s: Situation, leader: ServerStatus) -> Situation:
    """A server with more of the old primary's history than the new one has cannot follow it."""
    ahead = {
        name: extra | s.errant(name)
        for name in s.others
        if (status := s.status(name))
        and not leader.has_applied(extra := s.clean_received(name, status) - leader.executed)
    }
    return errant.with_verdicts(s.storing(quarantined=sorted({*s.state.quarantined, *ahead})), ahead)
