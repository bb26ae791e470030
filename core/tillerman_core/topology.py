"""What a server says about its place in a topology that is more than one primary and its replicas."""

from dataclasses import dataclass
from typing import Literal

from tillerman_core.gtid import EMPTY, GtidSet

Topology = Literal["replication", "galera"]
# rejecting: a person has set wsrep_reject_queries, or pxc_maint_mode.
MemberState = Literal["synced", "donor", "desynced", "joining", "rejecting", "non-primary"]
# What tillerman recognises, and does not manage.
ForeignKind = Literal["group_replication", "replica_set", "cluster_set", "galera", "no_gtids", "mixed"]
# Why a replication account cannot be used on a server.
AccountFault = Literal["missing", "locked", "privilege", "password"]


@dataclass(frozen=True)
class Preparedness:
    """What a server has of the things that it would need as the primary."""

    # By the user name of each other server's replication account.
    account_faults: dict[str, AccountFault]
    runs_heartbeat: bool


@dataclass(frozen=True)
class GaleraMember:
    state: MemberState
    # The cluster's UUID, and the last transaction of it that this member has committed.
    history: str
    committed: int
    queued: int = 0
    # The number of its view, and the address of each member in that. An arbitrator's is empty.
    view: int = 0
    addresses: tuple[str, ...] = ()
    own_address: str = ""
    # Galera takes no longer than this to form a view without a silent member.
    view_timeout: float = 15.0

    @property
    def in_primary_component(self) -> bool:
        return self.state != "non-primary"

    @property
    def can_commit(self) -> bool:
        return self.state not in ("non-primary", "rejecting")

    @property
    def members(self) -> int:
        """The number of members that hold data, which leaves out arbitrators."""
        return sum(map(bool, self.addresses))


@dataclass(frozen=True)
class GroupMember:
    """A server's state in Group Replication."""

    state: str
    has_majority: bool

    @property
    def serves(self) -> bool:
        return self.state == "online" and self.has_majority


@dataclass(frozen=True)
class Channel:
    """A replication channel that tillerman leaves alone."""

    name: str
    host: str
    port: int
    origin: str
    running: bool
    fetched: GtidSet = EMPTY

    @property
    def origins(self) -> set[str]:
        """The origins of what has come through this channel. MariaDB includes the server's whole position."""
        return {self.origin, *self.fetched.origins()} - {""}


@dataclass(frozen=True)
class BinlogReader:
    user: str
    host: str
