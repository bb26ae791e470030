"""Which member of Galera takes the writes, and when another has to."""

from dataclasses import replace

from tillerman_controller.galera.decide import view
from tillerman_controller.galera.decide.assessment import MemberAssessment
from tillerman_controller.model.operation import AUTOMATIC, OperationKind, Plan, Request
from tillerman_controller.model.primary import Tenure
from tillerman_controller.model.situation import Situation
from tillerman_controller.rules import membership, permission
from tillerman_core.errors import Refused


def evidence_of_loss(s: Situation) -> str | None:
    """Why the writer is lost. Until Galera has a view without it nobody can commit, so nothing is gained before."""
    name = s.state.primary
    if name is None or view.can_commit(s, name) or not view.primaries(s):
        return None
    own, failure = view.member(s, name), s.snapshot.servers[name].failure
    if failure and failure.rejects_queries:
        return f"{name} rejects queries"
    if s.status(name) and (own is None or (own.in_primary_component and not view.is_outside(s, name))):
        return f"{name} is {'read-only' if own and own.can_commit else view.state_of(s, name)}"
    fault = f"does not answer ({failure})" if failure else f"is {view.state_of(s, name)}"
    if name in s.state.component.transfers:
        return f"{name} has restarted, and receives a state transfer"
    if view.is_outside(s, name):
        return f"{name} {fault}, and Galera has formed a view without it"
    if (own or view.is_out_of_reach(s, name)) and view.commits_without(s, name):
        return f"{name} {fault}, and no proxy can write to it, while the others commit"
    return None


def doubt_about_history(s: Situation) -> str | None:
    """A component that was bootstrapped from a member which had fallen behind lacks acknowledged writes."""
    name, newest = s.primary_name, view.newest(s)
    had, sample = view.last_seen(s, name), s.snapshot.servers[name].last
    if sample is None and newest and s.state.component.member_boots and not _one_has_run_since(s):
        return f"{name} does not answer, and each other member has restarted since it was last seen at work"
    if sample is None or had is None or had.committed < 0 or newest is None:
        return None
    if newest.history != had.history:
        return f"the primary component is a cluster of another UUID than {name} had"
    # A member that shows a view has applied all that came before it.
    for other, one in view.primaries(s).items() if view.is_outside(s, name) else ():
        counts = one.view == newest.view and one.state != "joining"
        if counts and (s.snapshot.servers[other].asked_at or 0) > sample.answered_at and one.committed < had.committed:
            return f"{name} had committed up to {had.committed}, and {other} went on from {one.committed}"
    return None


def _one_has_run_since(s: Situation) -> bool:
    """For a controller that never saw the writer. A member that has stayed in the component has every write."""
    return any(
        (status := s.status(name)) and status.boot == s.state.component.member_boots.get(name)
        for name in view.primaries(s)
    )


def member_boots(s: Situation) -> dict[str, int]:
    return {name: status.boot for name in view.primaries(s) if (status := s.status(name))}


def choose(s: Situation, request: Request) -> Plan:
    obstacles = {name: MemberAssessment(s, name).obstacle_to_promotion(request) for name in s.others}
    eligible = sorted((name for name in s.others if not obstacles[name]), key=lambda name: _rank(s, name), reverse=True)
    if request.to is not None and request.to not in eligible:
        raise Refused("target_not_eligible", f"{request.to} {obstacles.get(request.to, 'is the writer already')}")
    if not eligible:
        listed = "; ".join(f"{name} {why}" for name, why in obstacles.items())
        raise Refused("no_candidate", f"no other member can be the writer: {listed or 'there is none'}")
    chosen = request.to or eligible[0]
    standing = "was asked for" if request.to else "is the best member"
    reasons = [f"{chosen} {standing}, and its state is {view.state_of(s, chosen)}"]
    for name, why in obstacles.items():
        if name != chosen and (why or not request.to):
            reasons.append(f"{name} was passed over: it {why or _why_second(s, name, chosen)}")
    return Plan(chosen, reasons + permission.site_change(s, chosen))


def _rank(s: Situation, name: str) -> tuple[bool, int, bool]:
    priority = s.settings.servers[name].priority
    synced = view.state_of(s, name) == "synced"
    return synced, priority if isinstance(priority, int) else -1, permission.is_at_primarys_site(s, name)


def _why_second(s: Situation, name: str, chosen: str) -> str:
    faults = ("is a donor", "has a lower priority", "is in another site")
    differences = zip(faults, _rank(s, name), _rank(s, chosen), strict=True)
    return next((fault for fault, own, best in differences if own != best), f"is as good, and listed after {chosen}")


def plan(s: Situation, kind: OperationKind, request: Request) -> Plan:
    permission.check_server_is_known(s, request)
    permission.check_may_operate(s)
    if kind == "failover":
        return plan_failover(s, request)
    if kind == "switchover":
        return _plan_switchover(s, request)
    raise Refused("not_for_galera", f"{s.name} is Galera, which repairs and rebuilds its members itself")


def plan_failover(s: Situation, request: Request) -> Plan:
    name = s.primary_name
    if not view.primaries(s):
        raise Refused("no_quorum", view.way_back_to_quorum(s))
    evidence = evidence_of_loss(s)
    changes_sides = view.is_split(s) and request.to is not None and request.accept_data_loss
    if evidence is None and not changes_sides and (view.can_commit(s, name) or request.automatic):
        raise Refused(
            "primary_alive", f"{name} can still commit. To move the writer, run `tillerman switchover {s.name}`"
        )
    if request.automatic and (hindrance := permission.hindrance_to_automatic(s)):
        raise hindrance
    doubt = s.state.component.history_doubt or ("there are two primary components" if view.is_split(s) else None)
    if doubt and not request.accept_data_loss:
        way_on = f"To go on regardless, run `tillerman failover {s.name} --to SERVER --accept-data-loss`"
        raise Refused("history_differs", f"acknowledged writes could be lost: {doubt}. {way_on}")
    chosen = choose(s, request)
    proof = (
        f"{request.by} accepted a loss of data: {doubt}"
        if doubt
        else "each member of the primary component has every acknowledged write"
    )
    return replace(chosen, evidence=evidence or f"{request.by} gives {name} up", proof=proof)


def _plan_switchover(s: Situation, request: Request) -> Plan:
    if not view.can_commit(s, s.state.primary):
        message = f"a switchover needs a working writer, and {s.state.primary} is not"
        raise Refused("primary_unavailable", f"{message}. See `tillerman failover {s.name} --dry-run`")
    permission.check_proxies_would_follow(s)
    chosen = choose(s, request)
    if (state := view.state_of(s, chosen.candidate)) != "synced":
        raise Refused("target_not_eligible", f"{chosen.candidate} is a {state}; wait until it is synced")
    return chosen


def relief(s: Situation) -> Plan | None:
    """A writer that can commit, and is not synced, hands over to a member that is."""
    state = view.state_of(s, s.primary_name)
    if state == "synced" or not view.can_commit(s, s.state.primary):
        return None
    try:
        chosen = _plan_switchover(s, AUTOMATIC)
    except Refused:
        return None
    return replace(chosen, evidence=f"{s.state.primary} is {'a ' * (state == 'donor')}{state}")


def promote(s: Situation, name: str) -> Situation:
    """Galera has no errant transactions to check: a member is in the primary component, or takes no writes."""
    status, epoch = s.status(name), max(s.state.epoch, membership.newest_journal_epoch(s)) + 1
    return s.with_state(s.state.with_primary(name, epoch, Tenure(opened_boot=status.boot if status else None)))


def find(s: Situation) -> Situation:
    """Without a stored writer, the one that the journal names is kept, so that a lost store moves no client."""
    rows = [(one.journal_epoch, one.journal_primary) for name in s.settings.servers if (one := s.status(name))]
    epoch, named = max(rows, default=(0, ""))
    if s.state.primary not in s.settings.servers or epoch > s.state.epoch:
        s = s.with_state(replace(s.state.without_primary(), operation=None))
    if view.is_split(s):
        return s
    if s.settings.mode == "observe":
        # Then the first change of mode moves no client either.
        in_use = {one.report.clusters[s.name].writer for one in s.live_agents().values()}
        named = in_use.pop() or "" if len(in_use) == 1 else ""
    elif s.state.primary:
        return s
    if named in s.others and view.state_of(s, named) == "synced" and view.can_commit(s, named):
        return promote(s, named)
    try:
        return s if s.state.primary else promote(s, choose(s, AUTOMATIC).candidate)
    except Refused:
        return s
