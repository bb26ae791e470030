"""The statements that `doctor`, `lossless` and `release` show to a person, and then run."""

import re
from collections.abc import Mapping, Sequence

from tillerman_mysql import scheduler
from tillerman_mysql.accounts import Account
from tillerman_mysql.connection import identifier, quote, table_name
from tillerman_mysql.dialect import for_channel
from tillerman_mysql.inspection import Inspection, ScheduledEvent

# Each plugin's library, without the file extension.
PLUGINS = {
    "rpl_semi_sync_source": "semisync_source",
    "rpl_semi_sync_replica": "semisync_replica",
    "rpl_semi_sync_master": "semisync_master",
    "rpl_semi_sync_slave": "semisync_slave",
    "clone": "mysql_clone",
}
# Each stage is to be run on every server before the next.
GTID_MODE_STAGES = (
    "SET PERSIST enforce_gtid_consistency = ON",
    "SET PERSIST gtid_mode = OFF_PERMISSIVE",
    "SET PERSIST gtid_mode = ON_PERMISSIVE",
    "SET PERSIST gtid_mode = ON",
)
FORGET_SOURCE = ("STOP REPLICA", "RESET REPLICA ALL")
RESTART_RECEIVER = ("STOP REPLICA IO_THREAD", "START REPLICA IO_THREAD")


def on_channel(server: Inspection, *statements: str) -> list[str]:
    """Add FOR CHANNEL for tillerman's channel, unless that is the default channel and the server has no other."""
    status = server.status
    return [
        f"{statement} {for_channel(status.channel)}" if status.channel or status.other_channels else statement
        for statement in statements
    ]


def set_variable(server: Inspection, name: str, value: str, scope: str = "GLOBAL") -> str:
    word = value if re.fullmatch(r"\w+", value) else quote(value)
    return f"SET {scope} {server.variables[name].name} = {word}"


def forget_persisted(server: Inspection, name: str) -> str:
    return f"RESET PERSIST IF EXISTS {server.variables[name].name}"


def unlogged(server: Inspection, *statements: str) -> list[str]:
    """Wrap the statements so that they stay out of the binlog and take no GTID, lifting super_read_only if set."""
    inner = ["SET sql_log_bin = 0", *statements, "SET sql_log_bin = 1"]
    if server.value("super_read_only") != "ON":
        return inner
    return ["SET GLOBAL super_read_only = OFF", *inner, "SET GLOBAL super_read_only = ON"]


def change_source(server: Inspection, options: Mapping[str, str | float]) -> list[str]:
    """Statements that change channel options, named without SOURCE_ or MASTER_. Running threads are restarted."""
    source = server.status.source
    assert source is not None
    prefix, change = ("SOURCE", "CHANGE REPLICATION SOURCE TO") if server.is_mysql else ("MASTER", "CHANGE MASTER TO")
    # A change of another option can put the heartbeat back to its default.
    options = {"HEARTBEAT_PERIOD": source.heartbeat_period, **options}
    values = (
        f"{prefix}_{key} = {quote(value) if isinstance(value, str) and key != 'USE_GTID' else value}"
        for key, value in options.items()
    )
    receiver = ["START REPLICA IO_THREAD"] * (source.receiver != "stopped")
    if server.is_mysql and "AUTO_POSITION" not in options:
        return on_channel(server, "STOP REPLICA IO_THREAD", f"{change} {', '.join(values)}", *receiver)
    applier = ["START REPLICA SQL_THREAD"] * source.applier_running
    start = ["START REPLICA"] if receiver and applier else receiver + applier
    return on_channel(server, "STOP REPLICA", f"{change} {', '.join(values)}", *start)


def install_plugin(name: str) -> str:
    return f"INSTALL PLUGIN {name} SONAME '{PLUGINS[name]}.so'"


def uninstall_plugin(name: str) -> str:
    return f"UNINSTALL PLUGIN {name}"


def clear_filter(server: Inspection, option: str) -> list[str]:
    stop, change, start = on_channel(
        server, "STOP REPLICA", f"CHANGE REPLICATION FILTER {option.upper()} = ()", "START REPLICA"
    )
    if option.endswith("_ids"):
        command = "CHANGE REPLICATION SOURCE TO" if server.is_mysql else "CHANGE MASTER TO"
        [change] = on_channel(server, f"{command} {option.removeprefix('replicate_').upper()} = ()")
    elif not server.is_mysql:
        change = f"SET GLOBAL {f'{identifier(server.status.channel)}.' * bool(server.status.channel)}{option} = ''"
    return [stop, change, start]


def to_innodb(schema: str, table: str) -> str:
    return f"ALTER TABLE {identifier(schema)}.{identifier(table)} ENGINE = InnoDB"


def disable_event_on_replica(event: ScheduledEvent) -> str:
    return scheduler.alter_statement(event.schema, event.name, event.definer, "DISABLE ON SLAVE")


def create_heartbeat_table(table: str) -> list[str]:
    return [
        f"CREATE DATABASE IF NOT EXISTS {identifier(table.split('.')[0])}",
        f"CREATE TABLE IF NOT EXISTS {table_name(table)}"
        " (ts VARCHAR(26) NOT NULL, server_id INT UNSIGNED NOT NULL PRIMARY KEY) ENGINE=InnoDB",
    ]


def create_heartbeat_view(view: str, table: str, definer: Account) -> str:
    """A view of the newest beat in local time, since ProxySQL takes a table's oldest row and reads it as local."""
    return (
        f"CREATE OR REPLACE DEFINER = {definer} VIEW {table_name(view)} AS SELECT CAST(MAX(ts) AS DATETIME(6))"
        f" + INTERVAL TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW()) SECOND AS ts FROM {table_name(table)}"
    )


def drop_columns(table: str, columns: Sequence[str]) -> str:
    return f"ALTER TABLE {table_name(table)} {', '.join(f'DROP COLUMN {identifier(column)}' for column in columns)}"


def drop(kind: str, name: str) -> str:
    return f"DROP {kind} IF EXISTS {table_name(name)}"


def allow_without_tls(account: Account) -> str:
    return f"ALTER USER {account} REQUIRE NONE"


def drop_user(account: Account) -> str:
    return f"DROP USER IF EXISTS {account}"
