"""Checks of pt-heartbeat."""

from collections.abc import Iterator

from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step
from tillerman_mysql import accounts, statements
from tillerman_mysql.inspection import Inspection

# With these, pt-heartbeat runs statements that MySQL 8.4 lacks.
_STOCK_COLUMNS = ("file", "position", "relay_master_log_file", "exec_master_log_pos")
_SETTINGS = "/etc/tillerman/heartbeat.conf"
START = "systemctl enable --now tillerman-heartbeat"


def table(estate: Estate) -> Iterator[Finding]:
    if estate.primary is None:
        return
    name, primary = estate.settings.heartbeat_table, estate.servers[estate.primary]
    columns = primary.heartbeat_tables.get(name)
    if columns is None:
        fix = step("sql", estate.primary, *statements.create_heartbeat_table(name))
        yield Finding("heartbeat_table", "error", estate.primary, f"there is no table {name} of pt-heartbeat's", [fix])
    elif primary.is_mysql and (stock := [column for column in _STOCK_COLUMNS if column in columns]):
        problem = f"pt-heartbeat dies on MySQL 8.4 or later while {name} has its stock columns. Restart it afterwards"
        fix = step("sql", estate.primary, statements.drop_columns(name, stock))
        yield Finding("heartbeat_table", "warning", estate.primary, problem, [fix])


def writer(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        if (estate.settings.servers[name].priority != "never" or name == estate.primary) and not _has_harmless_writer(
            estate, server
        ):
            problem = (
                "no pt-heartbeat is connected under an account of its own that read_only stops. "
                "Without one, a promotion ends the beats, or makes them errant"
            )
            fix = [step("shell", name, START), step("by_hand", name, "then stop any other pt-heartbeat")]
            yield Finding("heartbeat_writer", "error", name, problem, fix)


def _has_harmless_writer(estate: Estate, server: Inspection) -> bool:
    bypass = accounts.BYPASS_READ_ONLY[server.status.flavor]
    return any(
        account.user in server.connected_users
        and account.has(("INSERT", estate.settings.heartbeat_table))
        and not any(map(account.has, [*bypass, ("INSERT", accounts.EVERYTHING)]))
        for account in server.accounts
    )


def interval(estate: Estate) -> Iterator[Finding]:
    if estate.primary is None or estate.settings.heartbeat_table not in estate.servers[estate.primary].heartbeat_tables:
        return
    limit = min(group.max_lag for group in estate.settings.groups().values())
    if estate.beat_interval is None or estate.beat_interval > limit * 0.55:
        found = "no beat came" if estate.beat_interval is None else f"it beats every {estate.beat_interval:.1f} s"
        advice = f"run pt-heartbeat with --interval {limit / 2:g} or less; for tillerman-heartbeat, in {_SETTINGS}"
        fix = step("by_hand", estate.primary, advice)
        yield Finding(
            "heartbeat_interval",
            "warning",
            estate.primary,
            f"{found}, and a max_lag of {limit:g} s needs two beats",
            [fix],
        )


CHECKS = (table, writer, interval)
