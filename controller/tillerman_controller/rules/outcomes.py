"""What an operation changes in the stored state when it begins, commits, finishes, or is undone."""

from dataclasses import replace

from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.model.verdict import Verdict

_MOST_HOOKS_DUE = 16


def committed(situation: Situation, detail: str, lossless: bool) -> ClusterState:
    """Return the state to store at the commit point. `situation` already has the new primary; repair does the rest."""
    state, at = situation.state, situation.snapshot.wall
    assert state.operation is not None
    operation = state.operation.in_step("commit", at, detail).in_step("open", at)
    due = [*state.hooks_due, operation][-_MOST_HOOKS_DUE:] if situation.settings.after_promotion else state.hooks_due
    operation = replace(operation, committed=True, lossless=lossless if operation.kind == "failover" else None)
    controls = replace(state.controls, last_move_at=at) if operation.request.cannot_drain else state.controls
    return replace(state, operation=operation, hooks_due=due, controls=controls)


def undone(state: ClusterState, ended: Operation, cancelled_by: str | None) -> ClusterState:
    """Return the state after an operation ends before its commit point. Repair then restores a live old primary."""
    tenure = state.tenure
    if ended.kind != "adopt" and ended.has_begun("read_only", "fence_stalled", "revoke"):
        tenure = replace(tenure, opened_boot=None, closed_boot=tenure.opened_boot or tenure.closed_boot)
    if ended.kind == "switchover" and ended.request.automatic and ended.code == "target_not_eligible":
        tenure = replace(tenure, tried=sorted({*tenure.tried, ended.target or ""}))
    if ended.kind == "failover" and ended.code == "cancelled":
        tenure = replace(tenure, cancelled_by=cancelled_by)
    undone_at = [*state.controls.moves_undone_at, *[ended.started_at] * ended.request.leaves_sick_primary]
    return state.recording(ended).with_parts(tenure, replace(state.controls, moves_undone_at=undone_at))


def follow(situation: Situation, verdict: Verdict, death: str | None, closure: str | None = None) -> Situation:
    """Advance an operation that is past its commit point. It fails if `death` or `closure` gives a reason."""
    operation, route, at = situation.state.operation, situation.state.route, situation.snapshot.wall
    if operation is None or route is None:
        return situation
    if death or closure:
        operation = operation.ended("failed", at, death or closure, "primary_died" if death else "primary_closed")
    elif route.writer == situation.state.primary and route.epoch == situation.state.epoch:
        is_routed = operation.steps[-1].name == "route"
        operation = _once_the_proxies_follow(situation, operation) if is_routed else operation.in_step("route", at)
    verdict.finished = None if operation.state == "running" else operation
    return situation.with_state(situation.state.recording(operation))


def _once_the_proxies_follow(situation: Situation, operation: Operation) -> Operation:
    reports = situation.serving_reports()
    behind = [name for name, report in reports.items() if report.writer != situation.state.primary]
    if behind and situation.seconds_since(operation.steps[-1].started_at) < situation.settings.failure_timeout:
        return operation
    seconds = {name: report.proxy_seconds for name, report in reports.items() if name not in behind}
    operation = operation.with_detail(f"not confirmed by {', '.join(behind)}") if behind else operation
    return replace(operation, proxy_seconds=seconds).ended("succeeded", situation.snapshot.wall)
