"""What people are told when the state changes, or an operation ends."""

from collections.abc import Iterator

from tillerman_controller.galera.decide import health
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState, Event, Operation
from tillerman_controller.replication.decide import protection
from tillerman_controller.routing import hosts
from tillerman_core.settings.values import Severity

# Two conditions that begin with an event of their own.
DEGRADED, OUTAGE = "degraded", "outage"


def lasting(s: Situation) -> set[str]:
    """The keys of the conditions that hold."""
    holds = {
        DEGRADED: s.state.degraded and s.lossless,
        OUTAGE: not s.primary_is_open or (s.state.operation is not None and s.state.operation.kind == "failover"),
    }
    return {*s.state.announced, *(key for key in holds if holds[key] and s.may_operate)}


def changes(old: ClusterState, s: Situation) -> list[Event]:
    kinds = (
        _primary_changes,
        _errant_changes,
        _protection_changes,
        _evictions,
        hosts.address_moves,
        health.transfer_notices,
    )
    return [event for kind in kinds for event in kind(old, s)]


def _evictions(old: ClusterState, s: Situation) -> Iterator[Event]:
    primary = s.state.primary or ""
    for name, account in s.state.locks.get(primary, {}).items():
        if name not in old.locks.get(primary, {}) and name in s.state.ackers:
            message = (
                f"{name} has not answered for {s.settings.evict_after:g} s, so it leaves the ackers: "
                f"its account {account!r} is locked on {primary} until it is back"
            )
            yield Event(kind="evicted", severity="notice", message=message, server=name)


def _primary_changes(old: ClusterState, s: Situation) -> Iterator[Event]:
    name = s.state.primary
    if name is not None and name != old.primary and s.state.operation is None:
        message = f"{name} is the one writable server, and is taken as the primary of epoch {s.state.epoch}"
        message = f"{name} is the writer, in epoch {s.state.epoch}" if s.is_galera else message
        yield Event(kind="primary_found", severity="notice" if old.primary else "info", message=message, server=name)


def _errant_changes(old: ClusterState, s: Situation) -> Iterator[Event]:
    for name in sorted(old.errant.keys() - s.state.errant.keys() - {s.state.primary}):
        message = f"{name} has no errant transactions any more"
        yield Event(kind="errant_cleared", severity="notice", message=message, server=name)


def _protection_changes(old: ClusterState, s: Situation) -> Iterator[Event]:
    new = s.state
    if not (s.settings.managed and s.lossless) or new.epoch != old.epoch or new.history_break:
        return
    if new.degraded and not old.degraded:
        planned = any(map(s.is_away, new.ackers))
        waited = f"commits on {new.primary} waited {s.settings.degrade_after:g} s for an acknowledgement"
        message = (
            f"unprotected: {'too few ackers stay in service' if planned else waited}, so semi-sync is turned off. "
            "There is no automatic failover until a replica is back"
        )
        severity: Severity = "warning" if planned else "page"
        yield Event(kind="unprotected", severity=severity, message=message, condition=DEGRADED)
    elif old.protected and not new.protected:
        cause = (
            "semi-sync was found off, a commit was released unacknowledged, or a replica outside the set acknowledges"
        )
        cause = protection.why_unprotected(s) if protection.evidence_has_run_out(s) else cause
        message = f"unprotected until the next barrier: {cause}"
        yield Event(kind="unprotected", severity="warning", message=message)
    if new.protected and (not old.protected or new.ackers.keys() != old.ackers.keys()):
        message = f"protected: each commit waits for {s.settings.acks} of {', '.join(new.ackers)}"
        yield Event(kind="protected", severity="info", message=message)


def outcome(operation: Operation, state: ClusterState) -> Event:
    """The one message that tells how an operation ended."""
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
    elif kind == "rebuild":
        message = f"{target} has been rebuilt, as {operation.request.by} asked: {'; '.join(operation.reasons)}"
    else:
        seconds = ((operation.finished_at or operation.started_at) - operation.started_at).total_seconds()
        by, reason = operation.request.by, operation.request.reason
        asked = "automatic" if by == "tillerman" else f"asked for by {by}" + f": {reason}" * bool(reason)
        message = (
            f"{kind} from {operation.old_primary} to {target} took {seconds:.2f} s (epoch {state.epoch}, "
            f"{asked}). {'; '.join(operation.reasons)}"
        )
        if state.degraded:
            message += ". The cluster is unprotected: no replica acknowledges its commits"
    severity = "page" if kind == "failover" else "notice"
    return Event.model_validate(
        {"kind": kind, "severity": severity, "message": message, "server": target, "operation": operation.id}
    )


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
