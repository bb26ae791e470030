"""Reads a Galera member's state. MariaDB and Percona XtraDB Cluster have the same variables."""

import re

from tillerman_core.topology import GaleraMember, MemberState
from tillerman_mysql.connection import Connection

_STATUS = (
    "SHOW GLOBAL STATUS WHERE Variable_name IN ('wsrep_cluster_status', 'wsrep_local_state', 'wsrep_ready',"
    " 'wsrep_cluster_state_uuid', 'wsrep_last_committed', 'wsrep_local_recv_queue', 'wsrep_cluster_conf_id',"
    " 'wsrep_incoming_addresses', 'wsrep_local_index', 'wsrep_cluster_size')"
)
_SWITCHES = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('wsrep_desync', 'wsrep_reject_queries', 'pxc_maint_mode')"
_DONOR, _SYNCED = "2", "4"


def view_timeout(provider_options: str) -> float | None:
    """Read evs.inactive_timeout, in seconds, from wsrep_provider_options. None if the server is not a member."""
    if not provider_options:
        return None
    found = re.search(r"evs\.inactive_timeout = PT(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?", provider_options)
    return 60 * int(found[1] or 0) + float(found[2] or 0) if found else GaleraMember.view_timeout


async def read(connection: Connection, timeout: float = GaleraMember.view_timeout) -> GaleraMember:
    answers = await connection.batch(_STATUS, _SWITCHES)
    return member_of({row["Variable_name"].lower(): row["Value"] for rows in answers for row in rows}, timeout)


def member_of(values: dict[str, str], timeout: float) -> GaleraMember:
    addresses = tuple(values.get("wsrep_incoming_addresses", "").split(","))
    size = int(values.get("wsrep_cluster_size", len(addresses)))
    if size != len(addresses):
        # A member that has just joined can go on showing the addresses of the previous view.
        addresses = ("AUTO",) * size
    index = int(values.get("wsrep_local_index", len(addresses)))
    return GaleraMember(
        state=_state_of(values),
        history=values.get("wsrep_cluster_state_uuid", ""),
        committed=int(values.get("wsrep_last_committed", -1)),
        queued=int(values.get("wsrep_local_recv_queue", 0)),
        view=int(values.get("wsrep_cluster_conf_id", 0)),
        addresses=addresses,
        own_address=addresses[index] if 0 <= index < len(addresses) else "",
        view_timeout=timeout,
    )


def _state_of(values: dict[str, str]) -> MemberState:
    if values.get("wsrep_cluster_status") != "Primary":
        return "non-primary"
    if values.get("wsrep_reject_queries", "NONE") != "NONE" or values.get("pxc_maint_mode", "DISABLED") != "DISABLED":
        return "rejecting"
    if values.get("wsrep_local_state") == _DONOR:
        return "desynced" if values.get("wsrep_desync") == "ON" else "donor"
    return "synced" if (values.get("wsrep_local_state"), values.get("wsrep_ready")) == (_SYNCED, "ON") else "joining"


async def catch_up(connection: Connection, seconds: float) -> None:
    await connection.batch(
        "SET SESSION wsrep_sync_wait = 1", "SELECT 1", "SET SESSION wsrep_sync_wait = 0", timeout=seconds
    )
