"""The controller's settings file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tillerman_core.database import Upstream
from tillerman_core.route import Mode
from tillerman_core.settings.values import (
    TIMINGS,
    Address,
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
)

Role = Literal["viewer", "operator", "agent"]
Severity = Literal["info", "notice", "warning", "page"]
Priority = Annotated[int, Field(ge=0, le=1000)] | Literal["never"]
MAX_SERVERS = 64


class ServerSettings(Section):
    host: Host
    port: Port = 3306
    replication_host: Host | None = None
    replication_user: str | None = None
    replication_password: Secret | None = None
    priority: Priority = 100
    weight: Annotated[int, Field(ge=0, le=256)] = 1

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    @property
    def replication_address(self) -> Address:
        return Address(self.replication_host or self.host, self.port)


class ClusterSettings(Section):
    mode: Mode = "observe"
    timing: TimingName = "steady"
    user: str
    password: Secret
    replication_user: str | None = None
    replication_password: Secret | None = None
    servers: Annotated[dict[Name, ServerSettings], Field(min_length=1, max_length=MAX_SERVERS)]

    durability: Literal["lossless", "async"] = "lossless"
    allow_data_loss: bool = False
    acks: Annotated[int, Field(ge=1)] = 1
    without_ackers: Literal["degrade", "block"] = "degrade"
    evict_after: Duration = TIMINGS["steady"].evict_after
    degrade_after: Duration = TIMINGS["steady"].degrade_after
    failure_timeout: Annotated[Duration, Field(ge=0.2)] = TIMINGS["steady"].failure_timeout
    failover_cooldown: Duration = 600.0
    drain_timeout: Annotated[Duration, Field(gt=0)] = 3.0
    fence: Command | None = None
    fence_timeout: Annotated[Duration, Field(gt=0)] = 30.0

    rejoin: Literal["quarantine", "rebuild"] = "quarantine"
    rebuild_command: Command | None = None
    rebuild_timeout: Annotated[Duration, Field(gt=0)] = 86400.0

    heartbeat_table: TableName = "meta.heartbeat"
    max_lag: Annotated[Duration, Field(ge=0.2)] = TIMINGS["steady"].max_lag
    hard_max_lag: Duration = 60.0
    min_readers: Annotated[int, Field(ge=0)] = 1
    read_from_primary: Literal["fallback", "never"] = "fallback"
    errant_readers: Literal["keep", "drain"] = "keep"

    @model_validator(mode="before")
    @classmethod
    def _take_defaults_from_timing(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("timing") != "fast":
            return given
        keys = ("failure_timeout", "evict_after", "degrade_after", "max_lag")
        return {key: getattr(TIMINGS["fast"], key) for key in keys} | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hard_max_lag < self.max_lag:
            raise ValueError("has a hard_max_lag below its max_lag; raise hard_max_lag")
        seen: dict[Address, str] = {}
        for name, server in self.servers.items():
            if (twin := seen.setdefault(server.address, name)) != name:
                raise ValueError(f"lists {server.address} twice, as {twin} and {name}; remove one")
            user = server.replication_user or self.replication_user
            if self.managed and not (user and (server.replication_password or self.replication_password)):
                raise ValueError(
                    f"needs replication_user and replication_password in {self.mode} mode, "
                    f"for the cluster or for {name}"
                )
        if self.managed and self.durability == "lossless" and self.acks >= len(self.servers):
            raise ValueError(f"needs more than {self.acks} server(s) for acks = {self.acks}; add a replica")
        return self

    @property
    def managed(self) -> bool:
        return self.mode in ("manual", "auto")

    @property
    def poll_interval(self) -> float:
        return self.failure_timeout / 10

    def replication_account(self, server: str) -> str:
        return self.servers[server].replication_user or self.replication_user or ""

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
        )


class TokenSettings(Section):
    name: Name
    role: Role
    token: Token


class ApiSettings(Section):
    listen: HostPort = Address("127.0.0.1", 7480)
    tokens: Annotated[list[TokenSettings], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({entry.token for entry in self.tokens}) < len(self.tokens):
            raise ValueError("has the same token twice; give each holder its own")
        return self


class StoreSettings(Section):
    path: FilePath = Path("/var/lib/tillerman/controller.db")


class AlertSettings(Section):
    urls: list[Secret] = Field(default_factory=list)
    min_severity: Severity = "notice"


class ControllerSettings(Section):
    api: ApiSettings
    store: StoreSettings = StoreSettings()
    alerts: AlertSettings = AlertSettings()
    clusters: Annotated[dict[Name, ClusterSettings], Field(min_length=1)]
