"""The primary's GTID set may have a megabyte, and seldom changes. So the stores keep it apart from the state."""

from dataclasses import replace

from tillerman_controller.model.state import ClusterState


def gtids_of(state: ClusterState) -> str:
    return state.tenure.record.gtids if state.tenure.record else ""


def with_gtids(state: ClusterState, gtids: str | None) -> ClusterState:
    """The state with `gtids` as the primary's recorded set. With None, the state is returned unchanged."""
    record = state.tenure.record
    return (
        state
        if record is None or gtids is None
        else state.with_parts(state.tenure.with_record(replace(record, gtids=gtids)))
    )


class SavedGtids:
    """The GTID sets that this process last saved. Each is valid only until someone saves a later version."""

    def __init__(self) -> None:
        self._by_cluster: dict[str, tuple[int, str]] = {}

    def are_those_of(self, cluster: str, version: int, state: ClusterState) -> bool:
        return self._by_cluster.get(cluster) == (version, gtids_of(state))

    def note(self, cluster: str, version: int, state: ClusterState) -> None:
        self._by_cluster[cluster] = version, gtids_of(state)
