"""A cluster's servers, as an administrator sees them at one moment."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tillerman_core.observation import ServerError, Source
from tillerman_core.recognition import member_at, recognise
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.topology import Channel, ForeignKind
from tillerman_deploy.boot import Options, at_boot
from tillerman_deploy.record import Record
from tillerman_mysql.inspection import Inspection

OLDEST = {"mysql": (8, 0, 26), "mariadb": (10, 11)}


class TooOld(ServerError):
    def __init__(self, flavor: str, version: tuple[int, ...]) -> None:
        super().__init__("error", f"its version, {'.'.join(map(str, version))}, is too old")
        self.fix = f"upgrade it to {'.'.join(map(str, OLDEST[flavor]))} or later"


@dataclass(frozen=True)
class Estate:
    name: str
    settings: ClusterSettings
    # The account that looked.
    admin: str
    servers: dict[str, Inspection]
    failures: dict[str, ServerError] = field(default_factory=dict)
    options: dict[str, Options] = field(default_factory=dict)
    record: Record | None = None
    beat_interval: float | None = None
    # The controller's settings.
    config: Path = Path("controller.toml")

    def source_of(self, name: str) -> str | None:
        """The member that this server replicates from."""
        source = self.servers[name].status.source
        return self.member_at(source) if source else None

    def member_at(self, source: Source | Channel) -> str | None:
        return member_at(
            source, self.settings.servers, ((name, server.status) for name, server in self.servers.items())
        )

    def origins_of(self, channel: Channel) -> set[str]:
        return channel.origins - {server.status.origin for server in self.servers.values()}

    @cached_property
    def writable_roots(self) -> list[str]:
        """Where servers replicate in a circle, the writable ones."""
        writable = [name for name, server in self.servers.items() if not server.status.read_only]
        roots = [name for name in self.servers if not self.source_of(name)]
        return [name for name in writable if name in roots or not (roots or self.failures)]

    @property
    def is_galera(self) -> bool:
        return self.settings.topology == "galera"

    @property
    def foreign(self) -> tuple[ForeignKind, str] | None:
        statuses = {name: server.status for name, server in self.servers.items()}
        return None if self.is_galera else recognise(statuses, self.primary, self.replicas)

    @property
    def primary(self) -> str | None:
        """In Galera, any member on which a statement reaches them all."""
        if self.is_galera:
            members = {
                name: server.status.galera for name, server in self.servers.items() if not server.status.read_only
            }
            return next((name for name, member in members.items() if member and member.state == "synced"), None)
        return self.writable_roots[0] if len(self.writable_roots) == 1 else None

    @property
    def replicas(self) -> dict[str, Inspection]:
        return {
            name: server
            for name, server in self.servers.items()
            if self.source_of(name) and name not in self.writable_roots
        }

    def at_boot(self, server: str, variable: str) -> str | None:
        return at_boot(self.servers[server], variable, self.options.get(server))

    def unlisted_followers(self) -> dict[str, list[int]]:
        """By server: the ids of the replicas that are connected to it, and are not in the settings."""
        known = {server.status.server_id for server in self.servers.values()}
        found = {name: sorted(set(server.status.followers) - known) for name, server in self.servers.items()}
        return {name: ids for name, ids in found.items() if ids}
