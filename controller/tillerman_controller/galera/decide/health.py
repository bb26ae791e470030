"""What is wrong with a Galera cluster, and whether it would outlive its writer."""

from collections.abc import Iterator
from dataclasses import replace

from tillerman_controller.galera.decide import view, writer
from tillerman_controller.model.events import Event, condition
from tillerman_controller.model.operation import AUTOMATIC
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.model.topology import Forecast
from tillerman_controller.rules import announce
from tillerman_controller.rules.conditions import of_server
from tillerman_core.errors import Refused

_FIXES = {
    "non-primary": "mend its network to the others; it rejoins by itself",
    "no member of Galera": "set its wsrep_provider, or take it out of the settings",
}


def is_protected(situation: Situation) -> bool:
    newest = view.newest(situation)
    return newest is not None and newest.members > 1 and not view.is_split(situation)


def forecast(situation: Situation, so_far: Forecast) -> Forecast:
    if (newest := view.newest(situation)) is None:
        return replace(so_far, faults=[*so_far.faults, "there is no primary component"])
    faults = so_far.faults + ["there are two primary components"] * view.is_split(situation)
    if (
        (name := situation.state.primary)
        and view.is_out_of_reach(situation, name)
        and not writer.evidence_of_loss(situation)
    ):
        faults.append(f"the writer, {name}, does not answer, and writes wait until Galera has a view without it")
    if (members := len(newest.addresses)) < 3:
        faults.append(f"the component has {members} member(s), and would lose its quorum with the writer")
    try:
        plan = writer.choose(situation, AUTOMATIC)
    except Refused as refusal:
        return replace(so_far, faults=[*faults, str(refusal)])
    lines = ["it would be replaced once Galera has a view without it", *plan.choice]
    return Forecast(plan.candidate, lines, faults, so_far.choices)


def patience(situation: Situation) -> float:
    """How long commits may stand still while Galera forms a view."""
    timeouts = (
        member.view_timeout for name in situation.settings.servers if (member := view.last_seen(situation, name))
    )
    return situation.settings.failure_timeout + max(timeouts, default=0.0)


def conditions(situation: Situation) -> Iterator[Event]:
    yield from _of_component(situation)
    for name in situation.settings.servers:
        if not (situation.is_left_alone(name) or name in situation.state.component.transfers):
            yield from of_server(situation, name)


def _of_component(situation: Situation) -> Iterator[Event]:
    if not view.primaries(situation):
        failures = [track.failure for track in situation.snapshot.servers.values()]
        if all(
            situation.is_down(name) or view.member(situation, name) for name in situation.settings.servers
        ) or not any(failures):
            yield condition("no_quorum", "page", view.way_back_to_quorum(situation), None)
        return
    if view.split_may_pass(situation):
        return
    if view.is_split(situation):
        places = ", ".join(
            f"{name} at {member.committed} in a view of {member.members}"
            for name, member in view.primaries(situation).items()
        )
        message = (
            f"there are two primary components, and their data diverges: {places}. The clients stay with "
            f"{situation.state.primary or 'nobody'}. Stop the other side, save what was written there, "
            "and let it join afresh"
        )
        yield condition("split_brain", "page", message, None)
    elif situation.state.primary is None:
        yield condition(
            "no_primary",
            "page",
            f"there is no writer: {forecast(situation, Forecast()).faults[-1]}. Make one member synced and writable",
            None,
        )
    for name in situation.settings.servers:
        if (state := view.state_of(situation, name) or "") in _FIXES and not situation.is_left_alone(name):
            yield condition("member_unfit", "warning", f"{name} is {state}, and gets no traffic; {_FIXES[state]}", name)
    yield from _of_writer(situation)


def _of_writer(situation: Situation) -> Iterator[Event]:
    name = situation.state.primary
    if name is None or situation.state.operation or writer.evidence_of_loss(situation):
        return
    track = situation.snapshot.servers[name]
    if view.is_out_of_reach(situation, name) and situation.snapshot.now - track.failing_since > patience(situation):
        advice = f". To use another, run `tillerman failover {situation.name}`" * situation.may_operate
        yield condition(
            "primary_unreachable", "page", f"{name} does not answer, yet Galera keeps it in its view{advice}", name
        )
    elif track.status and track.stalled_since and situation.snapshot.now - track.stalled_since > patience(situation):
        slowest, its = max(view.primaries(situation).items(), key=lambda entry: entry[1].queued)
        cause = f"{slowest} has {its.queued} transactions to apply; free it, or SET GLOBAL wsrep_desync = ON there"
        cause = cause if its.queued else f"they wait for {track.status.commits_wait_for}"
        yield condition("writes_blocked", "page", f"commits on {name} stand still: {cause}", name)
    elif situation.settings.mode == "manual" and (plan := writer.relief(situation)):
        yield condition(
            "member_unfit",
            "warning",
            f"{plan.evidence}, and still the writer; run `tillerman switchover {situation.name}`",
            name,
        )


def notices(old: ClusterState, situation: Situation) -> Iterator[Event]:
    yield from announce.primary_found(
        old, situation, f"{situation.state.primary} is the writer, in epoch {situation.state.epoch}"
    )
    donors = " or ".join(name for name, member in view.primaries(situation).items() if member.state == "donor")
    for name in situation.state.component.transfers.keys() - old.component.transfers.keys():
        message = f"{name} receives a state transfer from {donors}, and gets no traffic until it is synced"
        yield Event(kind="state_transfer", severity="notice", message=message, server=name)
    for name in old.component.transfers.keys() - situation.state.component.transfers.keys():
        if view.state_of(situation, name) == "synced":
            message = (
                f"{name} is synced, "
                f"after a state transfer of {situation.seconds_since(old.component.transfers[name]):.0f} s"
            )
            yield Event(kind="in_service", severity="notice", message=message, server=name)
