"""The messages between controller and agent. Unknown fields are ignored, so versions can mix."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Mode = Literal["observe", "follow", "manual", "auto"]
MAX_MESSAGE_BYTES = 1 << 20


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class RouteServer(Message):
    host: str
    port: int
    server_id: int | None = None


class LagLimits(Message):
    max_lag: float
    hard_max_lag: float
    min_readers: int = 1
    read_from_primary: Literal["fallback", "never"] = "fallback"


class Route(Message):
    cluster: str
    epoch: int
    revision: int
    mode: Mode
    servers: dict[str, RouteServer]
    writer: str | None
    # The writer finishes its open transactions, and new ones wait.
    hold: bool = False
    # Weights. A reader of weight 0 is drained; a server that is not named is cut.
    readers: dict[str, int]
    limits: LagLimits
    heartbeat_table: str
    failure_timeout: float

    @property
    def version(self) -> tuple[int, int]:
        return self.epoch, self.revision


class RoutePush(Message):
    routes: list[Route]


class ServerView(Message):
    reachable: bool
    lag_seconds: float | None = None


class ClusterReport(Message):
    # The route that the proxy really has.
    epoch: int = 0
    revision: int = 0
    writer: str | None = None
    readers: list[str] = []
    # Connections still at work on the writer, counted during a hold.
    writer_busy: int = 0
    # Seconds since the writer's pt-heartbeat row was last seen to advance.
    heartbeat_age: float | None = None
    servers: dict[str, ServerView] = {}
    # What a person should know, by a stable key.
    problems: Annotated[dict[str, str], Field(max_length=50)] = {}


class Report(Message):
    proxy_healthy: bool
    holds_vip: bool
    vip: str | None = None
    clusters: dict[str, ClusterReport] = {}
