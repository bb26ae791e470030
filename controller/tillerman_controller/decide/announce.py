"""What people are told: conditions when they begin, and changes of state when they happen."""

from collections.abc import Iterator

from tillerman_controller.decide import membership, protection, repair
from tillerman_controller.decide.errant import repair_command
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import ClusterState, Event, Operation

Condition = tuple[str, Event]


def conditions(s: Situation) -> dict[str, Event]:
    """What is wrong now, by a key that stays the same for as long as it lasts."""
    return dict([*_of_logins(s), *_of_primary(s), *_of_servers(s), *_of_agents(s)])


def _of_logins(s: Situation) -> Iterator[Condition]:
    failures = {name: track.failure for name, track in s.snapshot.servers.items() if track.failure}
    denied = [name for name, failure in failures.items() if failure.kind == "denied"]
    if denied:
        failure = failures[denied[0]]
        fix = f"check user and password in [clusters.{s.name}]" if failure.number == 1045 else "check its grants"
        message = f"{', '.join(denied)} refused the account {s.settings.user!r}: {failure}; {fix}"
        yield "login", Event(kind="login_refused", severity="page", message=message)


def _of_primary(s: Situation) -> Iterator[Condition]:
    name = s.state.primary
    if clash := membership.identity_clash(s):
        yield (
            "clash",
            Event(kind="identity_clash", severity="page", message=f"{clash}. Nothing is changed until then"),
        )
    elif name is None and any(s.status(server) for server in s.settings.servers):
        roots = membership.writable_roots(s)
        found = f"{' and '.join(roots)} are all writable" if roots else "no reachable server is writable"
        message = f"there is no primary to follow: {found}. Make exactly one server writable"
        yield "no_primary", Event(kind="no_primary", severity="warning", message=message)
    if name is None or not s.settings.managed:
        return
    if repair.closed_by_hand(s) and s.state.operation is None:
        message = f"someone has made the primary, {name}, read-only. To undo that, run SET GLOBAL read_only = 0 on it"
        yield "closed", Event(kind="primary_read_only", severity="page", message=message, server=name)
    if s.primary and s.lossless and not s.primary.semi_sync.installed:
        message = f"{name} lacks the semi-sync plugins; load semisync_source.so and semisync_replica.so"
        yield "plugins", Event(kind="semi_sync_missing", severity="warning", message=message, server=name)
    if s.settings.without_ackers == "block" and protection.commits_have_waited(s) >= s.settings.degrade_after:
        message = f"commits on {name} wait for an acknowledgement, and without_ackers is block. Bring a replica back"
        yield "blocked", Event(kind="writes_blocked", severity="page", message=message, server=name)


def _of_servers(s: Situation) -> Iterator[Condition]:
    for name, track in s.snapshot.servers.items():
        troubles = {}
        if s.is_down(name):
            troubles["server_unreachable"] = f"{name} is unreachable: {track.failure}"
        elif track.failure and track.failure.kind == "error":
            troubles["server_error"] = f"{name} is alive, but answers with an error: {track.failure}"
        source = track.status.source if track.status else None
        if source and name != s.state.primary and name not in s.state.interrupted:
            if source.applier_error and not source.applier_running:
                troubles["applier_error"] = f"the applier of {name} has stopped: {source.applier_error}"
            if source.receiver_error and source.receiver != "running" and _has_been_quiet(s, name):
                troubles["receiver_error"] = f"{name} cannot receive: {source.receiver_error}"
        if error := s.snapshot.repair_errors.get(name):
            troubles["repair_failed"] = f"{name} could not be put right: {error}"
        for kind, message in troubles.items():
            yield f"{kind}:{name}", Event(kind=kind, severity="warning", message=message, server=name)


def _has_been_quiet(s: Situation, name: str) -> bool:
    quiet_for = s.snapshot.now - s.snapshot.servers[name].quiet_since
    return s.primary is not None and quiet_for >= 2 * s.settings.failure_timeout


def _of_agents(s: Situation) -> Iterator[Condition]:
    for name, sighting in s.snapshot.agents.items():
        if not sighting.report.proxy_healthy:
            message = f"the proxy on {name} does not answer"
            yield f"proxy:{name}", Event(kind="proxy_down", severity="warning", message=message)
        for kind, problem in sighting.report.clusters[s.name].problems.items():
            yield f"{kind}:{name}", Event(kind=kind, severity="warning", message=f"{name}: {problem}")


def changes(old: ClusterState, s: Situation) -> list[Event]:
    kinds = (_primary_changes, _errant_changes, _protection_changes, _address_moves)
    return [event for kind in kinds for event in kind(old, s)]


def _address_moves(old: ClusterState, s: Situation) -> Iterator[Event]:
    for vip, holder in s.state.vip_holders.items():
        before = old.vip_holders.get(vip, holder)
        if before != holder:
            sighting = s.live_agents().get(before)
            if sighting is None:
                cause = f", as {before} has gone silent"
            else:
                cause = "" if sighting.report.proxy_healthy else f", as the proxy on {before} does not answer"
            message = f"the address {vip} has moved from {before} to {holder}{cause}"
            yield Event(kind="address_moved", severity="warning", message=message)


def _primary_changes(old: ClusterState, s: Situation) -> Iterator[Event]:
    name = s.state.primary
    if name is not None and name != old.primary and s.state.operation is None:
        message = f"{name} is the one writable server, and is taken as the primary of epoch {s.state.epoch}"
        yield Event(kind="primary_found", severity="notice" if old.primary else "info", message=message, server=name)


def _errant_changes(old: ClusterState, s: Situation) -> Iterator[Event]:
    for name, gtids in s.state.errant.items():
        advice = f"Find out what they changed; then `{repair_command(s, name)}` clears them, without undoing them"
        if name in s.state.quarantined and name not in old.quarantined:
            message = f"{name} is quarantined: it has {gtids}, which {s.state.primary} lacks. {advice}"
            yield Event(kind="quarantined", severity="warning", message=message, server=name)
        elif name not in old.errant:
            message = f"{name} has errant transactions, and will not be promoted: {gtids}. {advice}"
            yield Event(kind="errant_transactions", severity="warning", message=message, server=name)
    for name in sorted(old.errant.keys() - s.state.errant.keys() - {s.state.primary}):
        message = f"{name} has no errant transactions any more"
        yield Event(kind="errant_cleared", severity="notice", message=message, server=name)


def _protection_changes(old: ClusterState, s: Situation) -> Iterator[Event]:
    new = s.state
    if not (s.settings.managed and s.lossless) or new.epoch != old.epoch:
        return
    if new.degraded and not old.degraded:
        message = (
            f"unprotected: commits on {new.primary} waited {s.settings.degrade_after:g} s for an acknowledgement, "
            "so semi-sync is turned off. There is no automatic failover until a replica is back"
        )
        yield Event(kind="unprotected", severity="page", message=message)
    elif old.protected and not new.protected:
        message = (
            "unprotected until the next barrier: semi-sync was found off, or a replica outside the set acknowledges"
        )
        yield Event(kind="unprotected", severity="warning", message=message)
    if new.protected and (not old.protected or new.ackers.keys() != old.ackers.keys()):
        message = f"protected: each commit waits for {s.settings.acks} of {', '.join(new.ackers)}"
        yield Event(kind="protected", severity="info", message=message)


def outcome(operation: Operation, state: ClusterState) -> Event:
    """The one message that tells how an operation ended."""
    kind, target = operation.kind, operation.target
    if operation.state != "succeeded":
        ending = "was rolled back" if operation.state == "rolled_back" else "failed"
        return Event(
            kind=f"{kind}_{operation.state}",
            severity="page" if kind == "failover" or operation.committed else "warning",
            message=f"the {kind.replace('_', ' ')} {ending}: {operation.error}",
            server=target,
            operation=operation.id,
        )
    if kind == "errant_repair":
        message = f"{operation.request.by} cleared the errant transactions of {target}; its rows are unchanged"
    else:
        seconds = ((operation.finished_at or operation.started_at) - operation.started_at).total_seconds()
        message = (
            f"{kind} from {operation.old_primary} to {target} took {seconds:.2f} s (epoch {state.epoch}, "
            f"asked for by {operation.request.by}). {'; '.join(operation.reasons)}"
        )
        if state.degraded:
            message += ". The cluster is unprotected: no replica acknowledges its commits"
    severity = "page" if kind == "failover" else "notice"
    return Event.model_validate(
        {"kind": kind, "severity": severity, "message": message, "server": target, "operation": operation.id}
    )


def slow_failover(operation: Operation, progress: str) -> Event:
    message = f"there is no writer, and the failover from {operation.old_primary} has to wait: {progress}"
    return Event(kind="failover_waiting", severity="page", message=message, operation=operation.id)


def unconfirmed_death(s: Situation, grounds: str) -> Event:
    advice = f". If it is, run `tillerman failover {s.name}`" if s.settings.managed else ""
    message = f"{grounds}. No replica is placed to confirm that it is dead, so nothing is promoted{advice}"
    return Event(kind="primary_unreachable", severity="page", message=message, server=s.state.primary)
