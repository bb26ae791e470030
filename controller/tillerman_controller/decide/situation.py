"""Settings, stored state and a snapshot together, with the questions that every rule asks of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tillerman_controller.decide.snapshot import AgentSighting, Snapshot
from tillerman_controller.state import ClusterState
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.settings.controller import ClusterSettings

# An agent reports at least once a second.
AGENT_SILENT_AFTER = 3.0


@dataclass(frozen=True)
class Situation:
    name: str
    settings: ClusterSettings
    state: ClusterState
    snapshot: Snapshot

    def storing(self, **changes: Any) -> "Situation":
        return replace(self, state=self.state.but(**changes))

    @property
    def lossless(self) -> bool:
        return self.settings.durability == "lossless"

    def status(self, server: str | None) -> ServerStatus | None:
        """The server's latest answer, if its latest attempt succeeded."""
        track = self.snapshot.servers.get(server or "")
        return track.status if track else None

    def settled(self, server: str | None) -> ServerStatus | None:
        """As `status`, but only if no change of ours could have made it untrue."""
        return None if server in self.snapshot.changing else self.status(server)

    @property
    def primary(self) -> ServerStatus | None:
        return self.status(self.state.primary)

    @property
    def primary_is_open(self) -> bool:
        """The primary answers, and this very process has been seen to take writes."""
        return self.primary is not None and self.primary.boot == self.state.opened_boot

    @property
    def others(self) -> list[str]:
        return [name for name in self.settings.servers if name != self.state.primary]

    def replicas(self) -> Iterator[tuple[str, ServerStatus]]:
        """The reachable servers that are set up to replicate from the primary."""
        for name in self.others:
            if (status := self.status(name)) and self.follows_primary(status):
                yield name, status

    def in_replica_role(self, name: str, status: ServerStatus) -> bool:
        """It follows the primary, or tillerman has taken it off that to move it."""
        return self.follows_primary(status) or name in self.state.interrupted

    def source_of(self, status: ServerStatus) -> str | None:
        """The member of the cluster that this server replicates from."""
        if status.source is None:
            return None
        for name, server in self.settings.servers.items():
            known = (server.replication_address, server.address)
            if any((status.source.host, status.source.port) == (one.host, one.port) for one in known):
                return name
        # Under another spelling. The origin is that of the last connection, so it may be out of date.
        for name, track in self.snapshot.servers.items():
            if track.last and track.last.status.origin == status.source.origin:
                return name
        return None

    def follows_primary(self, status: ServerStatus) -> bool:
        return self.state.primary is not None and self.source_of(status) == self.state.primary

    def errant(self, server: str) -> GtidSet:
        return GtidSet.parse(self.state.errant.get(server, ""))

    def clean_received(self, server: str, status: ServerStatus) -> GtidSet:
        """What the server holds of the primary's history, applied or not."""
        applied = status.executed - self.errant(server)
        return applied | (status.source.fetched - self.errant(server)) if status.source else applied

    def is_down(self, server: str) -> bool:
        """Unreachable for long enough to act on; one late answer is not."""
        track = self.snapshot.servers[server]
        if track.failure is None or track.failure.answered:
            return False
        waited = self.snapshot.now - track.failing_since
        return track.failure.kind == "refused" or waited >= self.settings.failure_timeout / 2

    def is_stuck(self, server: str) -> bool:
        track = self.snapshot.servers[server]
        if track.last is None or track.stuck_since is None:
            return False
        return track.last.answered_at - track.stuck_since >= self.settings.failure_timeout

    def live_agents(self) -> dict[str, AgentSighting]:
        return {
            name: sighting
            for name, sighting in self.snapshot.agents.items()
            if sighting.connected and self.snapshot.now - sighting.heard_at <= AGENT_SILENT_AFTER
        }
