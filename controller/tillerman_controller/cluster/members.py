"""Servers that leave the cluster or join it: maintenance, removal, and addition."""

from dataclasses import replace

from tillerman_controller.cluster.controls import Outcome, hold_for
from tillerman_controller.model.events import Event, notice
from tillerman_controller.model.members import AddedServer, FaultsAtRemoval, Maintenance
from tillerman_controller.model.operation import Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import acker_set, errant, history, primary, rebuilds
from tillerman_controller.routing import routes
from tillerman_controller.rules import membership, permission
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal
from tillerman_core.settings.controller import MAX_SERVERS, ServerSettings


def _send_away(situation: Situation, request: Request, entry: Maintenance) -> Situation:
    name = request.to or ""
    if name == situation.state.primary:
        raise Refusal.PRIMARY_CANNOT_LEAVE(situation, server=name)
    if name in (by_hand := primary.promoted_by_hand(situation)):
        raise Refusal.PROMOTED_BY_HAND(situation, writable=" and ".join(by_hand), server=by_hand[0])
    if situation.state.controls.pause and (name in situation.state.protection.ackers or entry.phase == "removing"):
        raise Refusal.LEAVING_DURING_PAUSE(situation, server=name)
    acker_set.check_can_spare(situation, name, request)
    return situation.with_parts(situation.state.members.in_maintenance(name, entry))


def begin_maintenance(situation: Situation, request: Request, reason: str, seconds: float) -> Outcome:
    entry = Maintenance(**vars(hold_for(situation, request.by, reason, seconds)))
    message = f"{request.by} has put {request.to} into maintenance {entry.describe()}"
    return _send_away(situation, request, entry), notice("maintenance", message, request.to)


def end_maintenance(situation: Situation, by: str, name: str) -> Outcome:
    stored = situation.state.members
    if name not in stored.maintenance:
        raise Refusal.NOT_IN_MAINTENANCE(server=name)
    members = stored.in_maintenance(name, replace(stored.maintenance[name], phase="returning"))
    message = f"{by} has ended the maintenance of {name}; it returns once it has caught up"
    return situation.with_parts(members), notice("maintenance_ended", message, name)


def remove_server(situation: Situation, request: Request) -> Outcome:
    if request.to in situation.state.rebuilds.running:
        raise Refusal.REMOVAL_DURING_REBUILD(server=request.to)
    entry = Maintenance(by=request.by, reason="it is being removed", until=situation.snapshot.wall, phase="removing")
    return _send_away(situation, request, entry), notice(
        "removing", f"{request.by} is removing {request.to}", request.to
    )


def check_new_server(situation: Situation, name: str, entry: AddedServer, listed: ServerSettings | None) -> None:
    """Run the checks that need no connection to the server. `listed` is its entry in the settings file, if any."""
    settings = situation.settings
    permission.check_may_operate(situation)
    situation.topology.check_offers(situation, "adding a server")
    defaults = vars(AddedServer(host=""))
    stated = {key: value for key, value in vars(entry).items() if value != defaults[key] or key == "port"}
    if listed and (differing := [key for key, value in stated.items() if getattr(listed, key) != value]):
        raise Refusal.LISTED_OTHERWISE(server=name, keys=" and ".join(differing))
    for other, server in settings.servers.items():
        if other == name or (server.host, server.port) == (entry.host, entry.port):
            raise Refusal.SERVER_EXISTS(situation, other=other, address=server.address)
    if not listed and not ((entry.replication_user or settings.replication_user) and settings.replication_password):
        raise Refusal.NO_REPLICATION_ACCOUNT(situation)
    sites = sorted({server.site for server in settings.servers.values() if server.site})
    if not listed and bool(sites) != bool(entry.site):
        fix = f"name its site, such as {sites[0]}, with --site" if sites else "leave --site out"
        raise Refusal.SITE_MISMATCH(fix=fix)
    if len(settings.servers) >= MAX_SERVERS:
        raise Refusal.TOO_MANY_SERVERS(limit=MAX_SERVERS)


def plan_addition(situation: Situation, name: str, status: ServerStatus, may_rebuild: bool) -> str | None:
    """Return why the new server needs a rebuild, or None. `status` must have been read before the primary's."""
    if situation.primary is None or not situation.primary_is_open or history.bars_writes(situation):
        raise Refusal.NO_PRIMARY_TO_JOIN()
    members = situation.last_seen
    if clash := membership.clash_among(members | {name: status}):
        raise Refusal.IDENTITY_CLASH(clash=clash)
    if not status.read_only:
        raise Refusal.NEW_SERVER_IS_WRITABLE(server=name)
    before = situation.state.members.faults_at_removal.get(status.server_id, FaultsAtRemoval())
    if reason := "its last rebuild broke off" if before.half_rebuilt else before.other_history:
        if not may_rebuild:
            raise Refusal.NEW_SERVER_IS_HALF_REBUILT(server=name, reason=reason)
    elif foreign := errant.against_live_primary(status.received, situation.primary) | _still_held(before, status):
        reason = f"it has {foreign}, which {situation.state.primary} lacks"
        if not may_rebuild:
            raise Refusal.NEW_SERVER_IS_ERRANT(situation, server=name, errant=foreign)
    elif not status.has_received(situation.primary.purged):
        reason = (
            f"it needs {situation.primary.purged - status.received}, "
            f"which {situation.state.primary} has purged from its binlogs"
        )
    elif may_rebuild:
        reason = "that was asked for"
    else:
        return None
    rebuilds.check_can_copy(situation, name, status, situation.primary)
    if situation.state.controls.pause:
        raise Refusal.ADDITION_DURING_PAUSE(situation, server=name, reason=reason)
    return reason


def _still_held(before: FaultsAtRemoval, status: ServerStatus) -> GtidSet:
    """Return the errant GTIDs that the server had at removal and still has. The primary may have reused them."""
    return GtidSet.parse(before.errant) & status.received


def add_server(
    situation: Situation, by: str, name: str, entry: AddedServer, status: ServerStatus, to_rebuild: bool
) -> Outcome:
    """Add the server as if it were returning from maintenance, so that it serves only once it has caught up."""
    joining = Maintenance(by=by, reason="it is being added", until=situation.snapshot.wall, phase="returning")
    before = situation.state.members.faults_at_removal.get(status.server_id, FaultsAtRemoval())
    members = situation.state.members.adding(name, entry, status.server_id).in_maintenance(name, joining)
    situation = situation.with_parts(members, situation.state.channels.to_be_started(name))
    if before.half_rebuilt or before.other_history or (to_rebuild and situation.state.history.broken):
        situation = situation.with_parts(situation.state.rebuilds.erasing(name))
    situation = situation if to_rebuild else history.accept(situation, name)
    if held := _still_held(before, status):
        situation = situation.with_parts(situation.state.errant.quarantining({name: str(held)}))
    return situation, notice("server_added", f"{by} has added {name} at {entry.host}:{entry.port}", name)


def review(situation: Situation) -> tuple[Situation, list[Event]]:
    """Advance the removals and returns of servers, and end a maintenance that has expired."""
    events = []
    for name in sorted(situation.struck & set(situation.others)):
        is_leaving = (
            name in situation.state.members.maintenance
            and situation.state.members.maintenance[name].phase == "removing"
        )
        if not (is_leaving or acker_set.rests_on(situation, name)):
            reason = "it is no longer in the settings file"
            entry = Maintenance(
                by="tillerman", reason=reason, until=situation.snapshot.wall, phase="removing", struck=True
            )
            situation = situation.with_parts(situation.state.members.in_maintenance(name, entry))
            events.append(notice("removing", f"{name} is being removed, since {reason}", name))
    maintenance = {
        name: entry for name, entry in situation.state.members.maintenance.items() if name in situation.others
    }
    for name, entry in list(maintenance.items()):
        if entry.struck and name not in situation.struck:
            maintenance[name] = replace(
                entry, phase="returning", reason="it is back in the settings file", struck=False
            )
            message = f"{name} is back in the settings file; it returns once it has caught up"
            events.append(notice("maintenance_ended", message, name))
        elif entry.phase == "away" and situation.seconds_since(entry.until) >= 0:
            maintenance[name] = replace(entry, phase="returning")
            message = f"the maintenance of {name} has run out; it returns once it has caught up"
            events.append(notice("maintenance_ended", message, name))
        elif entry.phase == "returning" and situation.topology.assess(situation, name).has_caught_up():
            del maintenance[name]
            events.append(notice("in_service", f"{name} has caught up, and is in service", name))
        elif entry.phase == "removing" and routes.is_drained(situation, name) and not _still_receives(situation, name):
            del maintenance[name]
            situation = _out_of_sight(_without(situation, name), name)
            events.append(notice("server_removed", f"{name} is no longer part of the cluster", name))
    return situation.with_parts(replace(situation.state.members, maintenance=maintenance)), events


def _still_receives(situation: Situation, name: str) -> bool:
    status = situation.status(name)
    return situation.settings.managed and bool(status and status.source and status.source.receiver != "stopped")


def _out_of_sight(situation: Situation, name: str) -> Situation:
    """Hide a removed server from the rest of this pass, which would otherwise make it an acker again."""
    servers = {other: server for other, server in situation.settings.servers.items() if other != name}
    return replace(
        situation,
        settings=situation.settings.model_copy(update={"servers": servers}),
        snapshot=replace(situation.snapshot, servers={other: situation.snapshot.servers[other] for other in servers}),
        struck=situation.struck - {name},
    )


def _without(situation: Situation, name: str) -> Situation:
    state = situation.state
    members, rebuilds = state.members, state.rebuilds
    if name in members.server_ids and situation.is_quarantined(name):
        faults = FaultsAtRemoval(half_rebuilt=name in rebuilds.half_done, errant=state.errant.sets.get(name, ""))
        members = members.with_faults(members.faults_at_removal | {members.server_ids[name]: faults})
    return situation.with_parts(
        members.removing(name, is_struck=name in situation.struck), rebuilds.not_half_done(name)
    )
