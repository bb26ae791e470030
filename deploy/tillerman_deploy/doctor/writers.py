"""Checks of the accounts, and of whatever writes where it should not."""

from collections.abc import Iterator

from tillerman_deploy.doctor.findings import Finding, Severity, listed, set_for_good
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import Step, step
from tillerman_mysql import accounts, statements
from tillerman_mysql.accounts import Account, Grant
from tillerman_mysql.inspection import Inspection, ScheduledEvent

_LOCAL = ("localhost", "127.0.0.1", "::1")
# By whether it is the primary that lacks an account.
_HOW_TO_ADD = {
    True: "run the accounts.sql that `tillerman init` wrote, or create the account and run `doctor --fix`",
    False: "let it catch up with the primary; creating the account here would be an errant transaction",
}


def needed_grants(estate: Estate, server: Inspection) -> dict[str, list[Grant]]:
    flavor, table = server.status.flavor, estate.settings.heartbeat_table
    needed = {
        user: accounts.of_replica()
        for name in estate.settings.servers
        if (user := estate.settings.replication_account(name))
    }
    if estate.record:
        needed[estate.record.agent_user] = accounts.of_agent(flavor, table)
        needed[estate.record.heartbeat_user] = accounts.of_heartbeat(table)
    return needed | {estate.settings.user: accounts.of_controller(flavor, server.status.version, table)}


def _on(estate: Estate, name: str, *lines: str) -> Step:
    return step(
        "sql",
        name,
        *(lines if name == estate.primary or estate.is_galera else statements.unlogged(estate.servers[name], *lines)),
    )


def _primary_first(estate: Estate) -> list[tuple[str, Inspection]]:
    """What the primary has wrong too is named once, and mended through replication."""
    return sorted(estate.servers.items(), key=lambda entry: entry[0] != estate.primary)


def grants(estate: Estate) -> Iterator[Finding]:
    on_primary: set[str] = set()
    for name, server in _primary_first(estate):
        found = [finding for finding in _lacking_grants(estate, name, server) if finding.problem not in on_primary]
        on_primary |= {finding.problem for finding in found if name == estate.primary}
        yield from found


def _lacking_grants(estate: Estate, name: str, server: Inspection) -> Iterator[Finding]:
    for user, needed in needed_grants(estate, server).items():
        own = [account for account in server.accounts if account.user == user]
        if not own:
            fix = step("by_hand", name, _HOW_TO_ADD[name == estate.primary])
            yield Finding("grants", "error", name, f"there is no account {user!r}", [fix])
        for account in own:
            if missing := [grant for grant in needed if not account.has(grant)]:
                lacks = listed([f"{privilege} on {place}" for privilege, place in missing])
                fix = _on(estate, name, *accounts.give(account, missing))
                # A failover succeeds without these.
                flavor, version = server.status.flavor, server.status.version
                optional = {
                    *accounts.for_scheduled_events(flavor, version),
                    *accounts.for_rewinding(flavor),
                    *accounts.for_catching_up(flavor),
                }
                severity: Severity = "warning" if set(missing) <= optional else "error"
                yield Finding("grants", severity, name, f"{account} lacks {lacks}", [fix], safe=True)


def requires_tls(estate: Estate) -> Iterator[Finding]:
    if estate.primary is None or estate.settings.tls is not False:
        return
    primary = estate.servers[estate.primary]
    for account in primary.accounts:
        replicates = account.user in map(estate.settings.replication_account, estate.settings.servers)
        if account.requires_tls and account.user in needed_grants(estate, primary):
            if replicates and estate.settings.replication_ca:
                continue
            problem = f"{account} requires TLS. Remove tls = false from [clusters.{estate.name}], or lift that"
            yield Finding(
                "requires_tls",
                "error",
                estate.primary,
                problem,
                [_on(estate, estate.primary, statements.allow_without_tls(account))],
            )


def own_replication_accounts(estate: Estate) -> Iterator[Finding]:
    if estate.settings.durability == "lossless" and estate.settings.shares_a_replication_account:
        problem = "the servers share a replication account, so a dead acker cannot be evicted, and blocks a failover"
        yield Finding(
            "own_replication_accounts",
            "warning",
            estate.name,
            problem,
            [step("shell", "the controller", f"tillerman lossless {estate.name}")],
        )


def bypass_read_only(estate: Estate) -> Iterator[Finding]:
    connected = {user for server in estate.servers.values() for user in server.connected_users}
    on_primary: set[str] = set()
    for name, server in _primary_first(estate):
        bypass = accounts.BYPASS_READ_ONLY[server.status.flavor]
        for account in server.accounts:
            # Every server has a local root.
            is_idle = account.host in _LOCAL and account.user not in connected
            is_expected = account.user in (estate.settings.user, estate.admin) or str(account) in on_primary
            if account.can_log_in and not (is_idle or is_expected) and any(map(account.has, bypass)):
                problem = (
                    f"{account} writes through read_only, so it can make errant transactions. Unless it is a person's"
                )
                yield Finding(
                    "bypass_read_only",
                    "warning",
                    name,
                    f"{problem}, revoke that",
                    [_on(estate, name, *_revocations(account, bypass))],
                )
                on_primary |= {str(account)} if name == estate.primary else set()


def _revocations(account: Account, bypass: list[Grant]) -> list[str]:
    roles = [accounts.take_role(account, role) for role in account.roles if any(map(role.has, bypass))]
    return [*accounts.take(account, [grant for grant in bypass if grant in account.grants]), *roles]


def non_innodb(estate: Estate) -> Iterator[Finding]:
    on_primary: list[tuple[str, str, str]] = []
    for name, server in _primary_first(estate):
        found = [table for table in server.tables_not_innodb if table not in on_primary]
        # Galera has no errant check for such a GTID to fail.
        in_memory = [table for table in found if table[2] == "MEMORY" and not estate.is_galera]
        others = [table for table in found if table not in in_memory]
        kinds: list[tuple[str, Severity, list[tuple[str, str, str]], str]] = [
            ("memory_tables", "error", in_memory, "a restart empties a MEMORY table under an errant GTID"),
            ("non_innodb", "warning", others, "outside InnoDB a crash can lose a write"),
        ]
        for check, severity, tables, harm in kinds:
            if tables:
                named = listed([f"{schema}.{table} ({engine})" for schema, table, engine in tables])
                fix = _on(estate, name, *(statements.to_innodb(schema, table) for schema, table, _ in tables))
                yield Finding(check, severity, name, f"{named}: {harm}. The ALTER blocks writes while it runs", [fix])
        on_primary = server.tables_not_innodb if name == estate.primary else on_primary


def scheduled_events(estate: Estate) -> Iterator[Finding]:
    running = {
        name: inspection.enabled_events
        for name, inspection in estate.servers.items()
        if inspection.value("event_scheduler") == "ON"
    }
    of_the_primary = running.get(estate.primary or "") if not estate.is_galera else None
    for name, server in estate.servers.items():
        if name != estate.primary and (events := running.get(name)):
            problem = f"{_names(events)} runs on a replica, and can make errant transactions"
            fix = [_on(estate, name, *map(statements.disable_event_on_replica, events))]
            yield Finding("scheduled_events", "warning", name, problem, fix)
        elif of_the_primary and name not in running and not server.is_mysql:
            problem = f"its event scheduler is off, so {_names(of_the_primary)} would not run after a promotion"
            yield Finding(
                "scheduled_events", "warning", name, problem, set_for_good(name, server, "event_scheduler", "ON")
            )
        elif name == estate.primary and not server.is_mysql and (events := _unstoppable(server, of_the_primary or [])):
            problem = (
                f"the definer of {_names(events)} writes through read_only. After a crash it may run there once more "
                "before it is disabled, and that server is then quarantined"
            )
            advice = step("by_hand", name, "ALTER DEFINER = an account without READ_ONLY ADMIN, for each such event")
            yield Finding("scheduled_events", "warning", name, problem, [advice])


def _unstoppable(server: Inspection, events: list[ScheduledEvent]) -> list[ScheduledEvent]:
    bypass = accounts.BYPASS_READ_ONLY["mariadb"]
    privileged = {
        f"{account.user}@{account.host or ''}" for account in server.accounts if any(map(account.has, bypass))
    }
    return [event for event in events if event.definer in privileged]


def _names(events: list[ScheduledEvent]) -> str:
    return listed([f"{event.schema}.{event.name}" for event in events])


CHECKS = (grants, requires_tls, own_replication_accounts, bypass_read_only, non_innodb, scheduled_events)
