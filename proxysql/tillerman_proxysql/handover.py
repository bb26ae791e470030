"""Takes a cluster's hostgroups over from ProxySQL's own monitor, and gives them back. Neither moves the writer."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from tillerman_core.errors import ProxyError
from tillerman_proxysql import rows, setup
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.rows import DRAINED_MARK, ServerRow

_PAIRS = "mysql_replication_hostgroups"
_MOST_LOOKS_AT_THE_SYNC = 4


class Found(BaseModel):
    """A cluster's rows in ProxySQL as they were before the take-over."""

    pairs: list[dict[str, str | None]]
    servers: list[dict[str, str]]


async def find(admin: Admin, hostgroups: Sequence[int]) -> Found:
    return Found(
        pairs=await admin.query(f"SELECT * FROM runtime_{_PAIRS} WHERE {setup.naming(hostgroups)}"),
        servers=await admin.query(f"SELECT * FROM runtime_mysql_servers WHERE {rows.among(hostgroups)}"),
    )


async def stop_copying_servers(admin: Admin) -> bool:
    """Turn off ProxySQL Cluster's sync of servers, and return whether it was on.

    Check again each time: a sync under way still finishes, and a sync of a peer's variables can turn it back on.
    """
    for look in range(_MOST_LOOKS_AT_THE_SYNC):
        await _wait_for_copy_under_way(admin)
        if not await setup.copies_servers_from_peers(admin, await admin.variables()):
            return look > 0
        await admin.set_variable(setup.SERVER_SYNC_VARIABLE, "0")
    raise ProxyError(f"a peer keeps setting {setup.SERVER_SYNC_VARIABLE} again; set it to 0 there, and run this again")


async def _wait_for_copy_under_way(admin: Admin) -> None:
    """Wait for a running sync by reading the list of peers, which ProxySQL keeps locked until the sync is loaded."""
    try:
        await admin.query("SELECT 1 FROM runtime_proxysql_servers")
    except ProxyError as error:
        advice = "it may be copying from a peer that has stalled; look at its log, and run this again"
        raise ProxyError(f"{error}; {advice}") from None


async def take_over(admin: Admin, hostgroups: Sequence[int]) -> None:
    """Remove the cluster's mysql_replication_hostgroups row, and keep the servers where they are at runtime."""
    own = await admin.own_rows(hostgroups)
    removal = f"{_PAIRS} WHERE {setup.naming(hostgroups)}"
    await admin.load_servers([*rows.statements(own.memory, own.live + own.shelved), f"DELETE FROM main.{removal}"], own)
    await admin.save_servers(hostgroups)
    await admin.query(f"DELETE FROM disk.{removal}")


async def hand_back(admin: Admin, hostgroups: Sequence[int], found: Found) -> None:
    own = await admin.own_rows(hostgroups)
    pairs = [rows.insert(f"main.{_PAIRS}", pair) for pair in found.pairs]
    wanted = as_found(own.live, [rows.read_row(row) for row in found.servers], hostgroups[0])
    wanted += [row for row in own.shelved if row.hostgroup != hostgroups[0]]
    await admin.load_servers([*rows.statements(own.memory, wanted), *pairs], own)
    await admin.save_servers(hostgroups)
    await admin.run([rows.insert(f"disk.{_PAIRS}", pair) for pair in found.pairs])


def as_found(live: Sequence[ServerRow], before: Sequence[ServerRow], writer_hostgroup: int) -> list[ServerRow]:
    """The rows to hand back: the current roles, with the original weights and limits, and no drain by the agent."""
    writers = {row.key[1:] for row in live if row.hostgroup == writer_hostgroup}
    result = []
    for row in live:
        drained = DRAINED_MARK in row.comment
        if drained and row.key[1:] in writers:
            continue
        alike = [earlier for earlier in before if earlier.key == row.key] or [
            earlier for earlier in before if earlier.hostgroup == row.hostgroup
        ]
        weight, limit = (alike[0].weight, alike[0].max_replication_lag) if alike else (1, 0)
        status = "ONLINE" if drained or row.hostgroup == writer_hostgroup else row.status
        result.append(replace(row, status=status, comment=row.own_comment, weight=weight, max_replication_lag=limit))
    return result
