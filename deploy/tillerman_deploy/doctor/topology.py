"""Checks of who replicates from whom, and of what they have."""

from collections.abc import Iterator

from tillerman_core.recognition import NAMES
from tillerman_deploy.doctor.findings import Finding, listed
from tillerman_deploy.estate import Estate, TooOld
from tillerman_deploy.steps import step
from tillerman_mysql import statements
from tillerman_mysql.connection import TLS_FAILED


def reachable(e: Estate) -> Iterator[Finding]:
    for name, error in e.failures.items():
        if error.number == TLS_FAILED:
            continue
        check, advice = "reachable", "start it, or correct its host and port in the settings"
        if isinstance(error, TooOld):
            check, advice = "version", error.fix
        elif error.rejects_queries:
            advice = "it rejects queries: undo wsrep_reject_queries in a session that is still open, or restart it"
        elif error.answered:
            advice = f"give {e.admin!r} every privilege, or choose another --admin-user"
        yield Finding(check, "error", name, f"it cannot be checked: {error}", [step("by_hand", name, advice)])


def one_primary(e: Estate) -> Iterator[Finding]:
    if e.primary is None and not e.failures:
        found = f"{listed(e.writable_roots)} are all writable" if e.writable_roots else "no source is writable"
        fix = step("by_hand", e.name, "make exactly one server writable, and let the others replicate from it")
        yield Finding("one_primary", "error", e.name, found, [fix])


def circular_replication(e: Estate) -> Iterator[Finding]:
    if e.primary and (source := e.source_of(e.primary)):
        problem = f"the primary replicates from {source}, so the controller does not take it as the primary"
        yield Finding(
            "circular_replication",
            "error",
            e.primary,
            problem,
            [step("sql", e.primary, *statements.on_channel(e.servers[e.primary], *statements.FORGET_SOURCE))],
        )


def writable_replica(e: Estate) -> Iterator[Finding]:
    for name, server in e.replicas.items():
        if not server.status.read_only and e.primary:
            fix = step("sql", name, statements.set_variable(server, "read_only", "ON"))
            yield Finding("writable_replica", "error", name, "a client can write to this replica", [fix])


def direct_replica(e: Estate) -> Iterator[Finding]:
    for name, server in e.replicas.items():
        if e.primary and (source := e.source_of(name)) not in (e.primary, e.settings.servers[name].source):
            address = e.settings.servers[e.primary].replication_address
            # A change of host resets the heartbeat.
            beat = round(e.settings.failure_timeout / 5, 3)
            move = statements.change_source(
                server, {"HOST": address.host, "PORT": address.port, "HEARTBEAT_PERIOD": beat}
            )
            fix = step("sql", name, *move)
            problem = f"it replicates from {source}; in manual or auto mode it is moved to the primary"
            problem += f'. To keep the chain, give it source = "{source}"'
            yield Finding("direct_replica", "warning", name, problem, [fix])


def unlisted_replica(e: Estate) -> Iterator[Finding]:
    for name, ids in e.unlisted_followers().items() if not e.failures else ():
        fix = step(
            "by_hand", "the controller", f"unless it only consumes the binlog, add it to [clusters.{e.name}.servers]"
        )
        problem = f"server id {listed(ids)} replicates from it and is not in the file, so it is left alone"
        yield Finding("unlisted_replica", "warning", name, problem, [fix])


def errant(e: Estate) -> Iterator[Finding]:
    if e.primary is None:
        return
    primary = e.servers[e.primary].status
    for name, server in e.servers.items():
        fed = {origin for one in server.status.other_channels for origin in e.origins_of(one)}
        own = server.status.executed.without_origins(fed)
        if name != e.primary and (gtids := own - (primary.executed | primary.in_flight)):
            commands = (f"tillerman errant {action} {e.name} {name}" for action in ("show", "repair"))
            problem = f"it has {gtids}, which the primary lacks, so it is never promoted. The repair needs manual mode"
            yield Finding("errant", "warning", name, problem, [step("shell", "the controller", *commands)])


def not_managed(e: Estate) -> Iterator[Finding]:
    if e.foreign is None:
        return
    kind, evidence = e.foreign
    problem = f"it is {NAMES[kind]} ({evidence}), which tillerman only observes or follows"
    if kind == "galera":
        fix = step("by_hand", "the controller", f'set topology = "galera" in [clusters.{e.name}]')
        yield Finding("not_managed", "error", e.name, problem, [fix])
    else:
        fix = step("by_hand", "the controller", f'keep [clusters.{e.name}] at mode = "observe" or "follow"')
        yield Finding("not_managed", "error" if e.settings.managed else "note", e.name, problem, [fix])


def sites(e: Estate) -> Iterator[Finding]:
    servers = e.settings.servers
    for site in sorted({one.site for one in servers.values() if one.site}):
        able = [
            name
            for name, one in servers.items()
            if one.priority != "never" and one.source is None and one.site in (site, *e.settings.failover_sites)
        ]
        if len(able) == 1 and servers[able[0]].site == site and (e.is_galera or able[0] == e.primary):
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
