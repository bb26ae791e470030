"""When a server needs a rebuild, whether it may have one, and what a rebuild changes in the state."""

from dataclasses import replace

from tillerman_controller.model.members import Maintenance, without
from tillerman_controller.model.operation import Operation, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import errant, errant_notes, feeds, healing, history, protection
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import ServerStatus

# In units of failure_timeout.
_REBUILD_AGAIN_AFTER = 10


def why_it_needs_a_rebuild(s: Situation, name: str) -> str | None:
    """Apart from errant transactions."""
    status = s.status(name)
    if why := s.state.history.strangers.get(name):
        return why
    if name in s.state.rebuilds.half_done:
        return "a rebuild has begun to replace its data, and has not finished"
    if missing := s.lacks_binlogs(name):
        return f"it needs {missing}, which {s.state.primary} has purged from its binlogs"
    if status and status.source and status.source.receiver_gave_up and s.follows_primary(status):
        return f"{s.state.primary} cannot send what it needs: {status.source.receiver_error}"
    return None


def plan(s: Situation, request: Request) -> Plan:
    name = request.to or ""
    permission.check_may_operate(s)
    check_rebuild(s, name, request)
    if s.state.controls.pause:
        raise Refused("paused", f"a rebuild needs repair to be on; run `tillerman resume {s.name}`")
    saved = [f"{s.errant(name)} is saved to a file first"] if s.errant(name) else []
    return Plan(name, [f"all data on {name} is replaced with a copy of {s.state.primary}", *saved])


def check_rebuild(s: Situation, name: str, request: Request) -> None:
    status, primary = s.status(name), s.primary
    if name == s.state.primary:
        raise Refused("server_is_primary", f"{name} is the primary; switch over first")
    if rebuild := s.state.rebuilds.running.get(name):
        raise Refused("rebuild_in_progress", f"{name} is being rebuilt; see operation {rebuild.id}")
    if primary is None or not s.primary_can_be_copied:
        raise Refused("primary_unavailable", "a rebuild needs a working primary to copy from")
    if status is None:
        raise Refused("server_unreachable", f"{name} does not answer; start it first")
    history.check_may_erase(s, name, request)
    check_can_copy(s, name, status, primary)
    protection.check_can_spare(s, name, request)


def check_can_copy(s: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> None:
    for channel in feeds.outside_channels(s, name, status) if name not in s.state.rebuilds.half_done else ():
        message = f"a rebuild would erase the channel of {name} from {channel.host}, and all that it has brought"
        raise Refused("has_outside_channel", f"{message}; remove that channel first")
    if s.settings.rebuild_command:
        return
    if status.flavor == "mariadb":
        raise Refused("no_rebuild_command", f"MariaDB has no clone plugin; set rebuild_command in [clusters.{s.name}]")
    if ":" in s.settings.servers[s.primary_name].replication_address.host:
        message = f"MySQL cannot clone from an IPv6 address; give {s.state.primary} a name as its replication_host"
        raise Refused("no_rebuild_command", f"{message}, or set rebuild_command")
    if status.version[:2] != primary.version[:2]:
        ours, theirs = (".".join(map(str, one.version[:2])) for one in (status, primary))
        message = f"{name} runs MySQL {ours} and the primary {theirs}, and a clone cannot cross release series"
        raise Refused("release_series_differ", f"{message}; start {name} on {theirs} first")


def next_rebuild(s: Situation, request: Request) -> tuple[str, str] | None:
    """The server that `rejoin = "rebuild"` rebuilds now, and why. One at a time spares the primary."""
    if s.settings.rejoin != "rebuild" or s.state.controls.pause or s.state.operation or s.state.rebuilds.running:
        return None
    for name in s.others:
        failed_at, found = s.state.rebuilds.failed_at.get(name), errant_notes.finding(s, name)
        if not s.may_heal(name) or (
            failed_at and s.seconds_since(failed_at) < _REBUILD_AGAIN_AFTER * s.settings.failure_timeout
        ):
            continue
        reason = why_it_needs_a_rebuild(s, name)
        if s.errant(name) and name not in s.state.rebuilds.half_done:
            # Nothing that only this server has is erased unasked, unless it is safe in a file.
            is_safe = (
                found
                and found.saved_to
                and not found.incomplete
                and not (healing.will_heal(s, name) and s.primary_is_open)
            )
            reason = f"it has {s.errant(name)}, which {s.state.primary} lacks" if is_safe else None
        if reason and s.settled(name):
            try:
                check_rebuild(s, name, request)
            except Refused:
                continue
            return name, reason
    return None


def about_to_be_erased(s: Situation, name: str, request: Request) -> Situation:
    """From here on, only a whole rebuild puts the server right."""
    # The primary may have begun a new history since the last pass.
    s = history.review(s)
    history.check_may_erase(s, name, request)
    return history.joining(s, name).storing(
        s.state.rebuilds.erasing(name), s.state.protection.with_locks_copied(s.state.primary, [name])
    )


def ended(s: Situation, rebuild: Operation) -> Situation:
    """After a success, the server is in service once it has caught up."""
    name, wall, rebuilds = rebuild.target or "", s.snapshot.wall, s.state.rebuilds.recording(rebuild)
    failures = {other: at for other, at in rebuilds.failed_at.items() if other in s.others and other != name}
    if rebuild.state != "succeeded":
        return s.storing(replace(rebuilds, failed_at=failures | {name: wall}))
    s = history.accept(errant.with_verdicts(s, {name: EMPTY}), name)
    returning = Maintenance(by="tillerman", reason="it has been rebuilt", until=wall, phase="returning")
    return s.storing(
        replace(rebuilds.not_half_done(name), failed_at=failures),
        replace(s.state.errant, missed=without(s.state.errant.missed, name)),
        s.state.members.in_maintenance(name, s.state.members.maintenance.get(name, returning)),
        s.state.channels.to_be_started(name),
    )
