"""Checks of who replicates from whom, and of what they have."""

from collections.abc import Iterator

from tillerman_core.recognition import NAMES
from tillerman_deploy.doctor.findings import Finding, listed
from tillerman_deploy.estate import Estate, TooOld
from tillerman_deploy.steps import step
from tillerman_mysql import statements
from tillerman_mysql.connection import TLS_FAILED


def reachable(estate: Estate) -> Iterator[Finding]:
    for name, error in estate.failures.items():
        if error.number == TLS_FAILED:
            continue
        check, advice = "reachable", "start it, or correct its host and port in the settings"
        if isinstance(error, TooOld):
            check, advice = "version", error.fix
        elif error.rejects_queries:
            advice = "it rejects queries: undo wsrep_reject_queries in a session that is still open, or restart it"
        elif error.answered:
            advice = f"give {estate.admin!r} every privilege, or choose another --admin-user"
        yield Finding(check, "error", name, f"it cannot be checked: {error}", [step("by_hand", name, advice)])


def one_primary(estate: Estate) -> Iterator[Finding]:
    if estate.primary is None and not estate.failures:
        found = (
            f"{listed(estate.writable_roots)} are all writable" if estate.writable_roots else "no source is writable"
        )
        fix = step("by_hand", estate.name, "make exactly one server writable, and let the others replicate from it")
        yield Finding("one_primary", "error", estate.name, found, [fix])


def circular_replication(estate: Estate) -> Iterator[Finding]:
    if estate.primary and (source := estate.source_of(estate.primary)):
        problem = f"the primary replicates from {source}, so the controller does not take it as the primary"
        yield Finding(
            "circular_replication",
            "error",
            estate.primary,
            problem,
            [
                step(
                    "sql",
                    estate.primary,
                    *statements.on_channel(estate.servers[estate.primary], *statements.FORGET_SOURCE),
                )
            ],
        )


def writable_replica(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.replicas.items():
        if not server.status.read_only and estate.primary:
            fix = step("sql", name, statements.set_variable(server, "read_only", "ON"))
            yield Finding("writable_replica", "error", name, "a client can write to this replica", [fix])


def direct_replica(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.replicas.items():
        if estate.primary and (source := estate.source_of(name)) not in (
            estate.primary,
            estate.settings.servers[name].source,
        ):
            address = estate.settings.servers[estate.primary].replication_address
            # A change of host resets the heartbeat.
            beat = round(estate.settings.failure_timeout / 5, 3)
            move = statements.change_source(
                server, {"HOST": address.host, "PORT": address.port, "HEARTBEAT_PERIOD": beat}
            )
            fix = step("sql", name, *move)
            problem = f"it replicates from {source}; in manual or auto mode it is moved to the primary"
            problem += f'. To keep the chain, give it source = "{source}"'
            yield Finding("direct_replica", "warning", name, problem, [fix])


def unlisted_replica(estate: Estate) -> Iterator[Finding]:
    for name, ids in estate.unlisted_followers().items() if not estate.failures else ():
        fix = step(
            "by_hand",
            "the controller",
            f"unless it only consumes the binlog, add it to [clusters.{estate.name}.servers]",
        )
        problem = f"server id {listed(ids)} replicates from it and is not in the file, so it is left alone"
        yield Finding("unlisted_replica", "warning", name, problem, [fix])


def errant(estate: Estate) -> Iterator[Finding]:
    if estate.primary is None:
        return
    primary = estate.servers[estate.primary].status
    for name, server in estate.servers.items():
        fed = {origin for channel in server.status.other_channels for origin in estate.origins_of(channel)}
        own = server.status.executed.without_origins(fed)
        if name != estate.primary and (gtids := own - (primary.executed | primary.in_flight)):
            commands = (f"tillerman errant {action} {estate.name} {name}" for action in ("show", "repair"))
            problem = f"it has {gtids}, which the primary lacks, so it is never promoted. The repair needs manual mode"
            yield Finding("errant", "warning", name, problem, [step("shell", "the controller", *commands)])


def not_managed(estate: Estate) -> Iterator[Finding]:
    if estate.foreign is None:
        return
    kind, evidence = estate.foreign
    problem = f"it is {NAMES[kind]} ({evidence}), which tillerman only observes or follows"
    if kind == "galera":
        fix = step("by_hand", "the controller", f'set topology = "galera" in [clusters.{estate.name}]')
        yield Finding("not_managed", "error", estate.name, problem, [fix])
    else:
        fix = step("by_hand", "the controller", f'keep [clusters.{estate.name}] at mode = "observe" or "follow"')
        yield Finding("not_managed", "error" if estate.settings.managed else "note", estate.name, problem, [fix])


def sites(estate: Estate) -> Iterator[Finding]:
    servers = estate.settings.servers
    for site in sorted({server.site for server in servers.values() if server.site}):
        able = [
            name
            for name, server in servers.items()
            if server.priority != "never"
            and server.source is None
            and server.site in (site, *estate.settings.failover_sites)
        ]
        if len(able) == 1 and servers[able[0]].site == site and (estate.is_galera or able[0] == estate.primary):
            fix = step("by_hand", "the controller", f"add a server in {site}, or name another site in failover_sites")
            problem = f"it is the only candidate in site {site}, so as the primary it is not replaced unasked"
            yield Finding("sites", "warning", able[0], problem, [fix])


CHECKS = (
    reachable,
    one_primary,
    circular_replication,
    writable_replica,
    direct_replica,
    unlisted_replica,
    errant,
    sites,
)
