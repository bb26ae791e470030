"""What people are told when the state changes, or an operation ends."""

from collections.abc import Iterator

from tillerman_controller.model.events import OUTAGE, Event
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.routing import hosts
from tillerman_core.settings.values import Severity


def changes(before: ClusterState, situation: Situation) -> list[Event]:
    return [*situation.topology.notices(before, situation), *hosts.address_moves(before, situation)]


def primary_found(before: ClusterState, situation: Situation, message: str) -> Iterator[Event]:
    """Announce a primary that was discovered. One that an operation promoted is announced by that operation."""
    if situation.state.primary not in (None, before.primary) and situation.state.operation is None:
        severity: Severity = "notice" if before.primary else "info"
        yield Event(kind="primary_found", severity=severity, message=message, server=situation.state.primary)


def outcome(operation: Operation, state: ClusterState) -> Event:
    """Return the event that reports how an operation ended."""
    kind, target = operation.kind, operation.target
    if operation.state != "succeeded":
        ending = "was rolled back" if operation.state == "rolled_back" else "failed"
        leaves_no_writer = kind == "failover" or operation.committed
        return Event(
            kind=f"{kind}_{operation.state}",
            severity="page" if leaves_no_writer else "warning",
            condition=OUTAGE if leaves_no_writer else None,
            message=f"the {kind.replace('_', ' ')} {ending}: {operation.error}",
            server=target,
            operation=operation.id,
        )
    if kind == "errant_repair":
        message = f"{operation.request.by} cleared the errant transactions of {target}; its rows are unchanged"
    elif kind == "rewind":
        found = [*operation.reasons, *(step.detail for step in operation.steps if step.name in ("save", "plan"))]
        asked = "" if operation.request.automatic else f", as {operation.request.by} asked"
        message = f"{target} has been rewound{asked}: {'; '.join(filter(None, found))}"
    elif kind == "rebuild":
        message = f"{target} has been rebuilt, as {operation.request.by} asked: {'; '.join(operation.reasons)}"
    else:
        seconds = ((operation.finished_at or operation.started_at) - operation.started_at).total_seconds()
        by, reason = operation.request.by, operation.request.reason
        asked = "automatic" if operation.request.automatic else f"asked for by {by}" + f": {reason}" * bool(reason)
        message = (
            f"{kind} from {operation.old_primary} to {target} took {seconds:.2f} s (epoch {state.epoch}, "
            f"{asked}). {'; '.join(operation.reasons)}"
        )
        if state.protection.degraded:
            message += ". The cluster is unprotected: no replica acknowledges its commits"
    severity: Severity = "page" if kind == "failover" else "notice"
    return Event(kind=kind, severity=severity, message=message, server=target, operation=operation.id)


def ending(condition: str) -> Event:
    kind, *about = condition.split(":")
    message = f"no longer: {kind.replace('_', ' ')}" + f" ({', '.join(about)})" * bool(about)
    return Event(kind="ended", severity="info", message=message, condition=condition)


def hook_failure(operation: Operation, hook: str, error: str) -> Event:
    message = f"{hook} failed in the {operation.kind} from {operation.old_primary} to {operation.target}: {error}"
    return Event(kind="hook_failed", severity="warning", message=message, operation=operation.id)


def slow_failover(operation: Operation, progress: str) -> Event:
    message = f"there is no writer, and the failover from {operation.old_primary} has to wait: {progress}"
    return Event(kind="failover_waiting", severity="page", message=message, operation=operation.id, condition=OUTAGE)
