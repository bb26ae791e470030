"""The documents of the REST API."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from tillerman_controller.decide import controls, death, healing, readiness
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import Hold, Maintenance, Operation, StoredEvent
from tillerman_core.route import Mode
from tillerman_core.transactions import Effect, Extract


class Readiness(BaseModel):
    ready: bool
    reasons: list[str]
    candidate: str | None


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
    stalled: bool
    evicted: bool
    spare: bool
    # It was added at run time, and is not in the settings file.
    added: bool
    maintenance: Maintenance | None
    drained: bool
    needs_rebuild: str | None
    rebuild: Operation | None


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
    pause: Hold | None
    # Servers that were removed at run time. The settings file may still list them.
    removed: list[str]
    problems: list[str]


class TransactionDocument(BaseModel):
    gtid: str
    time: datetime
    tables: list[str]
    statements: list[str]
    effect: Effect


class ErrantDocument(BaseModel):
    server: str
    errant: str
    effect: Effect
    count: int
    transactions: list[TransactionDocument]
    gone: str
    growing: bool
    acknowledged: bool
    saved_to: str | None


class AdditionDocument(BaseModel):
    # Why its data is replaced with the primary's. Null if it can catch up.
    rebuild_reason: str | None
    rebuild: Operation | None


class ClusterList(BaseModel):
    clusters: list[ClusterDocument]


class EventPage(BaseModel):
    events: list[StoredEvent]
    # Pass it as `before` to get older events. Null on the last page.
    next: int | None


def describe_cluster(s: Situation, problems: list[str]) -> ClusterDocument:
    assessed = readiness.assess(s)
    live = s.live_agents()
    return ClusterDocument(
        name=s.name,
        primary=s.state.primary,
        epoch=s.state.epoch,
        mode=s.settings.mode,
        protected=s.state.protected,
        failover_ready=Readiness(ready=not assessed.reasons, reasons=assessed.reasons, candidate=assessed.candidate),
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
        pause=s.state.pause,
        removed=s.state.removed,
        problems=problems,
    )


def describe_errant(s: Situation, name: str, gtids: str, extract: Extract) -> ErrantDocument:
    found = healing.finding(s, name)
    return ErrantDocument(
        server=name,
        errant=gtids,
        effect=extract.effect,
        count=extract.count,
        transactions=[TransactionDocument(**vars(one)) for one in extract.transactions],
        gone=str(extract.gone),
        growing=healing.is_growing(s, name),
        acknowledged=bool(gtids) and healing.is_silenced(s, name),
        saved_to=found.saved_to if found else None,
    )


def _describe_server(s: Situation, name: str) -> ServerDocument:
    status, failure = s.status(name), s.snapshot.servers[name].failure
    role: Literal["primary", "replica", "quarantined", "unknown"] = "unknown"
    if name == s.state.primary:
        role = "primary"
    elif s.is_quarantined(name):
        role = "quarantined"
    elif status and s.source_of(status):
        role = "replica"
    return ServerDocument(
        name=name,
        address=str(s.settings.servers[name].address),
        role=role,
        reachable=status is not None,
        lag_seconds=s.lag_seconds(name) if status and role in ("primary", "replica") else None,
        errant=s.state.errant.get(name, ""),
        acker=name in s.state.ackers,
        read_only=status.read_only if status else None,
        source=s.source_of(status) if status else None,
        version=f"{status.flavor} {'.'.join(map(str, status.version))}" if status else None,
        gtids=str(status.executed) if status else None,
        error=str(failure) if failure else None,
        stalled=role == "primary" and death.stall(s) is not None,
        evicted=name in s.state.locks.get(s.state.primary or "", {}) and name not in s.state.ackers,
        spare=s.settings.servers[name].weight == 0,
        added=name in s.state.added,
        maintenance=s.state.maintenance.get(name),
        drained=role != "primary" and controls.is_drained(s, name),
        needs_rebuild=healing.why_it_needs_a_rebuild(s, name) if role != "primary" else None,
        rebuild=s.state.rebuilds.get(name),
    )
