"""Whether a failover or a switchover can succeed, and the commit point."""

from dataclasses import dataclass
from datetime import timedelta

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Acker, PrimaryRecord, Request
from tillerman_controller.replication.decide import (
    candidates,
    errant,
    feeds,
    foreign,
    history,
    protection,
    scheduled_events,
)
from tillerman_controller.replication.decide.death import grounds_for_failover, stall, will_not_open
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_controller.routing import hosts
from tillerman_controller.rules import membership
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

AUTOMATIC = Request(by="tillerman")


@dataclass(frozen=True)
class Plan:
    candidate: str
    reasons: list[str]
    # A replica that has received more, from which the candidate first catches up.
    donor: str | None = None


def check_may_operate(s: Situation) -> None:
    if unmanaged := foreign.describe(s):
        raise Refused("not_managed", unmanaged)
    if not s.may_operate:
        message = f'{s.name} is in {s.settings.mode} mode, which changes no server; set mode = "manual" or "auto"'
        raise Refused("mode_forbids", message)
    if operation := s.state.operation:
        message = f"a {operation.kind} is still running; wait for operation {operation.id}"
        raise Refused("operation_in_progress", message, operation=operation.id)
    if s.state.primary is None:
        raise Refused("no_primary", f"the primary of {s.name} is not known yet; make exactly one server writable")


def plan_failover(s: Situation, request: Request) -> Plan:
    s = history.for_failover(s)
    if s.primary is None and s.state.primary_record is None and s.compares_gtids:
        s = errant.with_verdicts(
            s, {name: errant.check_without_primary(s, name, one).errant for name, one in s.replicas()}
        )
    candidates.check_target(s, request)
    check_may_operate(s)
    evidence = grounds_for_failover(s)
    if evidence is None:
        failure = s.snapshot.servers[s.state.primary or ""].failure
        heard = "answers" if failure is None or failure.answered else "may be alive: it is still heard"
        advice = f"To move a working primary, run `tillerman switchover {s.name}`"
        raise Refused("primary_alive", f"the primary, {s.state.primary}, {heard}. {advice}")
    if by_hand := membership.promoted_by_hand(s):
        raise Refused("promoted_by_hand", adoption_advice(s, by_hand))
    if request == AUTOMATIC and (hindrance := hindrance_to_automatic(s)):
        raise Refused(hindrance[0], f"{hindrance[1]}. To go on now, run `tillerman failover {s.name}`")
    plan = choose_successor(s, request)
    return Plan(plan.candidate, [evidence, *plan.reasons], plan.donor)


def adoption_advice(s: Situation, by_hand: list[str]) -> str:
    return (
        f"{' and '.join(by_hand)} is writable and the primary, {s.state.primary}, is not, so someone may have "
        f"promoted it. If so, run `tillerman adopt {s.name} {by_hand[0]}`; if not, make it read-only"
    )


def hindrance_to_automatic(s: Situation) -> tuple[str, str] | None:
    """A code and a reason."""
    if pause := s.state.pause:
        return "paused", f"{pause.by} has paused tillerman {pause.describe()}"
    if s.state.cancelled_by:
        return "cancelled", f"{s.state.cancelled_by} has cancelled the failover"
    if s.state.last_failover_at and s.seconds_since(s.state.last_failover_at) < s.settings.failover_cooldown:
        ends = s.state.last_failover_at + timedelta(seconds=s.settings.failover_cooldown)
        return (
            "cooldown",
            f"the failover cooldown lasts until {ends:%H:%M:%S} UTC, or `tillerman cooldown clear {s.name}`",
        )
    return None


def choose_successor(s: Situation, request: Request) -> Plan:
    """Run before the receivers are stopped, as a check, and after, as the decision."""
    candidates.check_target(s, request)
    proof = _prove_nothing_is_lost(s, request)
    _check_histories_can_be_judged(s, request)
    candidate, reasons = candidates.choose(s, request, by_received=True)
    reasons += feeds.check_may_strand(s, request, "failover") + scheduled_events.for_the_plan(s, candidate)
    usable = [name for name in s.others if not candidates.cannot_pass_on(s, name, request)]
    fullest = candidates.best_first(s, [name for name in usable if not s.errant(name) or name == candidate], True)[0]
    if candidates.received(s, candidate).reaches(candidates.received(s, fullest)):
        fullest = candidate
    _check_no_acker_has_more(s, request, fullest)
    if fullest == candidate:
        return Plan(candidate, [proof, *reasons])
    if gap := _gap_between(s, candidate, fullest):
        # MariaDB would send on from where its binlogs begin, with no word of the gap.
        passed_over = s.snapshot.obstacles_to_leading | {candidate: f"needs {gap}, which {fullest} has in no binlog"}
        return choose_successor(s.passing_over(passed_over), request)
    return Plan(candidate, [proof, *reasons, f"{candidate} first catches up from {fullest}"], fullest)


def _gap_between(s: Situation, candidate: str, donor: str) -> GtidSet:
    behind, ahead = s.status(candidate), s.status(donor)
    assert behind is not None and ahead is not None
    return EMPTY if s.can_follow(candidate, behind, ahead) else ahead.purged - behind.received


def _check_histories_can_be_judged(s: Situation, request: Request) -> None:
    if s.state.primary_record is None and request == AUTOMATIC:
        message = f"{s.state.primary} was never seen alive, so the replicas can only be compared with one another"
        raise Refused("primary_never_seen", f"{message}. To go on, run `tillerman failover {s.name}`")


def doubt_about_data(s: Situation) -> tuple[str, str] | None:
    """Why it cannot be proved that the replicas hold every acknowledged write: a code and a reason."""
    if s.state.history_break:
        return "unprotected", history.describe(s.state.history_break)
    if not s.lossless:
        return None if s.settings.allow_data_loss else ("unprotected", "replication is asynchronous")
    if disorder := feeds.doubt_about_order(s):
        return "unprotected", disorder
    if not s.state.protected:
        return "unprotected", f"the cluster is unprotected ({protection.why_unprotected(s)})"
    if s.state.silent_between_binlogs is not None or history.died_between_binlogs(s):
        return "unprotected", f"{s.state.primary} never began its next binlog, and may have committed without one"
    needed = len(s.state.ackers) - s.state.protected_acks + 1
    missing = [name for name in s.state.ackers if s.is_quarantined(name) or not protection.is_proven(s, name)]
    if len(s.state.ackers) - len(missing) >= needed:
        return None
    unproven = "has not passed a barrier since it joined, restarted or discarded its relay log"
    states = [
        f"{name} {'is quarantined' if s.is_quarantined(name) else unproven if s.status(name) else 'is unreachable'}"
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
    last, record = s.snapshot.servers[s.state.primary or ""].last, s.state.primary_record
    known = last.status.executed if last else GtidSet.parse(record.gtids if record else "")
    gaps = {name: known.size() - candidates.received(s, name).size() for name, _ in s.replicas()}
    return "".join(f" {name} lacks at least {gap} transaction(s)." for name, gap in gaps.items() if gap > 0)


def _way_on(s: Situation) -> str:
    return f"To go on regardless, run `tillerman failover {s.name} --accept-data-loss`"


def _check_no_acker_has_more(s: Situation, request: Request, fullest: str) -> None:
    if request.accept_data_loss:
        return
    kept = candidates.received(s, fullest)
    for name in s.state.ackers:
        if s.status(name) and not s.is_quarantined(name) and not kept.reaches(candidates.received(s, name)):
            obstacle = candidates.cannot_pass_on(s, name, request) or "has a different history"
            raise Refused(
                "writes_out_of_reach",
                f"only {name} has {candidates.received(s, name) - kept}, which may have been acknowledged, "
                f"and it {obstacle}. {_way_on(s)}",
                server=name,
            )


def plan_switchover(s: Situation, request: Request) -> Plan:
    candidates.check_target(s, request)
    check_may_operate(s)
    if s.primary is None or not s.primary_is_open:
        message = f"a switchover needs a working primary, and {s.state.primary} is not"
        raise Refused("primary_unavailable", f"{message}. See `tillerman failover {s.name} --dry-run`")
    if stall(s) or protection.commits_have_waited(s) >= s.settings.failure_timeout:
        cause = stall(s) or f"commits on {s.state.primary} are waiting for an acknowledgement"
        raise Refused("primary_stalled", f"{cause}. See `tillerman failover {s.name} --dry-run`")
    for name, rebuild in s.state.rebuilds.items():
        raise Refused(
            "rebuild_in_progress", f"{name} is being rebuilt from the primary; wait for operation {rebuild.id}"
        )
    check_proxies_would_follow(s)
    candidate, reasons = candidates.choose(s, request, by_received=False)
    status = s.status(candidate)
    assert status is not None and status.source is not None
    if status.source.receiver != "running" or not status.source.applier_running:
        raise Refused("target_not_eligible", f"{candidate} is not replicating", server=candidate)
    lag = s.lag_seconds(candidate) or 0.0
    if lag > s.settings.max_lag or s.is_stuck(candidate):
        message = f"{candidate} is {lag:.1f} s behind, and writes would be held until it caught up; try again later"
        raise Refused("target_lagging", message, server=candidate)
    reasons += feeds.check_may_strand(s, request, "switchover")
    return Plan(candidate, reasons + scheduled_events.for_the_plan(s, candidate))


def replace_closed_primary(s: Situation) -> Plan | None:
    """A primary that cannot be opened is alive, and has every write. So it hands over, whatever the cooldown says."""
    cause, is_free = will_not_open(s), not (s.state.operation or s.state.pause or s.state.cancelled_by)
    if not (cause and is_free and s.settings.mode == "auto" and s.state.primary in s.snapshot.repair_errors):
        return None
    try:
        untried = s.passing_over(dict.fromkeys(s.state.tried, "has been tried already"))
        candidate, reasons = candidates.choose(untried, AUTOMATIC, by_received=False)
        reasons += feeds.check_may_strand(s, AUTOMATIC, "switchover")
    except Refused:
        return None
    return Plan(candidate, [cause, *reasons])


def check_proxies_would_follow(s: Situation) -> None:
    if stuck := hosts.would_not_follow(s):
        message = f"{' and '.join(stuck.values())}, so its clients could not write after a switchover"
        raise Refused("agent_paused", f"{message}. Run `tillerman agent resume` or `unpin-writer` there")


def promote(s: Situation, request: Request, status: ServerStatus, verdict: ErrantVerdict) -> Situation:
    """The commit point: the only way in which tillerman makes a server the primary."""
    name = verdict.server
    if verdict.checked != status.executed or name == s.state.primary:
        raise Refused("errant_check_stale", f"{name} has changed since its errant check")
    if not candidates.accepts(request, name, verdict.errant):
        raise candidates.errant_refusal(errant.with_verdicts(s, {name: verdict.errant}), name)
    check_is_not_being_rebuilt(s, name)
    _check_all_is_applied(s, request, status)
    before, nothing_is_lost = s.state, s.lossless and status.read_only and doubt_about_data(s) is None
    inherited = _inherited_by(s, status)
    s = scheduled_events.to_be_started(s).storing(
        epoch=before.epoch + 1,
        primary=name,
        primary_record=PrimaryRecord(
            origins=[status.origin], gtids=str(status.executed | inherited), inherited=str(inherited)
        ),
        opened_boot=None,
        closed_since=None,
        revoked=False,
        fence_begun=False,
        cancelled_by=None,
        protected=False,
        tried=before.tried if s.primary_is_open or s.primary is None else sorted({*before.tried, before.primary or ""}),
        interrupted={other: start for other, start in before.interrupted.items() if other != name},
        maintenance={other: entry for other, entry in before.maintenance.items() if other != name},
        missed=_who_missed_it(s, status) | before.missed,
        stranded=before.stranded | ({before.primary: feeds.of_primary(s)} if feeds.of_primary(s) else {}),
        unfenced=before.unfenced | {before.primary: before.opened_boot},
    )
    s = _quarantine_those_ahead(errant.with_verdicts(history.after_promotion(s, before.primary or ""), {}), status)
    newly_ahead = [other for other in s.state.quarantined if other not in before.quarantined and nothing_is_lost]
    still_ahead = [other for other in before.ahead_unacknowledged if other in before.quarantined and nothing_is_lost]
    s = s.storing(ahead_unacknowledged=still_ahead + newly_ahead)
    wanted = protection.wanted_ackers(s)
    too_few = len(wanted) < s.settings.acks and s.settings.without_ackers == "degrade"
    # One that cannot be asked may still have semi-sync on, and point at this server from an earlier epoch.
    unsure = {other for other in before.locks.get(name, {}) if other in s.others and not s.status(other)}
    ackers = (wanted | unsure | before.ackers.keys()) - {name} if s.lossless else set()
    degraded = too_few or not s.lossless or not protection.can_wait_for_acks(s, status)
    members = {other: Acker() for other in sorted(ackers)}
    return protection.new_round(s, ackers=members, degraded=degraded, taking_charge=False)


def _inherited_by(s: Situation, leader: ServerStatus) -> GtidSet:
    """MariaDB's binlog state lists only what it has logged.

    It has applied more if it was restored from a backup, or was sent a statement about a temporary table.
    """
    if leader.flavor != "mariadb":
        return EMPTY
    record = s.state.primary_record
    past = GtidSet.parse(record.gtids if record else "") if s.state.history_break else s.primary_history
    position = leader.source.applied if leader.source else leader.restored_at
    return (past.reached_by(position) | position) - leader.executed


def check_is_not_being_rebuilt(s: Situation, name: str) -> None:
    if why := s.state.other_history.get(name):
        raise Refused("target_not_eligible", f"{name} needs a rebuild: {why}")
    if name in s.state.rebuilds or name in s.state.half_rebuilt:
        raise Refused("target_not_eligible", f"a rebuild of {name} has not finished")


def _check_all_is_applied(s: Situation, request: Request, status: ServerStatus) -> None:
    """The last line of defence, whatever the steps before have done."""
    for name in s.state.ackers:
        counts = protection.is_proven(s, name) and not s.is_quarantined(name) and not request.accept_data_loss
        if counts and not status.has_applied(candidates.received(s, name)):
            missing = candidates.received(s, name) - status.executed
            raise Refused("writes_out_of_reach", f"the candidate has not applied {missing}, which {name} received")


def _who_missed_it(s: Situation, leader: ServerStatus) -> dict[str, PrimaryRecord]:
    old = s.state.primary_record
    if old is None or (s.primary and s.primary.read_only and leader.has_applied(s.primary.executed)):
        return {}
    # Only the old primary's own history is compared, and the whole set may have a megabyte.
    kept = old.but(gtids=str((leader.executed | _inherited_by(s, leader)).of_origins(old.origins)), inherited="")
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
                ahead[name] = extra | s.errant(name)
    return errant.with_verdicts(s.storing(quarantined=sorted({*s.state.quarantined, *ahead})), ahead)
