"""What the members' answers say together: who is in the primary component, and who receives a state transfer."""

import itertools
from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_core.topology import GaleraMember

_UNKNOWN_ADDRESSES = ("", "AUTO")


def member(s: Situation, name: str | None) -> GaleraMember | None:
    status = s.status(name)
    return status.galera if status else None


def last_seen(s: Situation, name: str | None) -> GaleraMember | None:
    track = s.snapshot.servers.get(name or "")
    return track.last.status.galera if track and track.last else None


def primaries(s: Situation) -> dict[str, GaleraMember]:
    """Those that say they are in a primary component. One that has just been cut off still does."""
    return {name: one for name in s.settings.servers if (one := member(s, name)) and one.in_primary_component}


def _names_every_member(one: GaleraMember) -> bool:
    return "AUTO" not in one.addresses


def newest(s: Situation) -> GaleraMember | None:
    return max(primaries(s).values(), key=lambda one: (one.view, _names_every_member(one)), default=None)


def is_split(s: Situation) -> bool:
    """Someone has bootstrapped a second primary component."""
    found = primaries(s).values()
    named = [set(one.addresses) - {""} for one in found if _names_every_member(one)]
    apart = any(one.isdisjoint(other) for one, other in itertools.combinations(named, 2))
    too_many = len(found) > max((one.members for one in found), default=0)
    return apart or too_many or len({one.history for one in found}) > 1


def note_split(s: Situation) -> Situation:
    since = (s.state.component.split_since or s.snapshot.wall) if is_split(s) else None
    return s.storing(replace(s.state.component, split_since=since))


def split_may_pass(s: Situation) -> bool:
    """While a view changes, a member can show the new addresses with its old status. Nothing is moved, or paged."""
    return (
        s.state.component.split_since is not None
        and s.seconds_since(s.state.component.split_since) < s.settings.failure_timeout
    )


def is_outside(s: Situation, name: str) -> bool:
    """The newest view provably lacks this member. In a split, the writer's view is the one that counts."""
    own = last_seen(s, name)
    if is_split(s):
        writer = member(s, s.state.primary)
        return not (own and writer and (own.history, own.addresses) == (writer.history, writer.addresses))
    if (view := newest(s)) is None:
        return False
    present = [other for other, one in primaries(s).items() if one.view == view.view]
    if name in present:
        return False
    named = own is not None and own.own_address not in _UNKNOWN_ADDRESSES and _names_every_member(view)
    return len(present) >= view.members or bool(named and own and own.own_address not in view.addresses)


def state_of(s: Situation, name: str) -> str | None:
    """As a person reads it. None for one that does not answer, and is not known to be joining."""
    if name in s.state.component.transfers:
        return "receiving a state transfer"
    if (failure := s.snapshot.servers[name].failure) and failure.rejects_queries:
        return "rejecting"
    if (own := member(s, name)) is None:
        return "no member of Galera" if s.status(name) else None
    return "outside the writer's component" if own.in_primary_component and is_outside(s, name) else own.state


def is_out_of_reach(s: Situation, name: str) -> bool:
    """Of the controller, and of every agent."""
    views = (one.report.clusters[s.name].servers.get(name) for one in s.live_agents().values())
    return s.is_down(name) and not any(one.reachable for one in views if one)


def note_transfers(s: Situation) -> Situation:
    """A joiner takes no connections, so only the others show it: it is in their view, and one of them is a donor."""
    view, transfers = newest(s), {}
    has_donor = any(one.state == "donor" for one in primaries(s).values())
    for name in s.settings.servers:
        own, before = member(s, name), last_seen(s, name)
        is_new_in_view = view is not None and (before is None or before.view != view.view)
        begins = has_donor and is_new_in_view and is_out_of_reach(s, name)
        waits = own.state == "joining" if own else not s.status(name)
        if view and waits and not is_outside(s, name) and (begins or name in s.state.component.transfers):
            transfers[name] = s.state.component.transfers.get(name, s.snapshot.wall)
    return s.storing(replace(s.state.component, transfers=transfers))


def commits_without(s: Situation, name: str) -> bool:
    """The others go on committing, well after this member was lost."""
    lost = s.snapshot.servers[name]
    since = lost.failing_since + s.settings.failure_timeout if lost.failure else 0.0
    for other, now in primaries(s).items():
        before = s.snapshot.servers[other].previous
        if other != name and before and before.status.galera and before.asked_at >= since:
            idle_before = before.status.galera.queued == 0
            if idle_before and now.committed > before.status.galera.committed:
                return True
    return False


def way_back_to_quorum(s: Situation) -> str:
    """Names the most advanced member. Only a person bootstraps: a member out of reach may be serving."""
    answering = {name: one for name in s.settings.servers if (one := member(s, name))}
    absent = [name for name in s.settings.servers if name not in answering]
    seen = {name: one for name in s.settings.servers if (one := last_seen(s, name))}
    places = ", ".join(
        f"{name} {'is' if name in answering else 'was last seen'} at {one.committed}" for name, one in seen.items()
    )
    if not answering:
        return (
            f"no member answers{f' ({places})' if places else ''}. If all are down, run `mariadbd --wsrep-recover` on "
            "each, and `galera_new_cluster` on the one with the highest number; then start the others"
        )
    best = max(answering, key=lambda name: (answering[name].committed, name == s.state.primary))
    caution = f"Bring back {' and '.join(absent)}, or make sure that each is down and stays so. " * bool(absent)
    return (
        f"no member that answers is in a primary component. {best} is the most advanced of them ({places}). "
        f"{caution or 'Mend the network between them. '}Only if the quorum does not return, run on {best} alone: "
        "SET GLOBAL wsrep_provider_options = 'pc.bootstrap=YES'"
    )


def can_commit(s: Situation, name: str | None) -> bool:
    status, own = s.status(name), member(s, name)
    return bool(name and status and own and own.can_commit and not status.read_only and not is_outside(s, name))
