"""The proxy hosts: which holds the floating IP, what is wrong with them, and whether the IP can be moved."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tillerman_controller.model.events import Event
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import AgentContact
from tillerman_controller.model.state import ClusterState
from tillerman_core.advice import PAGES_OF_AN_AGENT
from tillerman_core.conditions import Condition
from tillerman_core.refusals import Refusal
from tillerman_core.route import Report
from tillerman_core.settings.values import Severity

# These are longer than an agent's restart and a VRRP election, respectively.
_AGENT_GONE_AFTER = 5.0
_ADDRESS_SETTLES_IN = 3.0
_KEPT_ADDRESSES = 64


@dataclass(frozen=True)
class Move:
    address: str | None
    holder: str | None
    # None if the address stays where it is.
    target: str | None


@dataclass(frozen=True)
class HoldProgress:
    confirmed: bool
    # The clients that still use the writer.
    clients: list[str]
    hides_transactions: bool


def _holders(situation: Situation) -> dict[str, list[str]]:
    holders: dict[str, list[str]] = {}
    for name, contact in sorted(situation.live_agents().items()):
        if contact.report.vip:
            holders.setdefault(contact.report.vip, []).extend([name] * contact.report.holds_vip)
    return holders


def note_holders(situation: Situation) -> Situation:
    sole = {vip: names[0] for vip, names in _holders(situation).items() if len(names) == 1}
    newest = list((situation.state.announced.vip_holders | sole).items())[-_KEPT_ADDRESSES:]
    return situation.with_parts(replace(situation.state.announced, vip_holders=dict(newest)))


def address_moves(old: ClusterState, situation: Situation) -> Iterator[Event]:
    for vip, holder in situation.state.announced.vip_holders.items():
        if (before := old.announced.vip_holders.get(vip, holder)) != holder:
            live = {name: contact.report for name, contact in situation.live_agents().items()}
            cause, severity = _why_it_moved(before, live.get(before), holder, live[holder])
            message = f"the address {vip} has moved from {before} to {holder}{cause}"
            yield Event(kind="address_moved", severity=severity, message=message)


def _why_it_moved(before: str, left: Report | None, holder: str, came_to: Report) -> tuple[str, Severity]:
    if came_to.called_by:
        return f", as {came_to.called_by} asked", "notice"
    if left is None:
        return f", as {before} has gone silent", "warning"
    if not left.proxy_healthy:
        return f", as the proxy on {before} does not answer", "warning"
    if left.unfit:
        return f"; on {before}, {left.unfit}", "notice" if left.drained else "warning"
    if came_to.preferred:
        return f", as {holder} is the preferred holder", "notice"
    return f", though {before} reports no fault; its keepalived's adverts may have stopped or come late", "warning"


def conditions(situation: Situation) -> Iterator[Event]:
    for name, contact in situation.snapshot.agents.items():
        yield from _of_host(situation, name, contact)
    if has_no_proxy(situation):
        yield situation.report(Condition.NO_PROXY, hosts=", ".join(sorted(situation.snapshot.agents)))
    for vip, holders in _holders(situation).items():
        yield from _of_address(situation, vip, holders)


def _of_host(situation: Situation, name: str, contact: AgentContact) -> Iterator[Event]:
    # Time in which this controller was itself frozen does not count as the agent's silence.
    if situation.snapshot.now - max(contact.heard_at, situation.snapshot.listening_since) > _AGENT_GONE_AFTER:
        yield situation.report(Condition.AGENT_SILENT, key=f"agent_silent:{name}", host=name)
        return
    for key, problem in (contact.report.problems | contact.report.clusters[situation.name].problems).items():
        # Skip what an agent pages for itself while it is cut off, because that is out of date when it arrives here.
        if key not in PAGES_OF_AN_AGENT:
            kind = key.partition(":")[0]
            yield Event(kind=kind, severity="warning", message=f"{name}: {problem}", condition=f"{key}:{name}")
    if not contact.report.proxy_healthy:
        yield situation.report(Condition.PROXY_DOWN, key=f"proxy_down:{name}", host=name)


def shows_drain(report: Report, drained: bool) -> bool:
    """Whether the host's claim to the floating IP reflects the start or the end of a drain.

    The old claim is not compared, because a drained host has often just restarted and could have had any claim.
    """
    is_fit = report.unfit is None
    return report.drained == drained and is_fit != drained


def has_no_proxy(situation: Situation) -> bool:
    """Whether no proxy answers. A silent agent's proxy may still serve, unless a live agent holds the floating IP."""
    reports = [agent.report for agent in situation.live_agents().values()]
    are_all = len(reports) == len(situation.snapshot.agents) or any(report.holds_vip for report in reports)
    return bool(reports) and are_all and not any(report.proxy_healthy for report in reports)


def _of_address(situation: Situation, vip: str, holders: list[str]) -> Iterator[Event]:
    hosts = {name: agent for name, agent in situation.snapshot.agents.items() if agent.report.vip == vip}
    is_moving = any(situation.snapshot.now - agent.holding_since < _ADDRESS_SETTLES_IN for agent in hosts.values())
    if len(holders) == 1 or is_moving:
        return
    if holders:
        key = f"address_held_twice:{vip}"
        yield situation.report(Condition.ADDRESS_HELD_TWICE, key=key, hosts=" and ".join(holders), vip=vip)
    # Page only if every agent reports, because a host with a silent agent may hold the address.
    elif situation.state.announced.vip_holders.get(vip) in hosts and hosts.keys() <= situation.live_agents().keys():
        yield situation.report(Condition.ADDRESS_UNHELD, key=f"address_unheld:{vip}", vip=vip)


def heard_lately(situation: Situation) -> dict[str, Report]:
    """Return the last report of each agent that is running, or may only be restarting."""
    snapshot = situation.snapshot
    agents = snapshot.agents.items()
    return {name: agent.report for name, agent in agents if snapshot.now - agent.heard_at <= _AGENT_GONE_AFTER}


def would_not_follow(situation: Situation) -> dict[str, str]:
    """Return the hosts whose agent is paused or has a pinned writer, each with a description."""
    reports = {name: host.clusters[situation.name] for name, host in heard_lately(situation).items()}
    return {
        name: f"the agent of {name} " + ("is paused" if report.paused else f"has its writer pinned to {report.pinned}")
        for name, report in sorted(reports.items())
        if report.paused or report.pinned
    }


def hold_of(situation: Situation) -> HoldProgress:
    reports = situation.serving_reports()
    version = situation.state.route.version if situation.state.route else None
    holding = {name: own for name, own in reports.items() if (own.epoch, own.revision) == version}
    clients = []
    for name, report in holding.items():
        unnamed = report.writer_busy - len(report.writer_clients)
        named = report.writer_clients + [f"{unnamed} connection(s)"] * (unnamed > 0)
        clients += [f"through {name}, {', '.join(named)}"] if report.writer_busy else []
    return HoldProgress(len(holding) == len(reports), clients, any(own.hides_transactions for own in holding.values()))


def plan_move(hosts: Mapping[str, Report], address: str | None, to: str | None) -> Move:
    """Plan a move of the floating IP, or refuse. `hosts` has only the hosts whose agents are reporting."""
    addresses = sorted({hosts[to].vip or ""} if to else {host.vip or "" for host in hosts.values()})
    addresses = [vip for vip in addresses if vip and address in (None, vip)]
    if len(addresses) != 1:
        found = f"name one of {', '.join(addresses)} with --address" if addresses else "no agent that is heard has it"
        raise Refusal.UNKNOWN_ADDRESS(found=found)
    peers = {name: host for name, host in sorted(hosts.items()) if host.vip == addresses[0]}
    holders = [name for name, peer in peers.items() if peer.holds_vip]
    if len(holders) != 1:
        raise Refusal.NO_ONE_HOLDER(holders=" and ".join(holders) or "no host that is heard", address=addresses[0])
    [holder] = holders
    if to == holder:
        return Move(addresses[0], holder, None)
    target = _fit_host({to: peers[to]} if to else peers, holder)
    for name, report in peers.items():
        if report.preferred and name != target and report.unfit is None:
            raise Refusal.PREFERRED_HOLDER(host=name)
    return Move(addresses[0], holder, target)


def plan_drain(hosts: Mapping[str, Report], name: str) -> Move:
    report = hosts[name]
    if not report.holds_vip:
        return Move(report.vip, None, None)
    return Move(
        report.vip, name, _fit_host({other: host for other, host in hosts.items() if host.vip == report.vip}, name)
    )


def plan_return(hosts: Mapping[str, Report], name: str) -> Move:
    """Plan the end of a drain. The floating IP moves back only if this host is its preferred holder."""
    report = hosts[name]
    holders = [other for other, host in hosts.items() if host.holds_vip and host.vip == report.vip and other != name]
    return Move(report.vip, holders[0], name) if report.preferred and holders else Move(report.vip, None, None)


def _fit_host(peers: Mapping[str, Report], holder: str) -> str:
    obstacles = {
        name: report.unfit or report.problems.get("keepalived_down") for name, report in peers.items() if name != holder
    }
    if fit := [name for name, obstacle in obstacles.items() if obstacle is None]:
        return max(sorted(fit), key=lambda name: peers[name].preferred)
    reasons = "; ".join(f"on {name}, {obstacle}" for name, obstacle in obstacles.items()) or "no other is heard"
    raise Refusal.NO_FIT_HOST(holder=holder, reasons=reasons)
