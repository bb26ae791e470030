"""What is stored about a cluster's servers: who is a member, who is being rebuilt, and their replication channels."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, Self, TypeVar

from tillerman_controller.model.controls import Hold
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.primary import Feed
from tillerman_core.database import Relaxed
from tillerman_core.observation import ChannelTls
from tillerman_core.rewind import RewindPlan
from tillerman_core.settings.controller import MAX_SERVERS, Priority

Value = TypeVar("Value")


def without(by_server: dict[str, Value], *names: str) -> dict[str, Value]:
    return {name: value for name, value in by_server.items() if name not in names}


@dataclass(frozen=True, kw_only=True)
class Maintenance(Hold):
    # returning: repair has resumed, and the server has yet to catch up. removing: the server is leaving for good.
    phase: Literal["away", "returning", "removing"] = "away"
    # True if the server is being removed because it is no longer in the settings file.
    struck: bool = False


@dataclass(frozen=True, kw_only=True)
class AddedServer:
    host: str
    port: int = 3306
    replication_host: str | None = None
    replication_user: str | None = None
    site: str | None = None
    priority: Priority = 100
    weight: int = 1


@dataclass(frozen=True, kw_only=True)
class FaultsAtRemoval:
    """What was wrong with a server when it was removed. Its GTIDs may no longer show it."""

    half_rebuilt: bool = False
    other_history: str = ""
    errant: str = ""


@dataclass(frozen=True, kw_only=True)
class Members:
    server_ids: dict[str, int] = field(default_factory=dict)
    maintenance: dict[str, Maintenance] = field(default_factory=dict)
    # Replaced primaries that have not yet been seen fenced, each with the start time of its process.
    unfenced: dict[str, int | None] = field(default_factory=dict)
    # The servers that were added or removed at run time, on top of the settings file.
    added: dict[str, AddedServer] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    # The key is the server id.
    faults_at_removal: dict[int, FaultsAtRemoval] = field(default_factory=dict)

    def in_maintenance(self, name: str, entry: Maintenance) -> Self:
        return replace(self, maintenance=self.maintenance | {name: entry})

    def in_service(self, *names: str) -> Self:
        return replace(self, maintenance=without(self.maintenance, *names))

    def with_faults(self, faults: dict[int, FaultsAtRemoval]) -> Self:
        return replace(self, faults_at_removal=dict(list(faults.items())[-MAX_SERVERS:]))

    def adding(self, name: str, entry: AddedServer, server_id: int) -> Self:
        return replace(
            self,
            added=self.added | {name: entry},
            removed=[other for other in self.removed if other != name],
            faults_at_removal={other: found for other, found in self.faults_at_removal.items() if other != server_id},
        )

    def removing(self, name: str, is_struck: bool) -> Self:
        """Remove a member. One that was deleted from the settings file is not listed, so it can simply be put back."""
        removed = self.removed if is_struck else [*self.removed, name][-MAX_SERVERS:]
        return replace(self.in_service(name), added=without(self.added, name), removed=removed)


@dataclass(frozen=True, kw_only=True)
class Rebuilds:
    """The rebuilds and the rewinds, by server."""

    running: dict[str, Operation] = field(default_factory=dict)
    # What each running rewind is undoing, and the GTID state that its server will have.
    rewind_plans: dict[str, RewindPlan] = field(default_factory=dict)
    # Servers whose data a rebuild or a rewind has begun to change.
    half_done: list[str] = field(default_factory=list)
    failed_at: dict[str, datetime] = field(default_factory=dict)

    def recording(self, rebuild: Operation) -> Self:
        name = rebuild.target or ""
        if rebuild.state == "running":
            return replace(self, running=self.running | {name: rebuild})
        return replace(self, running=without(self.running, name), rewind_plans=without(self.rewind_plans, name))

    def erasing(self, name: str) -> Self:
        return replace(self, half_done=sorted({*self.half_done, name}))

    def not_half_done(self, name: str) -> Self:
        return replace(self, half_done=[other for other in self.half_done if other != name])


@dataclass(frozen=True, kw_only=True)
class GivenPassword:
    account: str
    fingerprint: str
    # True if the replica was already replicating when it was found, and tillerman has never set its password.
    assumed: bool = False


@dataclass(frozen=True, kw_only=True)
class Channels:
    # Replicas whose threads tillerman has stopped or is about to, and whether to start the applier again.
    interrupted: dict[str, bool] = field(default_factory=dict)
    # Former primaries, each with the feeds that stayed on it after a promotion.
    stranded: dict[str, list[Feed]] = field(default_factory=dict)
    passwords: dict[str, GivenPassword] = field(default_factory=dict)
    # The TLS options of each server whose most recent replication channel was encrypted.
    tls: dict[str, ChannelTls] = field(default_factory=dict)
    # Replicas that a failover lets apply with no syncs, or is about to, until they have been made durable again.
    relaxed: dict[str, Relaxed] = field(default_factory=dict)

    def with_relaxed(self, name: str, relaxed: Relaxed | None) -> Self:
        return replace(self, relaxed=self.relaxed | {name: relaxed} if relaxed else without(self.relaxed, name))

    def to_be_started(self, name: str) -> Self:
        """Have repair start both replication threads, and not assume that a person stopped them."""
        return replace(self, interrupted=self.interrupted | {name: True})
