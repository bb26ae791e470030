"""A person's controls: pause, cooldown, maintenance, membership, and errant sets that are meant."""

from dataclasses import replace
from datetime import timedelta

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import AddedServer, Event, Hold, Maintenance, Request, Silence, Unsound
from tillerman_controller.replication.decide import chains, errant, healing, history, promotion, protection
from tillerman_controller.rules import membership
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.settings.controller import MAX_SERVERS, ServerSettings

Outcome = tuple[Situation, Event]


def _notice(kind: str, message: str, server: str | None = None) -> Event:
    return Event(kind=kind, severity="notice", message=message, server=server)


def _hold(s: Situation, by: str, reason: str, seconds: float) -> Hold:
    return Hold(by=by, reason=reason, until=s.snapshot.wall + timedelta(seconds=seconds))


def pause(s: Situation, by: str, reason: str, seconds: float) -> Outcome:
    hold = _hold(s, by, reason, seconds)
    return s.storing(pause=hold), _notice("paused", f"{by} has paused failover and repair {hold.describe()}")


def resume(s: Situation, by: str) -> Outcome:
    return s.storing(pause=None, cancelled_by=None), _notice("resumed", f"{by} has resumed failover and repair")


def silence(s: Situation, by: str, reason: str, seconds: float, pages: bool) -> Outcome:
    entry = Silence(**dict(_hold(s, by, reason, seconds)), pages=pages)
    what = "every alert" if pages else "the alerts, except pages,"
    return s.storing(silence=entry), _notice("silenced", f"{by} has silenced {what} {entry.describe()}")


def end_silence(s: Situation, by: str) -> Outcome:
    return s.storing(silence=None), _notice("silence_ended", f"{by} has ended the silence")


def clear_cooldown(s: Situation, by: str) -> Outcome:
    return s.storing(last_failover_at=None), _notice("cooldown_cleared", f"{by} has cleared the failover cooldown")


def silence_errant(s: Situation, by: str, gtids: GtidSet) -> Outcome:
    # A MariaDB GTID stands for all before it, so an earlier one would silence nothing.
    exact = [
        name for name in s.state.errant if gtids.flavor != "mariadb" or s.errant(name).in_streams_of(gtids) <= gtids
    ]
    holders = [name for name in exact if gtids and gtids <= s.errant(name)]
    if not holders:
        found = "; ".join(f"{name} has {held}" for name, held in s.state.errant.items()) or "there is none"
        raise Refused("errant_set_differs", f"no server has the errant set '{gtids}': {found}")
    message = f"{by} has acknowledged {gtids} on {', '.join(holders)}: no more alerts, and still no promotion"
    silenced = GtidSet.parse(s.state.silenced_errant) | gtids
    return s.storing(silenced_errant=str(silenced)), _notice("errant_acknowledged", message)


def _send_away(s: Situation, request: Request, entry: Maintenance) -> Situation:
    name = request.to or ""
    if name == s.state.primary:
        raise Refused("server_is_primary", f"{name} is the primary; first run `tillerman switchover {s.name}`")
    if name in (by_hand := membership.promoted_by_hand(s)):
        raise Refused("promoted_by_hand", promotion.adoption_advice(s, by_hand))
    if s.state.pause and (name in s.state.ackers or entry.phase == "removing"):
        raise Refused("paused", f"{name} cannot leave during a pause; run `tillerman resume {s.name}`")
    healing.check_can_spare(s, name, request)
    return s.storing(maintenance=s.state.maintenance | {name: entry})


def begin_maintenance(s: Situation, request: Request, reason: str, seconds: float) -> Outcome:
    entry = Maintenance(**dict(_hold(s, request.by, reason, seconds)))
    message = f"{request.by} has put {request.to} into maintenance {entry.describe()}"
    return _send_away(s, request, entry), _notice("maintenance", message, request.to)


def end_maintenance(s: Situation, by: str, name: str) -> Outcome:
    if name not in s.state.maintenance:
        raise Refused("not_in_maintenance", f"{name} is not in maintenance")
    returning = {name: s.state.maintenance[name].but(phase="returning")}
    message = f"{by} has ended the maintenance of {name}; it returns once it has caught up"
    return s.storing(maintenance=s.state.maintenance | returning), _notice("maintenance_ended", message, name)


def remove_server(s: Situation, request: Request) -> Outcome:
    if request.to in s.state.rebuilds:
        raise Refused("rebuild_in_progress", f"{request.to} is being rebuilt; cancel that first")
    entry = Maintenance(by=request.by, reason="it is being removed", until=s.snapshot.wall, phase="removing")
    return _send_away(s, request, entry), _notice("removing", f"{request.by} is removing {request.to}", request.to)


def check_new_server(s: Situation, name: str, entry: AddedServer, listed: ServerSettings | None) -> None:
    """What can be told without asking it. `listed` is the settings file's entry of that name."""
    promotion.check_may_operate(s)
    if s.is_galera:
        raise Refused("not_for_galera", f"let {name} join Galera, add it to the settings file, and reload")
    stated = entry.model_dump(exclude_defaults=True) | {"port": entry.port}
    if listed and (differing := [key for key, value in stated.items() if getattr(listed, key) != value]):
        message = f"the settings file lists {name} with another {' and '.join(differing)}, and its entry counts"
        raise Refused("server_exists", f"{message}; choose another name, or edit the file")
    for other, server in s.settings.servers.items():
        if other == name or (server.host, server.port) == (entry.host, entry.port):
            raise Refused("server_exists", f"{s.name} has that server already, as {other} at {server.address}")
    if not listed and not ((entry.replication_user or s.settings.replication_user) and s.settings.replication_password):
        message = f"an added server needs --replication-user, and the replication_password of [clusters.{s.name}]"
        raise Refused("no_replication_account", f"{message}; set those, or add it to the settings file")
    sites = sorted({server.site for server in s.settings.servers.values() if server.site})
    if not listed and bool(sites) != bool(entry.site):
        fix = f"name its site, such as {sites[0]}, with --site" if sites else "leave --site out"
        raise Refused("site_mismatch", f"every server has a site, or none has; {fix}")
    if len(s.settings.servers) >= MAX_SERVERS:
        raise Refused("too_many_servers", f"a cluster has at most {MAX_SERVERS} servers")


def plan_addition(s: Situation, name: str, status: ServerStatus, may_rebuild: bool) -> str | None:
    """Why the new server has to be rebuilt, or None if it can catch up. It was read before the primary."""
    if s.primary is None or not s.primary_is_open or history.bars_writes(s):
        raise Refused("primary_unavailable", "a server can be added only to a working primary")
    members = {other: track.last.status for other, track in s.snapshot.servers.items() if track.last}
    if clash := membership.clash_among(members | {name: status}):
        raise Refused("identity_clash", clash)
    if not status.read_only:
        raise Refused("server_writable", f"{name} is writable, so it may be in use; make it read-only first")
    before = s.state.removed_unsound.get(status.server_id, Unsound())
    if reason := "its last rebuild broke off" if before.half_rebuilt else before.other_history:
        if not may_rebuild:
            raise Refused("half_rebuilt", f"{name} cannot follow: {reason}. To erase its data, add --rebuild")
    elif foreign := errant.against_live_primary(status.received, s.primary) | _still_held(before, status):
        reason = f"it has {foreign}, which {s.state.primary} lacks"
        if not may_rebuild:
            raise Refused(
                "errant_transactions",
                f"{name} cannot follow: {reason}. To erase its data, add --rebuild",
                errant=str(foreign),
            )
    elif not status.has_received(s.primary.purged):
        reason = f"it needs {s.primary.purged - status.received}, which {s.state.primary} has purged from its binlogs"
    elif may_rebuild:
        reason = "that was asked for"
    else:
        return None
    healing.check_can_copy(s, name, status, s.primary)
    if s.state.pause:
        raise Refused("paused", f"{name} needs a rebuild, since {reason}; first run `tillerman resume {s.name}`")
    return reason


def _still_held(before: Unsound, status: ServerStatus) -> GtidSet:
    """The primary may since have given the same numbers to other transactions."""
    return GtidSet.parse(before.errant) & status.received


def add_server(s: Situation, by: str, name: str, entry: AddedServer, status: ServerStatus, to_rebuild: bool) -> Outcome:
    """It starts as one that returns from maintenance: in service once it has caught up."""
    joining = Maintenance(by=by, reason="it is being added", until=s.snapshot.wall, phase="returning")
    s = s.storing(
        added=s.state.added | {name: entry},
        removed=[other for other in s.state.removed if other != name],
        maintenance=s.state.maintenance | {name: joining},
        interrupted=s.state.interrupted | {name: True},
    )
    unsound = dict(s.state.removed_unsound)
    before = unsound.pop(status.server_id, Unsound())
    to_erase = bool(before.half_rebuilt or before.other_history or (to_rebuild and s.state.history_break))
    s = s.storing(removed_unsound=unsound, half_rebuilt=s.state.half_rebuilt + [name] * to_erase)
    s = s if to_rebuild else history.accept(s, name)
    if held := _still_held(before, status):
        s = s.storing(errant=s.state.errant | {name: str(held)}, quarantined=[*s.state.quarantined, name])
    return s, _notice("server_added", f"{by} has added {name} at {entry.host}:{entry.port}", name)


def after_rebuild(s: Situation, name: str) -> Situation:
    entry = Maintenance(by="tillerman", reason="it has been rebuilt", until=s.snapshot.wall, phase="returning")
    return history.accept(s, name).storing(
        half_rebuilt=[other for other in s.state.half_rebuilt if other != name],
        missed={other: record for other, record in s.state.missed.items() if other != name},
        maintenance={name: entry} | s.state.maintenance,
        interrupted=s.state.interrupted | {name: True},
    )


def review(s: Situation) -> tuple[Situation, list[Event]]:
    """End what has run out, and finish what was waiting for a server."""
    events = []
    if s.state.pause and s.seconds_since(s.state.pause.until) >= 0:
        s = s.storing(pause=None)
        events.append(_notice("resumed", "the pause has run out, so failover and repair are back on"))
    if s.state.silence and s.seconds_since(s.state.silence.until) >= 0:
        s = s.storing(silence=None)
        events.append(_notice("silence_ended", "the silence has run out"))
    for name in sorted(s.struck & set(s.others)):
        is_leaving = name in s.state.maintenance and s.state.maintenance[name].phase == "removing"
        if not (is_leaving or protection.rests_on(s, name)):
            reason = "it is no longer in the settings file"
            entry = Maintenance(by="tillerman", reason=reason, until=s.snapshot.wall, phase="removing", struck=True)
            s = s.storing(maintenance=s.state.maintenance | {name: entry})
            events.append(_notice("removing", f"{name} is being removed, since {reason}", name))
    maintenance = {name: entry for name, entry in s.state.maintenance.items() if name in s.others}
    for name, entry in list(maintenance.items()):
        if entry.struck and name not in s.struck:
            maintenance[name] = entry.but(phase="returning", reason="it is back in the settings file", struck=False)
            message = f"{name} is back in the settings file; it returns once it has caught up"
            events.append(_notice("maintenance_ended", message, name))
        elif entry.phase == "away" and s.seconds_since(entry.until) >= 0:
            maintenance[name] = entry.but(phase="returning")
            message = f"the maintenance of {name} has run out; it returns once it has caught up"
            events.append(_notice("maintenance_ended", message, name))
        elif entry.phase == "returning" and _has_caught_up(s, name):
            del maintenance[name]
            events.append(_notice("in_service", f"{name} has caught up, and is in service", name))
        elif entry.phase == "removing" and is_drained(s, name) and not _still_receives(s, name):
            del maintenance[name]
            s = _out_of_sight(s.storing(**_without(s, name)), name)
            events.append(_notice("server_removed", f"{name} is no longer part of the cluster", name))
    return s.storing(maintenance=maintenance), events


def is_drained(s: Situation, name: str) -> bool:
    """No proxy sends it reads, and no failover would need it."""
    reports = [sighting.report.clusters[s.name] for sighting in s.live_agents().values()]
    routed = s.state.route is not None and bool(s.state.route.readers.get(name))
    return (
        name not in s.state.ackers
        and not routed
        and not any(name in names for one in reports for names in (*one.readers.values(), one.draining))
    )


def _still_receives(s: Situation, name: str) -> bool:
    status = s.status(name)
    return s.settings.managed and bool(status and status.source and status.source.receiver != "stopped")


def _has_caught_up(s: Situation, name: str) -> bool:
    status, primary = s.settled(name), s.snapshot.servers[s.state.primary or ""].previous
    if status and (status.galera or status.group):
        return status.galera.state == "synced" if status.galera else bool(status.group and status.group.serves)
    if status is None or status.source is None or primary is None or s.primary is None or name in s.state.rebuilds:
        return False
    source, lag = status.source, s.lag_seconds(name)
    if not chains.is_in_place(s, name, status) or source.receiver != "running" or not source.applier_running:
        return False
    if not s.compares_gtids:
        return lag is not None and lag <= s.settings.max_lag
    near = status.has_applied(primary.status.executed) or (
        lag is not None and lag <= s.settings.max_lag / 2 + source.delay
    )
    return near and status.has_received(primary.status.executed)


def _out_of_sight(s: Situation, name: str) -> Situation:
    """The rest of this pass would otherwise take it for a replica in service, and make it an acker again."""
    servers = {other: server for other, server in s.settings.servers.items() if other != name}
    return replace(
        s,
        settings=s.settings.model_copy(update={"servers": servers}),
        snapshot=replace(s.snapshot, servers={other: s.snapshot.servers[other] for other in servers}),
        struck=s.struck - {name},
    )


def _without(s: Situation, name: str) -> dict[str, object]:
    state, unsound = s.state, s.state.removed_unsound
    if name in state.server_ids and s.is_quarantined(name):
        found = Unsound(half_rebuilt=name in state.half_rebuilt, errant=state.errant.get(name, ""))
        unsound = unsound | {state.server_ids[name]: found}
    return {
        "removed_unsound": dict(list(unsound.items())[-MAX_SERVERS:]),
        "added": {other: entry for other, entry in state.added.items() if other != name},
        # One that was struck from the file is a member again as soon as it is put back.
        "removed": state.removed if name in s.struck else [*state.removed, name][-MAX_SERVERS:],
        "half_rebuilt": [other for other in state.half_rebuilt if other != name],
    }
