"""Settings, stored state and a snapshot together, with the questions that every rule asks of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from tillerman_controller.decide.snapshot import AgentSighting, Snapshot
from tillerman_controller.state import ClusterState
from tillerman_core.gtid import EMPTY, GtidSet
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
        if all(getattr(self.state, key) == value for key, value in changes.items()):
            return self
        return Situation(self.name, self.settings, self.state.but(**changes), self.snapshot)

    @property
    def lossless(self) -> bool:
        return self.settings.durability == "lossless"

    @property
    def may_repair(self) -> bool:
        return self.settings.managed and (self.state.pause is None or self.state.finishing)

    def is_quarantined(self, server: str) -> bool:
        return server in self.state.quarantined or server in self.state.half_rebuilt

    def is_away(self, server: str) -> bool:
        """Out of service on purpose: no reader, no acker, no candidate."""
        return server in self.state.maintenance or server in self.state.rebuilds

    def may_heal(self, server: str) -> bool:
        maintenance = self.state.maintenance.get(server)
        return server not in self.state.rebuilds and (maintenance is None or maintenance.phase == "returning")

    def is_left_alone(self, server: str) -> bool:
        """Someone else is at work on it."""
        maintenance, rebuild = self.state.maintenance.get(server), self.state.rebuilds.get(server)
        if rebuild:
            return rebuild.steps[-1].name not in ("check", "leave")
        return maintenance is not None and maintenance.phase == "away"

    def lacks_binlogs(self, server: str) -> GtidSet:
        """What the server needs of the primary, and the primary has purged."""
        primary = self.primary
        if (
            primary is None
            or not primary.purged
            or (status := self.status(server)) is None
            or status.has_received(primary.purged)
        ):
            return EMPTY
        return primary.purged - status.received

    def seconds_since(self, moment: datetime) -> float:
        return (self.snapshot.wall - moment).total_seconds()

    def status(self, server: str | None) -> ServerStatus | None:
        """The server's latest answer, if its latest attempt succeeded."""
        track = self.snapshot.servers.get(server or "")
        return track.status if track else None

    def settled(self, server: str | None) -> ServerStatus | None:
        """As `status`, but only if no change of ours could have made it untrue."""
        return None if server in self.snapshot.changing else self.status(server)

    @cached_property
    def primary(self) -> ServerStatus | None:
        return self.status(self.state.primary)

    @property
    def primary_is_open(self) -> bool:
        """The primary answers, and this very process has been seen to take writes."""
        return self.primary is not None and self.primary.boot == self.state.opened_boot

    @property
    def primary_can_be_copied(self) -> bool:
        """Under `block`, a new primary cannot open before a replica has been rebuilt from it."""
        if self.primary is None or self.source_of(self.primary):
            return False
        awaits_ackers = self.settings.without_ackers == "block" and self.state.journal_epoch < self.state.epoch
        return (self.primary_is_open and not self.primary.read_only) or awaits_ackers

    @cached_property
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
            if status.source.port == server.port and status.source.host in (server.host, server.replication_host):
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
        applied = (status.executed - self.errant(server)) | status.restored_at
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

    def lag_seconds(self, server: str) -> float | None:
        """The agents' pt-heartbeat figure, or failing that the replica's own."""
        if server == self.state.primary:
            return 0.0 if self.primary else None
        views = (one.report.clusters[self.name].servers.get(server) for one in self.live_agents().values())
        measured = [view.lag_seconds for view in views if view and view.reachable and view.lag_seconds is not None]
        if measured:
            return min(measured)
        status = self.status(server)
        return status.source.lag_seconds if status and status.source else None

    def live_agents(self) -> dict[str, AgentSighting]:
        return {
            name: sighting
            for name, sighting in self.snapshot.agents.items()
            if sighting.connected and self.snapshot.now - sighting.heard_at <= AGENT_SILENT_AFTER
        }
