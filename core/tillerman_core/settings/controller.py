"""The controller's settings file."""

import hashlib
import hmac
import math
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tillerman_core.database import Upstream
from tillerman_core.expiry import Expiries
from tillerman_core.route import DEFAULT_GROUP, READER_GRACE, Mode, ReaderGroup
from tillerman_core.settings.tls import HttpSection, ServerTls, expiries_of
from tillerman_core.settings.values import (
    TIMINGS,
    Address,
    AlertSettings,
    Command,
    Duration,
    FilePath,
    Host,
    HostPort,
    Name,
    Port,
    Secret,
    Section,
    TableName,
    TimingName,
    Token,
    Url,
    at_least,
    matching,
)
from tillerman_core.topology import Topology

Rejoin = Literal["rewind", "quarantine", "rebuild"]
Role = Literal["viewer", "operator", "agent"]
Priority = Annotated[int, Field(ge=0, le=1000)] | Literal["never"]
MaxLag = Annotated[Duration, at_least(0.2)]
MinReaders = Annotated[int, Field(ge=0, le=64)]
ReadFromPrimary = Literal["fallback", "never"]
MAX_SERVERS = 64
MAX_READER_GROUPS = 16


class ServerSettings(Section):
    host: Host
    port: Port = 3306
    replication_host: Host | None = None
    replication_user: str | None = None
    replication_password: Secret | None = None
    priority: Priority = 100
    weight: Annotated[int, Field(ge=0, le=256)] = 1
    site: Name | None = None
    # Of a chained replica: the replica that it follows while that is fit.
    source: Name | None = None
    # The replication channel that is tillerman's, if that is not the unnamed one.
    channel: Annotated[str, matching(r"[A-Za-z0-9_.-]{0,64}", "the name of a replication channel")] = ""

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    @property
    def replication_address(self) -> Address:
        return Address(self.replication_host or self.host, self.port)


class LimitSettings(Section):
    """Each that is not given is the cluster's."""

    max_lag: MaxLag | None = None
    hard_max_lag: Duration | None = None
    min_readers: MinReaders | None = None
    read_from_primary: ReadFromPrimary | None = None

    def laid_over(self, group: ReaderGroup) -> ReaderGroup:
        changed = group.model_copy(update=self.model_dump(exclude_none=True))
        # A limit that is raised takes the ceiling along, unless that was given too.
        ceiling = changed.hard_max_lag if self.hard_max_lag is not None else max(changed.hard_max_lag, changed.max_lag)
        return changed.model_copy(update={"hard_max_lag": ceiling})


class ReaderGroupSettings(LimitSettings):
    members: list[Name] | None = None


class ClusterSettings(Section):
    mode: Mode = "observe"
    timing: TimingName = "steady"
    topology: Topology = "replication"
    user: str
    password: Secret
    replication_user: str | None = None
    replication_password: Secret | None = None
    tls: ServerTls = None
    # A path on the database servers.
    replication_ca: Annotated[str, matching(r"/[^\x00-\x1f]{1,500}", "an absolute path")] | None = None
    servers: Annotated[dict[Name, ServerSettings], Field(min_length=1, max_length=MAX_SERVERS)]

    durability: Literal["lossless", "async"] = "lossless"
    allow_data_loss: bool = False
    acks: Annotated[int, Field(ge=1)] = 1
    without_ackers: Literal["degrade", "block"] = "degrade"
    evict_after: Duration = TIMINGS["steady"].evict_after
    degrade_after: Duration = TIMINGS["steady"].degrade_after
    failure_timeout: Annotated[Duration, at_least(0.2)] = TIMINGS["steady"].failure_timeout
    failover_cooldown: Duration = 600.0
    max_expected_outage: Annotated[Duration, at_least(1)] = 10.0
    # In MiB. 0 leaves the replicas' files as large as the servers make them.
    replica_log_size: Annotated[int, Field(ge=0, le=1024)] = 16
    failover_sites: list[Name] = []
    strand_feeds: bool = False
    drain_timeout: Annotated[Duration, Field(gt=0)] = 3.0
    fence: Command | None = None
    fence_timeout: Annotated[Duration, Field(gt=0)] = 30.0
    before_promotion: Command | None = None
    after_promotion: Command | None = None
    hook_timeout: Annotated[Duration, Field(gt=0)] = 10.0

    rejoin: Rejoin = "rewind"
    rebuild_command: Command | None = None
    # In MiB a second. 0 is no limit.
    rebuild_rate: Annotated[int, Field(ge=0, le=1 << 20)] = 100
    rebuild_timeout: Annotated[Duration, Field(gt=0)] = 86400.0

    heartbeat_table: TableName = "meta.heartbeat"
    max_lag: MaxLag = TIMINGS["steady"].max_lag
    hard_max_lag: Duration = 60.0
    min_readers: MinReaders = 1
    read_from_primary: ReadFromPrimary = "fallback"
    reader_groups: Annotated[dict[Name, ReaderGroupSettings], Field(max_length=MAX_READER_GROUPS)] = {}
    ramp: Duration = TIMINGS["steady"].ramp
    reader_grace: Duration = READER_GRACE
    errant_repair: Literal["if_no_data_changed", "on_request"] = "if_no_data_changed"
    errant_readers: Literal["drain_if_data_changed", "keep", "drain"] = "drain_if_data_changed"

    @model_validator(mode="before")
    @classmethod
    def _take_defaults_from_timing(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("timing") != "fast":
            return given
        keys = ("failure_timeout", "evict_after", "degrade_after", "max_lag", "ramp")
        return {key: getattr(TIMINGS["fast"], key) for key in keys} | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hard_max_lag < self.max_lag:
            raise ValueError("has a hard_max_lag below its max_lag; raise hard_max_lag")
        for name, group in self.groups().items():
            if group.hard_max_lag < group.max_lag:
                raise ValueError(f"has a hard_max_lag below the max_lag of reader group {name}; raise hard_max_lag")
        seen: dict[Address, str] = {}
        for name, server in self.servers.items():
            if (twin := seen.setdefault(server.address, name)) != name:
                raise ValueError(f"lists {server.address} twice, as {twin} and {name}; remove one")
            user = server.replication_user or self.replication_user
            if self.manages_replication and not (user and (server.replication_password or self.replication_password)):
                raise ValueError(
                    f"needs replication_user and replication_password in {self.mode} mode, "
                    f"for the cluster or for {name}"
                )
        direct = sum(server.source is None for server in self.servers.values())
        if self.manages_replication and self.durability == "lossless" and self.acks >= direct:
            raise ValueError(
                f"needs more than {self.acks} server(s) for acks = {self.acks}, chained ones aside; add a replica"
            )
        self._check_sites()
        self._check_chains()
        return self

    def _check_sites(self) -> None:
        sites = {server.site for server in self.servers.values()}
        if None in sites and len(sites) > 1:
            name = next(name for name, server in self.servers.items() if server.site is None)
            raise ValueError(f"gives {name} no site; give one to every server, or to none")
        if unknown := [site for site in self.failover_sites if site not in sites]:
            raise ValueError(f"has {unknown[0]} in failover_sites, and no server there; correct it")

    def _check_chains(self) -> None:
        for name, server in self.servers.items():
            if self.topology == "galera" and (server.source or server.channel):
                raise ValueError(f"is Galera, so {name} has no source and no channel; remove that")
            chain = [name]
            while source := self.servers[chain[-1]].source:
                if source not in self.servers:
                    raise ValueError(f"has no server {source}, which is the source of {chain[-1]}; correct it")
                if source in chain:
                    raise ValueError(f"has sources that go round in a circle ({', '.join(chain)}); remove one")
                chain.append(source)

    @property
    def manages_replication(self) -> bool:
        return self.managed and self.topology == "replication"

    def channel_at(self, address: Address) -> str:
        return next((server.channel for server in self.servers.values() if server.address == address), "")

    @property
    def managed(self) -> bool:
        return self.mode in ("manual", "auto")

    @property
    def poll_interval(self) -> float:
        return self.failure_timeout / 10

    @property
    def calm_interval(self) -> float:
        """While nothing happens. It is what a large fleet costs."""
        return self.poll_interval * (2 if self.timing == "steady" else 1)

    def groups(self) -> dict[str, ReaderGroup]:
        usual = ReaderGroup(**{key: getattr(self, key) for key in LimitSettings.model_fields})
        return {DEFAULT_GROUP: usual} | {
            name: reader_group_settings.laid_over(usual) for name, reader_group_settings in self.reader_groups.items()
        }

    def replication_account(self, server: str) -> str:
        return self.servers[server].replication_user or self.replication_user or ""

    @property
    def shares_a_replication_account(self) -> bool:
        return len({self.replication_account(name) for name in self.servers}) < len(self.servers)

    def password_fingerprint(self, replica: str) -> str:
        """For the store. It is keyed with another secret, so the store is no help in guessing the password."""
        password = self.servers[replica].replication_password or self.replication_password
        return _fingerprint(self.password.get_secret_value(), password.get_secret_value() if password else "")

    def upstream(self, replica: str, source: str) -> Upstream:
        own = self.servers[replica]
        address = self.servers[source].replication_address
        password = own.replication_password or self.replication_password
        return Upstream(
            host=address.host,
            port=address.port,
            user=self.replication_account(replica),
            password=password.get_secret_value() if password else "",
            heartbeat_period=round(self.failure_timeout / 5, 3),
            ca=self.replication_ca,
        )


@lru_cache(maxsize=1024)
def _fingerprint(key: str, password: str) -> str:
    return hmac.new(key.encode(), password.encode(), "sha256").hexdigest()[:16]


def hash_of(token: str) -> str:
    """A token is long and random, so a slow hash would add nothing."""
    return f"sha256:{hashlib.sha256(token.encode(errors='replace')).hexdigest()}"


class TokenSettings(Section):
    # Of an agent's token: that agent's name.
    name: Name
    role: Role
    hash: Annotated[str, matching(r"sha256:[0-9a-f]{64}", "as `tillerman token new` prints it")] | None = None
    token: Token | None = None
    clusters: Annotated[list[Name], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.hash is None) == (self.token is None):
            raise ValueError("needs either a hash or a token; `tillerman token new` makes one")
        return self

    @property
    def digest(self) -> str:
        return self.hash or hash_of(self.token.get_secret_value() if self.token else "")

    def covers(self, cluster: str | None) -> bool:
        return self.clusters is None or cluster in self.clusters


class ApiSettings(HttpSection):
    listen: HostPort = Address("127.0.0.1", 7480)
    # Where the other controllers reach this one.
    advertise: Url | None = None
    tokens: Annotated[list[TokenSettings], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({entry.digest for entry in self.tokens}) < len(self.tokens):
            raise ValueError("has the same token twice; give each holder its own")
        if self.tls and not self.tls.certificate:
            raise ValueError("needs tls.certificate and tls.key, to serve TLS")
        return self

    def http_urls(self) -> list[str]:
        return [self.url, f"http{'s' * bool(self.tls)}://{self.listen}"]

    @property
    def url(self) -> str:
        return (self.advertise or f"http{'s' * bool(self.tls)}://{self.listen}").rstrip("/")


class EtcdSettings(HttpSection):
    urls: Annotated[list[Url], Field(min_length=1, max_length=9)]
    prefix: Annotated[str, matching(r"(/[A-Za-z0-9_.-]+)+", 'a path such as "/tillerman"')] = "/tillerman"
    user: str | None = None
    password: Secret | None = None
    lease: Annotated[Duration, at_least(2)] | None = None
    compact: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.user is None) != (self.password is None):
            raise ValueError("needs both a user and a password, or neither")
        return self

    def http_urls(self) -> list[str]:
        return self.urls


class StoreSettings(Section):
    # With etcd, only its folder is used.
    path: FilePath = Path("/var/lib/tillerman/controller.db")
    etcd: EtcdSettings | None = None


class ControllerSettings(Section):
    api: ApiSettings
    store: StoreSettings = StoreSettings()
    alerts: AlertSettings = AlertSettings()
    clusters: Annotated[dict[Name, ClusterSettings], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.alerts.check_clusters_are(self.clusters)
        for token in self.api.tokens:
            if unknown := [name for name in token.clusters or () if name not in self.clusters]:
                raise ValueError(f"has no cluster {unknown[0]}, which the token {token.name} names")
        if self.store.etcd and not self.api.advertise and self.api.listen.host in ("0.0.0.0", "::"):
            raise ValueError("needs api.advertise: the URL at which the other controllers reach this one")
        return self

    @property
    def lease(self) -> int:
        """etcd counts it in whole seconds."""
        usual = 3 if any(cluster.timing == "fast" for cluster in self.clusters.values()) else 10
        return math.ceil((self.store.etcd and self.store.etcd.lease) or usual)

    def http_links(self) -> dict[str, HttpSection]:
        return {"api": self.api, **({"store.etcd": self.store.etcd} if self.store.etcd else {})}

    def expiries(self, cluster: str) -> Expiries:
        """Of the certificates on which that cluster depends."""
        return expiries_of([*(link.tls for link in self.http_links().values()), self.clusters[cluster].tls])
