"""Detects that Group Replication or MySQL Shell manages a server."""

from tillerman_core.observation import ServerError
from tillerman_core.topology import ForeignKind, GroupMember
from tillerman_mysql.connection import Connection, Row

METADATA = "mysql_innodb_cluster_metadata"
OWN_CHANNELS = ("group_replication_applier", "group_replication_recovery")
MEMBERS = "SELECT MEMBER_ID AS uuid, MEMBER_STATE AS state FROM performance_schema.replication_group_members"


def member_of(rows: list[Row], uuid: str) -> GroupMember | None:
    """The server's state in its group, or None if it was never in one: the plugin alone gives a row with no UUID."""
    own = next((row["state"] for row in rows if row["uuid"] == uuid), None)
    heard = sum(row["state"] in ("ONLINE", "RECOVERING") for row in rows)
    return GroupMember(own.lower(), 2 * heard > len(rows)) if own else None


async def shell_topology(connection: Connection) -> ForeignKind | None:
    """The topology in MySQL Shell's metadata, or None. Rows decide, since dissolving leaves the schema behind."""
    if not await connection.query(f"SHOW DATABASES LIKE '{METADATA}'"):
        return None
    if await _rows(connection, f"SELECT 1 FROM {METADATA}.clustersets LIMIT 1"):
        return "cluster_set"
    kinds = {row["kind"] for row in await _rows(connection, f"SELECT cluster_type AS kind FROM {METADATA}.clusters")}
    return "group_replication" if "gr" in kinds else "replica_set" if kinds else None


async def _rows(connection: Connection, query: str) -> list[Row]:
    try:
        return await connection.query(query)
    except ServerError as error:
        # An older schema lacks the table.
        if error.number in (1054, 1146):
            return []
        raise
