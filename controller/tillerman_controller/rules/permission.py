"""What a mode, a person or the settings rule out, whatever the topology."""

from datetime import timedelta

from tillerman_controller.model.operation import AUTOMATIC, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.routing import hosts
from tillerman_core.errors import Refused
from tillerman_core.recognition import NAMES
from tillerman_core.refusals import Refusal

_MOST_MOVES_UNDONE = 3


def why_unmanaged(situation: Situation) -> str | None:
    if (foreign := situation.state.foreign) is None:
        return None
    return f"{situation.name} is {NAMES[foreign.kind]} ({foreign.evidence}), which tillerman only observes or follows"


def check_may_operate(situation: Situation) -> None:
    if unmanaged := why_unmanaged(situation):
        raise Refusal.NOT_MANAGED(why=unmanaged)
    if not situation.may_operate:
        raise Refusal.MODE_CHANGES_NO_SERVER(situation, mode=situation.settings.mode)
    if operation := situation.state.operation:
        raise Refusal.OPERATION_IS_RUNNING(kind=operation.kind, operation=operation.id)
    if situation.state.primary is None:
        raise Refusal.NO_PRIMARY(situation)


def check_epoch(situation: Situation, request: Request) -> None:
    if request.expected_epoch not in (None, situation.state.epoch):
        raise Refusal.PLAN_OUTDATED(situation, planned_in=request.expected_epoch, epoch=situation.state.epoch)


def check_server_is_known(situation: Situation, request: Request) -> None:
    if request.to is not None and request.to not in situation.settings.servers:
        servers = ", ".join(situation.settings.servers)
        raise Refusal.UNKNOWN_SERVER(situation, server=request.to, servers=servers)


def hindrance_to_automatic(situation: Situation, request: Request = AUTOMATIC) -> Refused | None:
    controls, cooldown = situation.state.controls, situation.settings.failover_cooldown
    if controls.pause:
        return Refusal.PAUSED(situation, by=controls.pause.by, until=controls.pause.describe())
    if by := situation.state.tenure.cancelled_by:
        return Refusal.FAILOVER_WAS_CANCELLED(situation, by=by)
    if request.leaves_sick_primary:
        if len(controls.moves_undone_at) >= _MOST_MOVES_UNDONE:
            return Refusal.MOVES_WERE_UNDONE(situation, count=len(controls.moves_undone_at))
        if request.before_shutdown:
            return None  # The primary goes in any case, so waiting would prevent no flapping.
        ends = controls.last_move_at and controls.last_move_at + timedelta(seconds=cooldown)
        return Refusal.MOVE_COOLDOWN(situation, ends=ends) if ends and situation.seconds_since(ends) < 0 else None
    if controls.last_failover_at and situation.seconds_since(controls.last_failover_at) < cooldown:
        return Refusal.COOLDOWN(situation, ends=controls.last_failover_at + timedelta(seconds=cooldown))
    return None


def check_proxies_would_follow(situation: Situation) -> None:
    if stuck := hosts.would_not_follow(situation):
        raise Refusal.AGENT_PAUSED(agents=" and ".join(stuck.values()))


def ruled_out(situation: Situation, name: str, request: Request) -> str | None:
    """Return why maintenance or the settings rule out promoting this server, or None."""
    settings = situation.settings
    server = settings.servers[name]
    if maintenance := situation.state.members.maintenance.get(name):
        return f"is in maintenance ({maintenance.reason})"
    if server.priority == "never":
        return "has priority never"
    if request.automatic and not (is_at_primarys_site(situation, name) or server.site in settings.failover_sites):
        return f"is in site {server.site}, which is not in failover_sites"
    return None


def is_at_primarys_site(situation: Situation, name: str) -> bool:
    primary = situation.settings.servers.get(situation.primary_name)
    return primary is None or primary.site == situation.settings.servers[name].site


def site_change(situation: Situation, name: str) -> list[str]:
    """Return a line for the plan if the promotion moves the primary to another site."""
    old, new = (situation.settings.servers[server].site for server in (situation.state.primary or name, name))
    return [f"the primary role moves from site {old} to {new}"] * (old != new)
