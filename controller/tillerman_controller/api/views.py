"""The documents of the REST API."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tillerman_controller.decide import promotion
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import Operation, StoredEvent
from tillerman_core.gtid import GtidSet
from tillerman_core.route import Mode

GtidText = Annotated[str, AfterValidator(lambda text: str(GtidSet.parse(text)))]


class Body(BaseModel):
    # A misspelt `dry_run` must not start a real switchover.
    model_config = ConfigDict(extra="forbid", strict=True)


class PromotionBody(Body):
    to: Annotated[str, Field(max_length=63)] | None = None
    dry_run: bool = False
    accept_errant: GtidText | None = None
    accept_data_loss: bool = False


class ErrantRepairBody(Body):
    gtids: GtidText
    dry_run: bool = False


class Readiness(BaseModel):
    ready: bool
    reasons: list[str]


class ServerDocument(BaseModel):
    name: str
    address: str
    role: Literal["primary", "replica", "quarantined", "unknown"]
    reachable: bool
    lag_seconds: float | None
    errant: str
    acker: bool
    read_only: bool | None
    source: str | None
    version: str | None
    gtids: str | None
    error: str | None


class AgentDocument(BaseModel):
    name: str
    connected: bool
    proxy_healthy: bool
    holds_vip: bool
    epoch: int
    writer: str | None
    readers: list[str]


class ClusterDocument(BaseModel):
    name: str
    primary: str | None
    epoch: int
    mode: Mode
    protected: bool
    failover_ready: Readiness
    servers: list[ServerDocument]
    agents: list[AgentDocument]
    operation: Operation | None
    problems: list[str]


class ClusterList(BaseModel):
    clusters: list[ClusterDocument]


class EventPage(BaseModel):
    events: list[StoredEvent]
    # Pass it as `before` to get older events. Null on the last page.
    next: int | None


def describe_cluster(s: Situation, problems: list[str]) -> ClusterDocument:
    known = s.state.primary is None or s.state.primary in s.settings.servers
    reasons = promotion.reasons_not_ready(s) if known else ["the stored primary is not in the settings"]
    live = s.live_agents()
    return ClusterDocument(
        name=s.name,
        primary=s.state.primary,
        epoch=s.state.epoch,
        mode=s.settings.mode,
        protected=s.state.protected,
        failover_ready=Readiness(ready=not reasons, reasons=reasons),
        servers=[_describe_server(s, name) for name in s.settings.servers],
        agents=[
            AgentDocument(
                name=name,
                connected=name in live,
                proxy_healthy=name in live and sighting.report.proxy_healthy,
                holds_vip=name in live and sighting.report.holds_vip,
                epoch=sighting.report.clusters[s.name].epoch,
                writer=sighting.report.clusters[s.name].writer,
                readers=sighting.report.clusters[s.name].readers,
            )
            for name, sighting in sorted(s.snapshot.agents.items())
        ],
        operation=s.state.operation,
        problems=problems,
    )


def _describe_server(s: Situation, name: str) -> ServerDocument:
    status, failure = s.status(name), s.snapshot.servers[name].failure
    role: Literal["primary", "replica", "quarantined", "unknown"] = "unknown"
    if name == s.state.primary:
        role = "primary"
    elif name in s.state.quarantined:
        role = "quarantined"
    elif status and s.source_of(status):
        role = "replica"
    return ServerDocument(
        name=name,
        address=str(s.settings.servers[name].address),
        role=role,
        reachable=status is not None,
        lag_seconds=promotion.lag_seconds(s, name) if status and role in ("primary", "replica") else None,
        errant=s.state.errant.get(name, ""),
        acker=name in s.state.ackers,
        read_only=status.read_only if status else None,
        source=s.source_of(status) if status else None,
        version=f"{status.flavor} {'.'.join(map(str, status.version))}" if status else None,
        gtids=str(status.executed) if status else None,
        error=str(failure) if failure else None,
    )
