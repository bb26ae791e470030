"""What is wrong with a Galera cluster, and whether it would outlive its writer."""

from collections.abc import Iterator
from dataclasses import replace

from tillerman_controller.galera.decide import view, writer
from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import AUTOMATIC
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.model.topology import Forecast
from tillerman_controller.rules import announce
from tillerman_controller.rules.conditions import of_server
from tillerman_core.conditions import Condition
from tillerman_core.errors import Refused

_UNFIT = {"non-primary": Condition.MEMBER_CUT_OFF, "no member of Galera": Condition.NO_MEMBER}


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
    settings = situation.settings
    timeouts = (member.view_timeout for name in settings.servers if (member := view.last_seen(situation, name)))
    return settings.failure_timeout + max(timeouts, default=0.0)


def conditions(situation: Situation) -> Iterator[Event]:
    yield from _of_component(situation)
    for name in situation.settings.servers:
        if not (situation.is_left_alone(name) or name in situation.state.component.transfers):
            yield from of_server(situation, name)


def _of_component(situation: Situation) -> Iterator[Event]:
    servers, members = situation.settings.servers, view.primaries(situation)
    if not members:
        are_known = all(situation.is_down(name) or view.member(situation, name) for name in servers)
        if are_known or not any(track.failure for track in situation.snapshot.servers.values()):
            yield situation.report(Condition.NO_QUORUM, advice=view.way_back_to_quorum(situation))
        return
    if view.split_may_pass(situation):
        return
    if view.is_split(situation):
        places = ", ".join(f"{name} at {own.committed} in a view of {own.members}" for name, own in members.items())
        yield situation.report(Condition.SPLIT_BRAIN, places=places, writer=situation.state.primary or "nobody")
    elif situation.state.primary is None:
        yield situation.report(Condition.NO_MEMBER_TO_WRITE, fault=forecast(situation, Forecast()).faults[-1])
    for name in servers:
        if (unfit := _UNFIT.get(view.state_of(situation, name) or "")) and not situation.is_left_alone(name):
            yield situation.report(unfit, name)
    yield from _of_writer(situation)


def _of_writer(situation: Situation) -> Iterator[Event]:
    name = situation.state.primary
    if name is None or situation.state.operation or writer.evidence_of_loss(situation):
        return
    track = situation.snapshot.servers[name]
    if view.is_out_of_reach(situation, name) and situation.snapshot.now - track.failing_since > patience(situation):
        advice = f". To use another, run `tillerman failover {situation.name}`" * situation.may_operate
        yield situation.report(Condition.WRITER_UNREACHABLE, name, advice=advice)
    elif track.status and track.stalled_since and situation.snapshot.now - track.stalled_since > patience(situation):
        slowest, its = max(view.primaries(situation).items(), key=lambda entry: entry[1].queued)
        if its.queued:
            yield situation.report(Condition.FLOW_CONTROL, name, slowest=slowest, queued=its.queued)
        else:
            yield situation.report(Condition.COMMITS_STAND_STILL, name, cause=track.status.commits_wait_for)
    elif situation.settings.mode == "manual" and (plan := writer.relief(situation)):
        yield situation.report(Condition.WRITER_UNFIT, name, evidence=plan.evidence)


def notices(old: ClusterState, situation: Situation) -> Iterator[Event]:
    state = situation.state
    yield from announce.primary_found(old, situation, f"{state.primary} is the writer, in epoch {state.epoch}")
    donors = " or ".join(name for name, member in view.primaries(situation).items() if member.state == "donor")
    for name in state.component.transfers.keys() - old.component.transfers.keys():
        message = f"{name} receives a state transfer from {donors}, and gets no traffic until it is synced"
        yield Event(kind="state_transfer", severity="notice", message=message, server=name)
    for name in old.component.transfers.keys() - state.component.transfers.keys():
        if view.state_of(situation, name) == "synced":
            message = (
                f"{name} is synced, "
                f"after a state transfer of {situation.seconds_since(old.component.transfers[name]):.0f} s"
            )
            yield Event(kind="in_service", severity="notice", message=message, server=name)
