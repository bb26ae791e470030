"""Checks of how a server replicates, and of what it can pass on."""

from collections.abc import Iterator

from tillerman_core.observation import ServerStatus
from tillerman_deploy.doctor.findings import Finding, set_for_good
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step
from tillerman_mysql import statements

DAY = 86400
_STAGES = ("OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON")
FIXES_THAT_DISCARD_THE_RELAY_LOG = ("replication_heartbeat", "replication_retries")
_LONGEST_RETRY_PAUSE = 10


def gtid_mode(estate: Estate) -> Iterator[Finding]:
    modes = {
        name: _STAGES.index(mode) for name, server in estate.servers.items() if (mode := server.value("gtid_mode"))
    }
    behind = [name for name, mode in modes.items() if _STAGES[mode] != "ON"]
    if not behind:
        return
    fix = []
    for stage, statement in enumerate(statements.GTID_MODE_STAGES):
        if _STAGES[stage] == "ON":
            advice = "wait until Ongoing_anonymous_transaction_count is 0, and each replica has applied all until then"
            fix.append(step("by_hand", "every server", advice))
        fix += [step("sql", name, statement) for name in behind if modes[name] < stage or stage == 0]
    yield Finding("gtid_mode", "error", ", ".join(behind), "transactions have no GTID", fix)


def auto_position(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.replicas.items():
        if server.status.source and not server.status.source.uses_gtids:
            option: dict[str, str | float] = {"AUTO_POSITION": 1} if server.is_mysql else {"USE_GTID": "slave_pos"}
            problem = (
                "it does not find its place by the GTIDs that it has replicated, so it cannot follow a new primary"
            )
            yield Finding(
                "auto_position", "error", name, problem, [step("sql", name, *statements.change_source(server, option))]
            )


def logs_updates(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        if off := [variable for variable in ("log_bin", "log_replica_updates") if server.value(variable) != "ON"]:
            lines = (
                f"{server.variables[variable].name} = {'binlog' if variable == 'log_bin' else 'ON'}" for variable in off
            )
            problem = "it does not log what it replicates, so as a replica it can be neither an acker nor promoted"
            yield Finding(
                "logs_updates", "error", name, problem, [step("options", name, *lines), step("restart", name)]
            )


def binlog_retention(estate: Estate) -> Iterator[Finding]:
    variable = "binlog_expire_logs_seconds"
    for name, server in estate.servers.items():
        if 0 < (seconds := int(server.value(variable) or 0)) < DAY:
            problem = (
                f"binlogs are kept for {seconds} s, and a server that is away for longer needs a rebuild. "
                "See that the disk has room for more"
            )
            yield Finding("binlog_retention", "warning", name, problem, set_for_good(name, server, variable, str(DAY)))


def full_row_events(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items() if estate.settings.rejoin == "rewind" else ():
        for variable, wanted in (("binlog_format", "ROW"), ("binlog_row_image", "FULL")):
            if (found := server.value(variable)) != wanted:
                problem = (
                    f"with {variable} = {found} its binlogs lack the old rows, so it cannot be rewound, and a crash "
                    "as the primary may cost a rebuild. Open connections keep the old value"
                )
                fix = set_for_good(name, server, variable, wanted)
                # MySQL refuses that change while an applier runs.
                if server.is_mysql and variable == "binlog_format" and server.status.source:
                    stop, start = (step("sql", name, f"{verb} REPLICA SQL_THREAD") for verb in ("STOP", "START"))
                    fix = [stop, *fix, *[start] * server.status.source.applier_running]
                yield Finding(variable, "warning", name, problem, fix)


def can_fetch_again(status: ServerStatus) -> bool:
    """Whether a fix may discard its relay log. With its source gone, that may hold the only copy of a write."""
    source = status.source
    return source is not None and source.receiver == "running" and source.applier_running and not source.delay


def heartbeat_and_retries(estate: Estate) -> Iterator[Finding]:
    timeout = estate.settings.failure_timeout
    for name, server in estate.replicas.items():
        channel, safe = server.channel, can_fetch_again(server.status)
        assert channel
        beat = {} if 0 < channel.heartbeat_period <= timeout / 4 else {"HEARTBEAT_PERIOD": round(timeout / 5, 3)}
        if beat:
            change = statements.change_source(server, beat)
            problem = f"with a replication heartbeat of {channel.heartbeat_period:g} s, a dead primary looks idle"
            yield Finding("replication_heartbeat", "warning", name, problem, [step("sql", name, *change)], safe)
        gives_up = channel.retry_count and channel.retry_count * channel.connect_retry < DAY
        if gives_up or channel.connect_retry > _LONGEST_RETRY_PAUSE:
            wanted = {"CONNECT_RETRY": 1} | ({"RETRY_COUNT": 30 * DAY} if channel.retry_count else {})
            problem = f"it tries to reconnect every {channel.connect_retry} s"
            problem += f", and gives up after {channel.retry_count} tries" if gives_up else ""
            change = statements.change_source(server, {**beat, **wanted})
            yield Finding("replication_retries", "warning", name, problem, [step("sql", name, *change)], safe)


def net_timeout(estate: Estate) -> Iterator[Finding]:
    variable, least = "replica_net_timeout", 2 * estate.settings.failure_timeout
    for name, server in estate.servers.items():
        if (seconds := int(server.value(variable) or 0)) < least:
            problem = f"it gives a silent source up after {seconds} s, and a failover then takes 2 s longer"
            fix = set_for_good(name, server, variable, str(max(60, round(least + 1))))
            yield Finding("net_timeout", "warning", name, problem, fix, safe=True, variables=(variable,))


def filters(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        for option, value in server.filters.items() if estate.settings.servers[name].priority != "never" else ():
            fix = [step("by_hand", name, f"take {option} out of its option file")]
            is_logs = option.startswith("binlog")
            fix.append(
                step("restart", name) if is_logs else step("sql", name, *statements.clear_filter(server, option))
            )
            fix.append(
                step("by_hand", "the controller", f'rebuild what has missed rows, or give {name} priority = "never"')
            )
            effect = "its replicas would lack those writes" if is_logs else "it is neither an acker nor promoted"
            yield Finding(
                "filters", "error" if is_logs else "warning", name, f"it has {option} = {value[:200]}, so {effect}", fix
            )


CHECKS = (
    gtid_mode,
    auto_position,
    logs_updates,
    binlog_retention,
    full_row_events,
    heartbeat_and_retries,
    net_timeout,
    filters,
)
