"""The primary's GTID set may have a megabyte, and seldom changes. So the stores keep it apart from the state."""

from tillerman_controller.model.state import ClusterState


def gtids_of(state: ClusterState) -> str:
    return state.primary_record.gtids if state.primary_record else ""


def with_gtids(state: ClusterState, gtids: str | None) -> ClusterState:
    """With None, the state has its own."""
    record = state.primary_record
    return state if record is None or gtids is None else state.but(primary_record=record.but(gtids=gtids))


class SavedGtids:
    """What this process last saved. It holds only while nobody else has saved a later version."""

    def __init__(self) -> None:
        self._by_cluster: dict[str, tuple[int, str]] = {}

    def are_those_of(self, cluster: str, version: int, state: ClusterState) -> bool:
        return self._by_cluster.get(cluster) == (version, gtids_of(state))

    def note(self, cluster: str, version: int, state: ClusterState) -> None:
        self._by_cluster[cluster] = version, gtids_of(state)
