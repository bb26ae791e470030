"""Reads a cluster's state in whichever format it was stored."""

import json
from typing import Any

from tillerman_controller.model.protection import Acker
from tillerman_controller.model.state import ClusterState
from tillerman_controller.store.serialising import from_json

# Format 1 had every field on one level. These are the parts that they are now in, and their new names.
_PARTS = {
    "tenure": "primary_record opened_boot opened_at closed_since revoked fence_begun cancelled_by",
    "protection": "ackers protected protected_acks barrier_round unacknowledged_commits locks",
    "errant": "errant errant_notes silenced_errant quarantined ahead_unacknowledged missed",
    "members": "unfenced maintenance added removed removed_unsound server_ids",
    "rebuilds": "rebuilds half_rebuilt rebuild_failed_at",
    "channels": "interrupted stranded",
    "component": "transfers history_doubt split_since",
    "controls": "pause silence limits last_failover_at",
    "announced": "vip_holders not_ready_since announced",
}
_RENAMED = {
    "primary_record": "record",
    "errant": "sets",
    "errant_notes": "notes",
    "silenced_errant": "silenced",
    "rebuilds": "running",
    "half_rebuilt": "half_done",
    "rebuild_failed_at": "failed_at",
    "removed_unsound": "faults_at_removal",
    "announced": "conditions",
    "finishing": "unfinished",
}


def read_state(text: str, stored_format: int) -> ClusterState:
    """Parse a state, and upgrade it from `stored_format`. Raises `ValueError` if it is damaged."""
    if stored_format >= 2:
        return from_json(ClusterState, text)
    old = from_json(dict[str, Any], text)
    parts = {
        part: {_RENAMED.get(key, key): old.pop(key) for key in keys.split() if key in old}
        for part, keys in _PARTS.items()
    }
    semi_sync = "as_found" if old.pop("taking_charge", False) else "off" if old.pop("degraded", False) else "strict"
    parts["protection"]["semi_sync"] = semi_sync
    state = from_json(ClusterState, json.dumps({_RENAMED.get(key, key): value for key, value in old.items()} | parts))
    # Format 1 kept no evidence of what an acker's relay log holds, so each has to pass a new barrier.
    ackers = {
        name: Acker(standing="leaving" if acker.standing == "leaving" else "joining")
        for name, acker in state.protection.ackers.items()
    }
    return state.with_parts(state.protection.with_ackers(ackers))
