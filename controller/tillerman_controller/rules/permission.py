"""What a mode, a person or the settings rule out, whatever the topology."""

from datetime import timedelta

from tillerman_controller.model.operation import Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.routing import hosts
from tillerman_core.errors import Refused
from tillerman_core.recognition import NAMES


def why_unmanaged(situation: Situation) -> str | None:
    if (foreign := situation.state.foreign) is None:
        return None
    return f"{situation.name} is {NAMES[foreign.kind]} ({foreign.evidence}), which tillerman only observes or follows"


def check_may_operate(situation: Situation) -> None:
    if unmanaged := why_unmanaged(situation):
        raise Refused("not_managed", unmanaged)
    if not situation.may_operate:
        cause = f"{situation.name} is in {situation.settings.mode} mode, which changes no server"
        raise Refused("mode_forbids", f'{cause}; set mode = "manual" or "auto"')
    if operation := situation.state.operation:
        message = f"a {operation.kind} is still running; wait for operation {operation.id}"
        raise Refused("operation_in_progress", message, operation=operation.id)
    if situation.state.primary is None:
        raise Refused(
            "no_primary", f"the primary of {situation.name} is not known yet; make exactly one server writable"
        )


def check_epoch(situation: Situation, request: Request) -> None:
    if request.expected_epoch not in (None, situation.state.epoch):
        cause = (
            f"that plan was made in epoch {request.expected_epoch}, "
            f"and {situation.name} is now in epoch {situation.state.epoch}"
        )
        raise Refused(
            "plan_outdated", f"{cause}, with {situation.state.primary} as its primary. Look at a new plan first"
        )


def check_server_is_known(situation: Situation, request: Request) -> None:
    if request.to is not None and request.to not in situation.settings.servers:
        servers = ", ".join(situation.settings.servers)
        raise Refused("unknown_server", f"{situation.name} has no server {request.to!r}; its servers are {servers}")


def hindrance_to_automatic(situation: Situation) -> Refused | None:
    way_on, controls = f"To go on now, run `tillerman failover {situation.name}`", situation.state.controls
    if controls.pause:
        return Refused("paused", f"{controls.pause.by} has paused tillerman {controls.pause.describe()}", way_on)
    if by := situation.state.tenure.cancelled_by:
        return Refused("cancelled", f"{by} has cancelled the failover", way_on)
    if (
        controls.last_failover_at
        and situation.seconds_since(controls.last_failover_at) < situation.settings.failover_cooldown
    ):
        ends = controls.last_failover_at + timedelta(seconds=situation.settings.failover_cooldown)
        cause = f"the failover cooldown lasts until {ends:%H:%M:%S} UTC, or `tillerman cooldown clear {situation.name}`"
        return Refused("cooldown", cause, way_on)
    return None


def check_proxies_would_follow(situation: Situation) -> None:
    if stuck := hosts.would_not_follow(situation):
        message = f"{' and '.join(stuck.values())}, so its clients could not write after a switchover"
        raise Refused("agent_paused", f"{message}. Run `tillerman agent resume` or `unpin-writer` there")


def ruled_out(situation: Situation, name: str, request: Request) -> str | None:
    """Return why maintenance or the settings rule out promoting this server, or None."""
    server = situation.settings.servers[name]
    if maintenance := situation.state.members.maintenance.get(name):
        return f"is in maintenance ({maintenance.reason})"
    if server.priority == "never":
        return "has priority never"
    if request.automatic and not (
        is_at_primarys_site(situation, name) or server.site in situation.settings.failover_sites
    ):
        return f"is in site {server.site}, which is not in failover_sites"
    return None


def is_at_primarys_site(situation: Situation, name: str) -> bool:
    primary = situation.settings.servers.get(situation.primary_name)
    return primary is None or primary.site == situation.settings.servers[name].site


def site_change(situation: Situation, name: str) -> list[str]:
    """Return a line for the plan if the promotion moves the primary to another site."""
    old, new = (situation.settings.servers[server].site for server in (situation.state.primary or name, name))
    return [f"the primary role moves from site {old} to {new}"] * (old != new)
