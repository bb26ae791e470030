"""The way from how a cluster's servers are to how they were found, with today's primary."""

from collections.abc import Iterator, Mapping

from tillerman_core.errors import Refused
from tillerman_core.observation import STOP_USER
from tillerman_core.settings.agent import AgentSettings
from tillerman_deploy import appliers, files
from tillerman_deploy.estate import Estate
from tillerman_deploy.record import FoundServer, Record
from tillerman_deploy.steps import HIDDEN, Step, step
from tillerman_mysql import accounts, statements
from tillerman_mysql.inspection import READ_ONLY, SEMI_SYNC_ROLES, SEMI_SYNC_TERMS, Inspection

# What `doctor` may have had a person put into an option file.
_ADVISED = (
    "sync_binlog",
    "innodb_flush_log_at_trx_commit",
    "log_replica_updates",
    "binlog_expire_logs_seconds",
    "replica_net_timeout",
    appliers.MODE,
    appliers.THREADS,
)


def check(estate: Estate, kept: Record, is_for_real: bool) -> None:
    for name, error in estate.failures.items():
        message = f"{name} cannot be put back: {error}. Start it, or take it out of the file"
        for other, server in estate.servers.items():
            if server.status.semi_sync.waiting_commits:
                message += (
                    f". To let the commits on {other} go on, run SET GLOBAL {server.status.semi_sync.source_switch} = 0"
                )
        raise Refused("server_unreachable", message)
    if estate.primary is None:
        raise Refused("no_primary", "make exactly one server writable first")
    for name, ids in estate.unlisted_followers().items():
        users = {thread.user for thread in estate.servers[name].threads if thread.command.startswith("Binlog Dump")}
        if users & set(kept.users) - {
            inspection.channel.user for inspection in estate.servers.values() if inspection.channel
        }:
            message = f"server id {ids[0]} replicates from {name} and would lose its account; add it to the file first"
            raise Refused("unlisted_replica", message)
    for user, daemon in ((estate.settings.user, "the controller"), (kept.agent_user, "the agents")):
        if is_for_real and any(user in inspection.connected_users for inspection in estate.servers.values()):
            message = f"{user!r} is still connected. Run `tillerman release` on each proxy host, and then stop {daemon}"
            raise Refused("still_running", message)


def plan(estate: Estate, kept: Record, replication_password: str) -> list[Step]:
    """The primary stops waiting before any replica stops acknowledging, and the accounts go last."""
    assert estate.primary is not None
    names = sorted(estate.servers, key=lambda name: name != estate.primary)
    steps = [step("sql", name, *_variables(estate, kept, name)) for name in names]
    steps += [planned for name in names for planned in _appliers(estate, kept, name)]
    steps += [_channel(estate, kept, name, replication_password) for name in estate.replicas]
    for name, server in estate.servers.items():
        if server.status.has_disarmed_channel:
            steps.append(step("sql", name, *statements.on_channel(server, "STOP REPLICA", "RESET REPLICA ALL")))
    steps += [step("sql", name, *_plugins(estate.servers[name], _own(kept, name))) for name in reversed(names)]
    for name, server in estate.replicas.items():
        if server.value("super_read_only") == "ON" and _is_off(_in_this_role(estate, kept, name), "super_read_only"):
            steps.append(step("sql", name, statements.set_variable(server, "super_read_only", "OFF")))
    steps.append(step("sql", estate.primary, *_objects(estate.servers[estate.primary], kept)))
    return [planned for planned in [*steps, *_by_hand(estate, kept)] if planned.lines]


def _own(kept: Record, name: str) -> FoundServer:
    return kept.servers.get(name) or kept.a_replica()


def _in_this_role(estate: Estate, kept: Record, name: str) -> FoundServer:
    if name == estate.primary:
        return kept.servers[kept.primary]
    # The two have changed places, so that as many acknowledge as before.
    return _own(kept, (estate.primary or "") if name == kept.primary else name)


def _variables(estate: Estate, kept: Record, name: str) -> Iterator[str]:
    server, own, role = estate.servers[name], _own(kept, name), _in_this_role(estate, kept, name)
    wanted = {key: role.variables[key].value if key in role.variables else "OFF" for key in SEMI_SYNC_ROLES}
    fixed = [key for key in kept.fixed.get(name, ()) if key not in (*SEMI_SYNC_ROLES, *READ_ONLY, *appliers.VARIABLES)]
    wanted |= {key: own.variables[key].value for key in (*SEMI_SYNC_TERMS, *fixed) if key in own.variables}
    for key, value in wanted.items():
        if server.value(key) not in (value, None):
            yield statements.set_variable(server, key, value)
    # A former primary goes on booting read-only, as a replica should.
    at_boot = {*kept.fixed.get(name, ()), *(READ_ONLY if name == estate.primary or name != kept.primary else ())}
    for key in sorted(at_boot & server.variables.keys()):
        found = (role if key in READ_ONLY and name == estate.primary else own).variables.get(key)
        before = found.persisted if found else None
        if before != server.variables[key].persisted:
            assign = appliers.assignment if key in appliers.VARIABLES else statements.set_variable
            restore = assign(server, key, before or "", "PERSIST_ONLY")
            yield restore if before else statements.forget_persisted(server, key)


def _appliers(estate: Estate, kept: Record, name: str) -> Iterator[Step]:
    server, own = estate.servers[name], _own(kept, name).variables
    fixed = [key for key in reversed(appliers.VARIABLES) if key in kept.fixed.get(name, ()) and key in own]
    values = {key: own[key].value for key in fixed if server.value(key) not in (own[key].value, None)}
    if values and (obstacle := appliers.obstacle(estate, name, values)):
        names = " and ".join(server.variables[key].name for key in values)
        yield step("by_hand", name, f"to put {names} back, {obstacle}; then run release again")
    elif values:
        yield appliers.change(name, server, values)


def _channel(estate: Estate, kept: Record, name: str, password: str) -> Step:
    server, role = estate.servers[name], _in_this_role(estate, kept, name)
    now, before = server.channel, role.channel or kept.a_replica().channel
    assert now and before
    changes: dict[str, str | float] = {
        key: value
        for key, value, present in (
            ("HEARTBEAT_PERIOD", before.heartbeat_period, now.heartbeat_period),
            ("CONNECT_RETRY", before.connect_retry, now.connect_retry),
            ("RETRY_COUNT", before.retry_count, now.retry_count),
        )
        if value is not None and value != present
    }
    stops_acknowledging = server.status.semi_sync.replica_active and _is_off(role, SEMI_SYNC_ROLES[1])

    def lines(secret: str) -> tuple[str, ...]:
        login: Mapping[str, str] = {"USER": kept.replication_user, "PASSWORD": secret} if now.user in kept.users else {}
        if not (changes or login):
            return tuple(statements.on_channel(server, *statements.RESTART_RECEIVER)) if stops_acknowledging else ()
        return tuple(statements.change_source(server, {**login, **changes}))

    return Step("sql", name, lines(HIDDEN), lines(password))


def _is_off(found: FoundServer, key: str) -> bool:
    return key not in found.variables or found.variables[key].value == "OFF"


def _plugins(server: Inspection, found: FoundServer) -> list[str]:
    added = sorted(server.plugins & statements.PLUGINS.keys() - set(found.plugins)) if server.is_mysql else []
    if not added:
        return []
    return statements.unlogged(server, *map(statements.uninstall_plugin, added))


def _objects(primary: Inspection, kept: Record) -> Iterator[str]:
    if kept.monitor_grant:
        user, grant = kept.monitor_grant[0], ("SELECT", kept.monitor_grant[1])
        for account in (found for found in primary.accounts if found.user == user and grant in found.grants):
            yield from accounts.take(account, [grant])
    ours = [name for kind, name in kept.objects if kind != "DATABASE" and name in primary.heartbeat_tables]
    yield from (statements.drop(kind, name) for kind, name in kept.objects if name in ours)
    for name in (name for kind, name in kept.objects if kind == "DATABASE" and name in primary.schemas):
        # Someone may have put tables of their own beside the heartbeat.
        if name == "tillerman" or primary.schemas[name] == sum(own.startswith(f"{name}.") for own in ours):
            yield statements.drop("DATABASE", name)
    yield from (statements.drop_user(found) for found in primary.accounts if found.user in kept.users)


def _by_hand(estate: Estate, kept: Record) -> Iterator[Step]:
    if estate.primary and not kept.servers[kept.primary].boots_read_only:
        yield step(
            "by_hand", estate.primary, "FIRST make it boot writable, as below: nothing else opens it after a restart"
        )
        yield step(
            "options",
            estate.primary,
            *(f"{key} = OFF" for key in READ_ONLY if key in estate.servers[estate.primary].variables),
        )
    for name, server in estate.servers.items():
        own = _own(kept, name).variables
        undone = kept.fixed.get(name, ()) if server.is_mysql else ()
        changed = [
            own[key] for key in _ADVISED if key in own and key not in undone and server.value(key) != own[key].value
        ]
        if before := [f"{variable.name} = {variable.value}" for variable in changed]:
            yield step("options", name, "# Optional: as it was found. Today's values are safer.", *before)
    if STOP_USER in kept.users and (seen := next(iter(estate.servers.values()), None)):
        removal = f"rm -f {' '.join(files.installed_for_stopping(seen.status.flavor))}"
        yield step("shell", ", ".join(estate.servers), removal, "systemctl daemon-reload")
    if beating := [
        name for name, inspection in estate.servers.items() if kept.heartbeat_user in inspection.connected_users
    ]:
        yield step("shell", ", ".join(beating), "systemctl disable --now tillerman-heartbeat")
        yield step("by_hand", estate.primary or "", "start your own pt-heartbeat again, if you had one")


def left_on_a_host(settings: AgentSettings, is_last_cluster: bool) -> list[Step]:
    lines = []
    if settings.maxscale:
        lines.append("link every server to its monitor and services again, and clear its drain and maintenance")
        lines.append("set max_replication_lag on the services as you had it")
    if settings.haproxy:
        lines.append("take `disabled` off today's writer and the readers in haproxy.cfg, before HAProxy next reloads")
    if not is_last_cluster:
        return [step("by_hand", settings.name, *lines, "take the cluster out of the agent's settings, and reload it")]
    if settings.keepalived:
        lines.append("if keepalived.conf still includes tillerman.conf, change it back in the manual's order")
    stop = step("shell", settings.name, "systemctl disable --now tillerman-agent")
    return [step("by_hand", settings.name, *lines), stop] if lines else [stop]
