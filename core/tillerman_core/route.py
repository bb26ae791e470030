"""The messages between controller and agent. Unknown fields are ignored, so versions can mix."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tillerman_core.topology import Topology

Mode = Literal["observe", "follow", "manual", "auto"]
OrderKind = Literal["count", "take", "drain", "undrain"]
MAX_MESSAGE_BYTES = 1 << 20
MAX_NAMED_CLIENTS = 50
DEFAULT_GROUP = "default"
READER_GRACE = 5.0
# What an agent says may be stored. It is cut and not refused, so that one long error silences no agent.
_Word = Annotated[str, AfterValidator(lambda text: text[:200])]
_Sentence = Annotated[str, AfterValidator(lambda text: text[:1000])]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class RouteServer(Message):
    host: str
    port: int
    server_id: int | None = None
    flavor: str | None = None
    series: tuple[int, ...] = ()
    site: str | None = None
    channel: str = ""


class ReaderGroup(Message):
    # None stands for every server.
    members: list[str] | None = None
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
    # During a hold: disconnect the clients that still use the writer.
    cut: bool = False
    # Weights. A reader of weight 0 is drained; a server that is not named is cut.
    readers: dict[str, int]
    groups: dict[str, ReaderGroup]
    # How long a returning reader takes to reach its weight.
    ramp: float = 0.0
    # How long sessions may remain on a drained reader.
    reader_grace: float = READER_GRACE
    heartbeat_table: str
    failure_timeout: float
    topology: Topology = "replication"

    @property
    def version(self) -> tuple[int, int]:
        return self.epoch, self.revision

    @property
    def tightest_lag(self) -> float:
        return min(group.max_lag for group in self.groups.values())

    def members(self, group: str) -> dict[str, int]:
        members = self.groups[group].members
        return {name: weight for name, weight in self.readers.items() if members is None or name in members}


class Order(Message):
    """Something about the floating IP that a person has asked of one proxy host."""

    id: str
    kind: OrderKind
    by: str
    reason: str = ""


class Question(Message):
    """Which sessions on this host would hold up a switchover of the cluster for longer than `patience`?"""

    id: str
    cluster: str
    patience: float


class Answer(Message):
    # The id of an order, or of a question.
    order: str
    # The clients that are connected through the floating IP.
    connections: int = 0
    sessions: Annotated[list[_Sentence], Field(max_length=MAX_NAMED_CLIENTS + 1)] = []
    error: _Sentence | None = None


class RoutePush(Message):
    routes: list[Route]
    orders: list[Order] = []
    questions: list[Question] = []
    # The agent's clusters that this controller leads.
    leads: list[str]


class ServerView(Message):
    reachable: bool
    lag_seconds: float | None = None
    # For how many seconds it has not answered this host, or no new connection. An error from it is an answer.
    silent_for: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    # The error with which it turns this host's new connections away.
    refusal: _Sentence = ""


class ClusterReport(Message):
    # The route that the proxy really has.
    epoch: int = 0
    revision: int = 0
    writer: _Word | None = None
    readers: dict[str, list[str]] = {}
    # The servers that take no new reads, and still have sessions that read.
    draining: list[str] = []
    # From the arrival of the route that named this writer until the proxy had it.
    proxy_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    # During a hold: how many connections are still at work on the writer, and whose the first are.
    writer_busy: int = 0
    writer_clients: Annotated[list[_Sentence], Field(max_length=MAX_NAMED_CLIENTS)] = []
    # The proxy cannot tell of open transactions, so the writer has to be asked.
    hides_transactions: bool = False
    # Seconds since the writer's pt-heartbeat row was last seen to advance.
    heartbeat_age: float | None = None
    servers: dict[str, ServerView] = {}
    paused: bool = False
    pinned: _Word | None = None
    # What a person should know, by a stable key.
    problems: Annotated[dict[_Word, _Sentence], Field(max_length=50)] = {}


class Report(Message):
    proxy_healthy: bool
    holds_vip: bool
    vip: _Word | None = None
    site: _Word | None = None
    # Why it is not as fit for the address as a host can be.
    unfit: _Sentence | None = None
    preferred: bool = False
    drained: bool = False
    # Who has just asked for the address to come here.
    called_by: _Word | None = None
    # Those of the whole host.
    problems: Annotated[dict[_Word, _Sentence], Field(max_length=50)] = {}
    clusters: dict[str, ClusterReport] = {}
    answers: Annotated[list[Answer], Field(max_length=16)] = []
