"""What the members' answers say together: who is in the primary component, and who receives a state transfer."""

import itertools
from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_core.topology import GaleraMember

_UNKNOWN_ADDRESSES = ("", "AUTO")


def member(situation: Situation, name: str | None) -> GaleraMember | None:
    status = situation.status(name)
    return status.galera if status else None


def last_seen(situation: Situation, name: str | None) -> GaleraMember | None:
    track = situation.snapshot.servers.get(name or "")
    return track.last.status.galera if track and track.last else None


def primaries(situation: Situation) -> dict[str, GaleraMember]:
    """Return the members that report being in a primary component. One that has just been cut off still does."""
    return {
        name: peer
        for name in situation.settings.servers
        if (peer := member(situation, name)) and peer.in_primary_component
    }


def _names_every_member(peer: GaleraMember) -> bool:
    return "AUTO" not in peer.addresses


def newest(situation: Situation) -> GaleraMember | None:
    return max(primaries(situation).values(), key=lambda peer: (peer.view, _names_every_member(peer)), default=None)


def is_split(situation: Situation) -> bool:
    """Whether there are two primary components, as after someone has bootstrapped a second one."""
    found = primaries(situation).values()
    named = [set(peer.addresses) - {""} for peer in found if _names_every_member(peer)]
    apart = any(combination.isdisjoint(other) for combination, other in itertools.combinations(named, 2))
    too_many = len(found) > max((peer.members for peer in found), default=0)
    return apart or too_many or len({peer.history for peer in found}) > 1


def note_split(situation: Situation) -> Situation:
    since = (situation.state.component.split_since or situation.snapshot.wall) if is_split(situation) else None
    return situation.with_parts(replace(situation.state.component, split_since=since))


def split_may_pass(situation: Situation) -> bool:
    """Whether a split is too new to act on. During a view change, a member can show new addresses with old status."""
    return (
        situation.state.component.split_since is not None
        and situation.seconds_since(situation.state.component.split_since) < situation.settings.failure_timeout
    )


def is_outside(situation: Situation, name: str) -> bool:
    """Whether the newest view provably lacks this member. In a split, the writer's view is the one that counts."""
    own = last_seen(situation, name)
    if is_split(situation):
        writer = member(situation, situation.state.primary)
        return not (own and writer and (own.history, own.addresses) == (writer.history, writer.addresses))
    if (view := newest(situation)) is None:
        return False
    present = [other for other, peer in primaries(situation).items() if peer.view == view.view]
    if name in present:
        return False
    named = own is not None and own.own_address not in _UNKNOWN_ADDRESSES and _names_every_member(view)
    return len(present) >= view.members or bool(named and own and own.own_address not in view.addresses)


def state_of(situation: Situation, name: str) -> str | None:
    """Return the member's state for display, or None if it does not answer and is not known to be joining."""
    if name in situation.state.component.transfers:
        return "receiving a state transfer"
    if (failure := situation.snapshot.servers[name].failure) and failure.rejects_queries:
        return "rejecting"
    if (own := member(situation, name)) is None:
        return "no member of Galera" if situation.status(name) else None
    return "outside the writer's component" if own.in_primary_component and is_outside(situation, name) else own.state


def is_out_of_reach(situation: Situation, name: str) -> bool:
    """Whether neither the controller nor any agent can reach the member."""
    views = (agent.report.clusters[situation.name].servers.get(name) for agent in situation.live_agents().values())
    return situation.is_down(name) and not any(view.reachable for view in views if view)


def note_transfers(situation: Situation) -> Situation:
    """Record the state transfers. A joiner takes no connections, so it is inferred from the view and a donor."""
    component = situation.state.component
    view, transfers = newest(situation), {}
    has_donor = any(peer.state == "donor" for peer in primaries(situation).values())
    for name in situation.settings.servers:
        own, before = member(situation, name), last_seen(situation, name)
        is_new_in_view = view is not None and (before is None or before.view != view.view)
        begins = has_donor and is_new_in_view and is_out_of_reach(situation, name)
        waits = own.state == "joining" if own else not situation.status(name)
        if view and waits and not is_outside(situation, name) and (begins or name in component.transfers):
            transfers[name] = component.transfers.get(name, situation.snapshot.wall)
    return situation.with_parts(replace(component, transfers=transfers))


def commits_without(situation: Situation, name: str) -> bool:
    """Whether the other members are still committing, well after this member was lost."""
    lost = situation.snapshot.servers[name]
    since = lost.failing_since + situation.settings.failure_timeout if lost.failure else 0.0
    for other, now in primaries(situation).items():
        before = situation.snapshot.servers[other].previous
        if other != name and before and before.status.galera and before.asked_at >= since:
            idle_before = before.status.galera.queued == 0
            if idle_before and now.committed > before.status.galera.committed:
                return True
    return False


def way_back_to_quorum(situation: Situation) -> str:
    """Advise how to regain quorum. Only a person may bootstrap, because an unreachable member may be serving."""
    answering = {name: peer for name in situation.settings.servers if (peer := member(situation, name))}
    absent = [name for name in situation.settings.servers if name not in answering]
    seen = {name: peer for name in situation.settings.servers if (peer := last_seen(situation, name))}
    places = ", ".join(
        f"{name} {'is' if name in answering else 'was last seen'} at {one.committed}" for name, one in seen.items()
    )
    if not answering:
        return (
            f"no member answers{f' ({places})' if places else ''}. If all are down, run `mariadbd --wsrep-recover` on "
            "each, and `galera_new_cluster` on the one with the highest number; then start the others"
        )
    best = max(answering, key=lambda name: (answering[name].committed, name == situation.state.primary))
    caution = f"Bring back {' and '.join(absent)}, or make sure that each is down and stays so. " * bool(absent)
    return (
        f"no member that answers is in a primary component. {best} is the most advanced of them ({places}). "
        f"{caution or 'Mend the network between them. '}Only if the quorum does not return, run on {best} alone: "
        "SET GLOBAL wsrep_provider_options = 'pc.bootstrap=YES'"
    )


def can_commit(situation: Situation, name: str | None) -> bool:
    status, own = situation.status(name), member(situation, name)
    return bool(name and status and own and own.can_commit and not status.read_only and not is_outside(situation, name))
