"""The documents of the REST API."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from tillerman_controller.alerts import messages
from tillerman_controller.model.controls import Hold, Silence
from tillerman_controller.model.events import Event
from tillerman_controller.model.members import Maintenance
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    death,
    errant_notes,
    feeds,
    rebuilds,
)
from tillerman_controller.routing import hosts, routes
from tillerman_controller.rules import consumers, permission, readiness
from tillerman_core import advice
from tillerman_core.route import DEFAULT_GROUP, Mode, ReaderGroup
from tillerman_core.settings.controller import LimitSettings
from tillerman_core.settings.values import SEVERITIES, Address, Severity
from tillerman_core.topology import ForeignKind, Topology
from tillerman_core.transactions import Effect, Extract


class Readiness(BaseModel):
    ready: bool
    reasons: list[str]
    candidate: str | None


class ChannelDocument(BaseModel):
    name: str
    source: str
    running: bool


class Obstacles(BaseModel):
    """Why the controller keeps a server from each job. Null if it does not. Lag is judged by the agents."""

    to_reads: str | None
    to_acknowledging: str | None
    to_promotion: str | None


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
    applier_error: str | None
    stalled: bool
    evicted: bool
    spare: bool
    added: bool = Field(description="It was added at run time, and is not in the settings file")
    maintenance: Maintenance | None
    drained: bool
    needs_rebuild: str | None
    rebuild: Operation | None
    site: str | None
    member_state: str | None = Field(description="Where the servers have a view of one another, its state in that")
    obstacles: Obstacles
    transfer_since: datetime | None = Field(description="Since when it has been receiving a state transfer")
    outside_channels: list[ChannelDocument] = Field(description="They are never changed")
    consumers: list[str] = Field(description="Who reads its binlog and is no member, as USER@HOST")


class AgentDocument(BaseModel):
    name: str
    site: str | None
    connected: bool
    proxy_healthy: bool
    vip: str | None
    holds_vip: bool
    epoch: int
    writer: str | None
    readers: list[str]
    reader_groups: dict[str, list[str]]
    draining: list[str] = Field(
        description="The servers that take no new reads here, and still have sessions that read"
    )
    drained: bool
    paused: bool
    pinned: str | None


class GroupDocument(ReaderGroup):
    overridden: list[str] = Field(description="The keys whose values were set at run time")


class ConditionDocument(BaseModel):
    kind: str
    severity: Severity
    message: str
    server: str | None
    runbook: str


class ClusterDocument(BaseModel):
    name: str
    leader: str | None = Field(description="The URL of the controller that leads it")
    health: Literal["ok", "warning", "page"] = Field(description="The severity of the worst condition")
    age_seconds: float | None = Field(description="Since the controller last heard from a server, or failed to")
    primary: str | None
    epoch: int
    mode: Mode
    topology: Topology | ForeignKind
    not_managed: str | None = Field(description="Why the cluster can only be observed or followed")
    protected: bool
    failover_ready: Readiness
    servers: list[ServerDocument]
    agents: list[AgentDocument]
    reader_groups: dict[str, GroupDocument]
    operation: Operation | None
    pause: Hold | None
    silence: Silence | None
    removed: list[str] = Field(description="The servers that were removed at run time")
    problems: list[str]
    conditions: list[ConditionDocument] = Field(description="All that is wrong, the worst first")


class ChangeDocument(ClusterDocument):
    """The cluster after the change; after a dry run, as it still is."""

    dry_run: bool
    plan: list[str]


class ForecastDocument(BaseModel):
    cluster: str
    topology: Topology | ForeignKind
    primary: str | None
    candidate: str | None = Field(description="Null if nothing would be promoted unasked")
    reasons: list[str]
    lossless: bool = Field(description="Whether it is proved that no acknowledged write would be lost")
    failure_timeout: float = Field(description="How long a silent primary is waited for. A killed one is not")
    commands: list[str] = Field(description="What the page would advise, if nothing would be promoted")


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
    rebuild_reason: str | None = Field(description="Why its data is replaced. Null if it can catch up")
    rebuild: Operation | None


class ClusterList(BaseModel):
    clusters: list[ClusterDocument]


def describe_cluster(s: Situation, wrong: list[Event], leader: str | None) -> ClusterDocument:
    assessed = readiness.forecast(s)
    worst_first = sorted(wrong, key=lambda event: -SEVERITIES.index(event.severity))
    asked = [track.asked_at for track in s.snapshot.servers.values() if track.asked_at is not None]
    has_no_writer = s.has_looked and (s.primary is None or s.primary.read_only) and s.state.operation is None
    is_paged = has_no_writer or any(event.severity == "page" for event in wrong)
    return ClusterDocument(
        name=s.name,
        leader=leader,
        health="page" if is_paged else "warning" if wrong or not s.has_looked else "ok",
        age_seconds=round(s.snapshot.now - max(asked), 3) if asked else None,
        primary=s.state.primary,
        epoch=s.state.epoch,
        mode=s.settings.mode,
        topology=_topology(s),
        not_managed=permission.why_unmanaged(s),
        protected=s.state.protection.protected,
        failover_ready=Readiness(
            ready=not assessed.obstacles, reasons=assessed.obstacles, candidate=assessed.candidate
        ),
        servers=[_describe_server(s, name) for name in s.settings.servers],
        agents=[_describe_agent(s, name) for name in sorted(s.snapshot.agents)],
        reader_groups={
            name: GroupDocument(
                **dict(group),
                overridden=list(s.state.controls.limits.get(name, LimitSettings()).model_dump(exclude_none=True)),
            )
            for name, group in s.settings.groups().items()
        },
        operation=s.state.operation,
        pause=s.state.controls.pause,
        silence=s.state.controls.silence,
        removed=s.state.members.removed,
        problems=[event.message for event in wrong if event.kind != "not_ready"],
        conditions=[ConditionDocument(**vars(event), runbook=advice.entry_of(event.kind)) for event in worst_first],
    )


def _topology(s: Situation) -> Topology | ForeignKind:
    return s.state.foreign.kind if s.state.foreign else s.settings.topology


def describe_forecast(s: Situation) -> ForecastDocument:
    found, commands = readiness.forecast(s), []
    reasons = found.obstacles or found.plan + [
        f"{why}, so it would not follow" for why in hosts.would_not_follow(s).values()
    ]
    if found.obstacles and s.state.primary in s.settings.servers and (rehearsal := s.topology.rehearse_loss(s)):
        dead, outcome = rehearsal
        names, guide = messages.names_in(outcome.page, s, None), messages.advice_for(outcome.page, dead, None)
        reasons, commands = [outcome.cause], [command.format_map(names) for command in guide.commands]
    return ForecastDocument(
        cluster=s.name,
        topology=_topology(s),
        primary=s.state.primary,
        candidate=None if found.obstacles else found.candidate,
        reasons=reasons,
        lossless=s.state.primary in s.settings.servers and s.topology.is_lossless(s),
        failure_timeout=s.settings.failure_timeout,
        commands=commands,
    )


def describe_errant(s: Situation, name: str, gtids: str, extract: Extract) -> ErrantDocument:
    found = errant_notes.finding(s, name)
    return ErrantDocument(
        server=name,
        errant=gtids,
        effect=extract.effect,
        count=extract.count,
        transactions=[TransactionDocument(**vars(one)) for one in extract.transactions],
        gone=str(extract.gone),
        growing=errant_notes.is_growing(s, name),
        acknowledged=bool(gtids) and errant_notes.is_silenced(s, name),
        saved_to=found.saved_to if found else None,
    )


def _describe_server(s: Situation, name: str) -> ServerDocument:
    status, failure, assessment = s.status(name), s.snapshot.servers[name].failure, s.topology.assess(s, name)
    role: Literal["primary", "replica", "quarantined", "unknown"] = "unknown"
    if name == s.state.primary:
        role = "primary"
    elif s.is_quarantined(name):
        role = "quarantined"
    elif assessment.is_replica():
        role = "replica"
    return ServerDocument(
        name=name,
        address=str(s.settings.servers[name].address),
        role=role,
        reachable=status is not None,
        lag_seconds=s.lag_seconds(name) if status and role in ("primary", "replica") else None,
        errant=s.state.errant.sets.get(name, ""),
        acker=name in s.state.protection.ackers,
        read_only=status.read_only if status else None,
        source=s.source_of(status) if status else None,
        version=f"{status.flavor} {'.'.join(map(str, status.version))}" if status else None,
        gtids=str(status.executed) if status else None,
        error=str(failure) if failure else None,
        applier_error=status.source.applier_error or None if status and status.source else None,
        stalled=role == "primary" and s.topology.replicates_binlogs and death.stall(s) is not None,
        evicted=name in s.state.protection.locks.get(s.primary_name, {}) and name not in s.state.protection.ackers,
        spare=s.settings.servers[name].weight == 0,
        added=name in s.state.members.added,
        maintenance=s.state.members.maintenance.get(name),
        drained=role != "primary" and routes.is_drained(s, name),
        needs_rebuild=rebuilds.why_it_needs_a_rebuild(s, name) if role != "primary" else None,
        rebuild=s.state.rebuilds.running.get(name),
        site=s.settings.servers[name].site,
        member_state=assessment.member_state(),
        obstacles=Obstacles(
            to_reads=assessment.reads(s.state.route.writer if s.state.route else None).obstacle,
            to_acknowledging=assessment.obstacle_to_acknowledging(),
            to_promotion=assessment.obstacle_to_promotion(),
        ),
        transfer_since=s.state.component.transfers.get(name),
        outside_channels=[
            ChannelDocument(name=one.name, source=str(Address(one.host, one.port)), running=one.running)
            for one in (feeds.outside_channels(s, name, status) if status else ())
        ],
        consumers=[f"{one.user}@{one.host}" for one in consumers.of(s, name)],
    )


def _describe_agent(s: Situation, name: str) -> AgentDocument:
    host, connected = s.snapshot.agents[name].report, name in s.live_agents()
    report = host.clusters[s.name]
    return AgentDocument(
        name=name,
        site=host.site,
        connected=connected,
        proxy_healthy=connected and host.proxy_healthy,
        vip=host.vip,
        holds_vip=connected and host.holds_vip,
        epoch=report.epoch,
        writer=report.writer,
        readers=report.readers.get(DEFAULT_GROUP, []),
        reader_groups=report.readers,
        draining=report.draining,
        drained=host.drained,
        paused=report.paused,
        pinned=report.pinned,
    )
