"""What a mode, a person or the settings rule out, whatever the topology."""

from datetime import timedelta

from tillerman_controller.model.operation import Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.routing import hosts
from tillerman_core.errors import Refused
from tillerman_core.recognition import NAMES


def why_unmanaged(s: Situation) -> str | None:
    if (foreign := s.state.foreign) is None:
        return None
    return f"{s.name} is {NAMES[foreign.kind]} ({foreign.evidence}), which tillerman only observes or follows"


def check_may_operate(s: Situation) -> None:
    if unmanaged := why_unmanaged(s):
        raise Refused("not_managed", unmanaged)
    if not s.may_operate:
        message = f'{s.name} is in {s.settings.mode} mode, which changes no server; set mode = "manual" or "auto"'
        raise Refused("mode_forbids", message)
    if operation := s.state.operation:
        message = f"a {operation.kind} is still running; wait for operation {operation.id}"
        raise Refused("operation_in_progress", message, operation=operation.id)
    if s.state.primary is None:
        raise Refused("no_primary", f"the primary of {s.name} is not known yet; make exactly one server writable")


def check_epoch(s: Situation, request: Request) -> None:
    if request.expected_epoch not in (None, s.state.epoch):
        cause = f"that plan was made in epoch {request.expected_epoch}, and {s.name} is now in epoch {s.state.epoch}"
        raise Refused("plan_outdated", f"{cause}, with {s.state.primary} as its primary. Look at a new plan first")


def check_server_is_known(s: Situation, request: Request) -> None:
    if request.to is not None and request.to not in s.settings.servers:
        servers = ", ".join(s.settings.servers)
        raise Refused("unknown_server", f"{s.name} has no server {request.to!r}; its servers are {servers}")


def hindrance_to_automatic(s: Situation) -> Refused | None:
    way_on, controls = f"To go on now, run `tillerman failover {s.name}`", s.state.controls
    if controls.pause:
        return Refused("paused", f"{controls.pause.by} has paused tillerman {controls.pause.describe()}", way_on)
    if by := s.state.tenure.cancelled_by:
        return Refused("cancelled", f"{by} has cancelled the failover", way_on)
    if controls.last_failover_at and s.seconds_since(controls.last_failover_at) < s.settings.failover_cooldown:
        ends = controls.last_failover_at + timedelta(seconds=s.settings.failover_cooldown)
        cause = f"the failover cooldown lasts until {ends:%H:%M:%S} UTC, or `tillerman cooldown clear {s.name}`"
        return Refused("cooldown", cause, way_on)
    return None


def check_proxies_would_follow(s: Situation) -> None:
    if stuck := hosts.would_not_follow(s):
        message = f"{' and '.join(stuck.values())}, so its clients could not write after a switchover"
        raise Refused("agent_paused", f"{message}. Run `tillerman agent resume` or `unpin-writer` there")


def ruled_out(s: Situation, name: str, request: Request) -> str | None:
    """By a person, or by the settings."""
    server = s.settings.servers[name]
    if maintenance := s.state.members.maintenance.get(name):
        return f"is in maintenance ({maintenance.reason})"
    if server.priority == "never":
        return "has priority never"
    if request.automatic and not (is_at_primarys_site(s, name) or server.site in s.settings.failover_sites):
        return f"is in site {server.site}, which is not in failover_sites"
    return None


def is_at_primarys_site(s: Situation, name: str) -> bool:
    primary = s.settings.servers.get(s.primary_name)
    return primary is None or primary.site == s.settings.servers[name].site


def site_change(s: Situation, name: str) -> list[str]:
    """The line for the plan."""
    old, new = (s.settings.servers[one].site for one in (s.state.primary or name, name))
    return [f"the primary role moves from site {old} to {new}"] * (old != new)
