"""Which member of Galera takes the writes, and when another has to."""

from dataclasses import replace

from tillerman_controller.galera.decide import view
from tillerman_controller.galera.decide.assessment import MemberAssessment
from tillerman_controller.model.operation import AUTOMATIC, OperationKind, Plan, Request
from tillerman_controller.model.primary import Tenure
from tillerman_controller.model.situation import Situation
from tillerman_controller.rules import membership, permission
from tillerman_core.errors import Refused
from tillerman_core.refusals import Refusal


def evidence_of_loss(situation: Situation) -> str | None:
    """Return why the writer is lost, or None. Silence is not enough: the others cannot commit until a new view."""
    name = situation.state.primary
    if name is None or view.can_commit(situation, name) or not view.primaries(situation):
        return None
    own, failure = view.member(situation, name), situation.snapshot.servers[name].failure
    if failure and failure.rejects_queries:
        return f"{name} rejects queries"
    if situation.status(name) and (own is None or (own.in_primary_component and not view.is_outside(situation, name))):
        return f"{name} is {'read-only' if own and own.can_commit else view.state_of(situation, name)}"
    fault = f"does not answer ({failure})" if failure else f"is {view.state_of(situation, name)}"
    if name in situation.state.component.transfers:
        return f"{name} has restarted, and receives a state transfer"
    if view.is_outside(situation, name):
        return f"{name} {fault}, and Galera has formed a view without it"
    if (own or view.is_out_of_reach(situation, name)) and view.commits_without(situation, name):
        return f"{name} {fault}, and no proxy can write to it, while the others commit"
    return None


def doubt_about_history(situation: Situation) -> str | None:
    """Return why the component may lack acknowledged writes, as after a bootstrap from a lagging member, or None."""
    snapshot = situation.snapshot
    name, newest = situation.primary_name, view.newest(situation)
    had, sample = view.last_seen(situation, name), snapshot.servers[name].last
    if sample is None and newest and situation.state.component.member_boots and not _one_has_run_since(situation):
        return f"{name} does not answer, and each other member has restarted since it was last seen at work"
    if sample is None or had is None or had.committed < 0 or newest is None:
        return None
    if newest.history != had.history:
        return f"the primary component is a cluster of another UUID than {name} had"
    # A member that reports a view has applied every transaction from before that view.
    for other, member in view.primaries(situation).items() if view.is_outside(situation, name) else ():
        counts = member.view == newest.view and member.state != "joining"
        if counts and (snapshot.servers[other].asked_at or 0) > sample.answered_at and member.committed < had.committed:
            return f"{name} had committed up to {had.committed}, and {other} went on from {member.committed}"
    return None


def _one_has_run_since(situation: Situation) -> bool:
    """Whether a member has not restarted since the writer last worked. If it stayed in, it has every write."""
    return any(
        (status := situation.status(name)) and status.boot == situation.state.component.member_boots.get(name)
        for name in view.primaries(situation)
    )


def member_boots(situation: Situation) -> dict[str, int]:
    return {name: status.boot for name in view.primaries(situation) if (status := situation.status(name))}


def choose(situation: Situation, request: Request) -> Plan:
    obstacles = {name: MemberAssessment(situation, name).obstacle_to_promotion(request) for name in situation.others}
    eligible = sorted(
        (name for name in situation.others if not obstacles[name]),
        key=lambda name: _rank(situation, name),
        reverse=True,
    )
    if request.to is not None and request.to not in eligible:
        raise Refusal.NOT_ELIGIBLE(server=request.to, obstacle=obstacles.get(request.to, "is the writer already"))
    if not eligible:
        listed = "; ".join(f"{name} {why}" for name, why in obstacles.items())
        raise Refusal.NO_OTHER_MEMBER(obstacles=listed or "there is none")
    chosen = request.to or eligible[0]
    standing = "was asked for" if request.to else "is the best member"
    reasons = [f"{chosen} {standing}, and its state is {view.state_of(situation, chosen)}"]
    for name, why in obstacles.items():
        if name != chosen and (why or not request.to):
            reasons.append(f"{name} was passed over: it {why or _why_second(situation, name, chosen)}")
    return Plan(chosen, reasons + permission.site_change(situation, chosen))


def _rank(situation: Situation, name: str) -> tuple[bool, int, bool]:
    priority = situation.settings.servers[name].priority
    synced = view.state_of(situation, name) == "synced"
    return synced, priority if isinstance(priority, int) else -1, permission.is_at_primarys_site(situation, name)


def _why_second(situation: Situation, name: str, chosen: str) -> str:
    faults = ("is a donor", "has a lower priority", "is in another site")
    differences = zip(faults, _rank(situation, name), _rank(situation, chosen), strict=True)
    return next((fault for fault, own, best in differences if own != best), f"is as good, and listed after {chosen}")


def plan(situation: Situation, kind: OperationKind, request: Request) -> Plan:
    permission.check_server_is_known(situation, request)
    permission.check_may_operate(situation)
    if kind == "failover":
        return plan_failover(situation, request)
    if kind == "switchover":
        return _plan_switchover(situation, request)
    raise Refusal.GALERA_REPAIRS_ITSELF(situation)


def plan_failover(situation: Situation, request: Request) -> Plan:
    name = situation.primary_name
    if not view.primaries(situation):
        raise Refusal.NO_QUORUM(advice=view.way_back_to_quorum(situation))
    evidence = evidence_of_loss(situation)
    changes_sides = view.is_split(situation) and request.to is not None and request.accept_data_loss
    if evidence is None and not changes_sides and (view.can_commit(situation, name) or request.automatic):
        raise Refusal.WRITER_CAN_COMMIT(situation, server=name)
    if request.automatic and (hindrance := permission.hindrance_to_automatic(situation)):
        raise hindrance
    doubt = situation.state.component.history_doubt or (
        "there are two primary components" if view.is_split(situation) else None
    )
    if doubt and not request.accept_data_loss:
        raise Refusal.HISTORY_DIFFERS(situation, doubt=doubt)
    chosen = choose(situation, request)
    proof = (
        f"{request.by} accepted a loss of data: {doubt}"
        if doubt
        else "each member of the primary component has every acknowledged write"
    )
    return replace(chosen, evidence=evidence or f"{request.by} gives {name} up", proof=proof)


def _plan_switchover(situation: Situation, request: Request) -> Plan:
    if not view.can_commit(situation, situation.state.primary):
        raise Refusal.NO_WRITER_TO_SWITCH_FROM(situation)
    permission.check_proxies_would_follow(situation)
    chosen = choose(situation, request)
    if (state := view.state_of(situation, chosen.candidate)) != "synced":
        raise Refusal.MEMBER_IS_NOT_SYNCED(server=chosen.candidate, state=state)
    return chosen


def relief(situation: Situation) -> Plan | None:
    """Plan a switchover to a synced member if the writer can commit but is not synced."""
    state = view.state_of(situation, situation.primary_name)
    if state == "synced" or not view.can_commit(situation, situation.state.primary):
        return None
    try:
        chosen = _plan_switchover(situation, AUTOMATIC)
    except Refused:
        return None
    return replace(chosen, evidence=f"{situation.state.primary} is {'a ' * (state == 'donor')}{state}")


def promote(situation: Situation, name: str) -> Situation:
    """Make the member the writer. No errant check is needed, since only a primary component takes writes."""
    state = situation.state
    status, epoch = situation.status(name), max(state.epoch, membership.newest_journal_epoch(situation)) + 1
    return situation.with_state(state.with_primary(name, epoch, Tenure(opened_boot=status.boot if status else None)))


def find(situation: Situation) -> Situation:
    """Choose a writer if none is stored. The journal's is preferred, so that a lost store moves no client."""
    rows = [(status.journal_epoch, status.journal_primary) for status in situation.reachable.values()]
    epoch, named = max(rows, default=(0, ""))
    if situation.state.primary not in situation.settings.servers or epoch > situation.state.epoch:
        situation = situation.with_state(replace(situation.state.without_primary(), operation=None))
    if view.is_split(situation):
        return situation
    if situation.settings.mode == "observe":
        # Follow the writer that the proxies use, so that leaving observe mode moves no client either.
        in_use = {agent.report.clusters[situation.name].writer for agent in situation.live_agents().values()}
        named = in_use.pop() or "" if len(in_use) == 1 else ""
    elif situation.state.primary:
        return situation
    if named in situation.others and view.state_of(situation, named) == "synced" and view.can_commit(situation, named):
        return promote(situation, named)
    try:
        return situation if situation.state.primary else promote(situation, choose(situation, AUTOMATIC).candidate)
    except Refused:
        return situation
