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
from tillerman_controller.replication.decide import acknowledgements, death, errant_notes, feeds, rebuilds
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
    expected_outage_seconds: float | None = Field(
        description="How long writes would stop if the primary were killed now. A silent one adds failure_timeout"
    )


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
    # It has been let in, and does not count as an acker yet.
    joins_the_ackers: bool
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
    rebuild: Operation | None = Field(description="The rebuild or the rewind that is running on it")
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
    health: Literal["ok", "warning", "page"] = Field(
        description="That of the worst condition; never ok while writes stop"
    )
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


def describe_cluster(situation: Situation, wrong: list[Event], leader: str | None) -> ClusterDocument:
    controls, state = situation.state.controls, situation.state
    assessed = readiness.forecast(situation)
    worst_first = sorted(wrong, key=lambda event: -SEVERITIES.index(event.severity))
    asked = [track.asked_at for track in situation.snapshot.servers.values() if track.asked_at is not None]
    return ClusterDocument(
        name=situation.name,
        leader=leader,
        health=_health(situation, wrong),
        age_seconds=round(situation.snapshot.now - max(asked), 3) if asked else None,
        primary=state.primary,
        epoch=state.epoch,
        mode=situation.settings.mode,
        topology=_topology(situation),
        not_managed=permission.why_unmanaged(situation),
        protected=state.protection.protected and not acknowledgements.is_unheard(situation),
        failover_ready=Readiness(
            ready=not assessed.obstacles,
            reasons=assessed.obstacles,
            candidate=assessed.candidate,
            expected_outage_seconds=assessed.outage and round(assessed.outage, 2),
        ),
        servers=[_describe_server(situation, name) for name in situation.settings.servers],
        agents=[_describe_agent(situation, name) for name in sorted(situation.snapshot.agents)],
        reader_groups={
            name: GroupDocument(
                **dict(group), overridden=list(controls.limits.get(name, LimitSettings()).model_dump(exclude_none=True))
            )
            for name, group in situation.settings.groups().items()
        },
        operation=state.operation,
        pause=controls.pause,
        silence=controls.silence,
        removed=state.members.removed,
        problems=[event.message for event in wrong if event.kind != "not_ready"],
        conditions=[ConditionDocument(**vars(event), runbook=advice.entry_of(event.kind)) for event in worst_first],
    )


def _health(situation: Situation, wrong: list[Event]) -> Literal["ok", "warning", "page"]:
    operation, route = situation.state.operation, situation.state.route
    is_closed = situation.has_looked and _takes_no_writes(situation)
    is_unplanned = operation is None or operation.kind == "failover"
    if (is_closed and is_unplanned) or any(event.severity == "page" for event in wrong):
        return "page"
    is_held = operation is not None and route is not None and (route.hold or route.writer is None)
    return "warning" if wrong or is_closed or is_held or not situation.has_looked else "ok"


def _takes_no_writes(situation: Situation) -> bool:
    if situation.primary is None or situation.primary.read_only or acknowledgements.is_unheard(situation):
        return True
    return situation.topology.assess(situation, situation.primary_name).obstacle_to_commits() is not None


def _topology(situation: Situation) -> Topology | ForeignKind:
    return situation.state.foreign.kind if situation.state.foreign else situation.settings.topology


def describe_forecast(situation: Situation) -> ForecastDocument:
    found, commands = readiness.forecast(situation), []
    reasons = found.obstacles or found.plan + [
        f"{why}, so it would not follow" for why in hosts.would_not_follow(situation).values()
    ]
    if (
        found.obstacles
        and situation.state.primary in situation.settings.servers
        and (rehearsal := situation.topology.rehearse_loss(situation))
    ):
        dead, outcome = rehearsal
        names, guide = messages.names_in(outcome.page, situation, None), messages.advice_for(outcome.page, dead, None)
        reasons, commands = [outcome.cause], [command.format_map(names) for command in guide.commands]
    return ForecastDocument(
        cluster=situation.name,
        topology=_topology(situation),
        primary=situation.state.primary,
        candidate=None if found.obstacles else found.candidate,
        reasons=reasons,
        lossless=situation.state.primary in situation.settings.servers and situation.topology.is_lossless(situation),
        failure_timeout=situation.settings.failure_timeout,
        commands=commands,
    )


def describe_errant(situation: Situation, name: str, gtids: str, extract: Extract) -> ErrantDocument:
    found = errant_notes.finding(situation, name)
    return ErrantDocument(
        server=name,
        errant=gtids,
        effect=extract.effect,
        count=extract.count,
        transactions=[TransactionDocument(**vars(transaction)) for transaction in extract.transactions],
        gone=str(extract.gone),
        growing=errant_notes.is_growing(situation, name),
        acknowledged=bool(gtids) and errant_notes.is_silenced(situation, name),
        saved_to=found.saved_to if found else None,
    )


def _describe_server(situation: Situation, name: str) -> ServerDocument:
    status = situation.status(name)
    failure = situation.snapshot.servers[name].failure
    assessment = situation.topology.assess(situation, name)
    role: Literal["primary", "replica", "quarantined", "unknown"] = "unknown"
    if name == situation.state.primary:
        role = "primary"
    elif situation.is_quarantined(name):
        role = "quarantined"
    elif assessment.is_replica():
        role = "replica"
    has_ackers = situation.settings.managed and situation.wants_semi_sync
    is_wanted_as_acker = has_ackers and role == "replica" and assessment.obstacle_to_acknowledging() is None
    return ServerDocument(
        name=name,
        address=str(situation.settings.servers[name].address),
        role=role,
        reachable=status is not None,
        lag_seconds=situation.lag_seconds(name) if status and role in ("primary", "replica") else None,
        errant=situation.state.errant.sets.get(name, ""),
        acker=(acker := situation.state.protection.ackers.get(name)) is not None and not acker.is_newcomer,
        joins_the_ackers=acker.standing == "joining" if acker else is_wanted_as_acker,
        read_only=status.read_only if status else None,
        source=situation.source_of(status) if status else None,
        version=f"{status.flavor} {'.'.join(map(str, status.version))}" if status else None,
        gtids=str(status.executed) if status else None,
        error=str(failure) if failure else None,
        applier_error=status.source.applier_error or None if status and status.source else None,
        stalled=role == "primary" and situation.topology.replicates_binlogs and death.stall(situation) is not None,
        evicted=name in situation.locked_out and name not in situation.state.protection.ackers,
        spare=situation.settings.servers[name].weight == 0,
        added=name in situation.state.members.added,
        maintenance=situation.state.members.maintenance.get(name),
        drained=role != "primary" and routes.is_drained(situation, name),
        needs_rebuild=rebuilds.why_it_needs_a_rebuild(situation, name) if role != "primary" else None,
        rebuild=situation.state.rebuilds.running.get(name),
        site=situation.settings.servers[name].site,
        member_state=assessment.member_state(),
        obstacles=Obstacles(
            to_reads=assessment.reads(situation.state.route.writer if situation.state.route else None).obstacle,
            to_acknowledging=assessment.obstacle_to_acknowledging(),
            to_promotion=assessment.obstacle_to_promotion(),
        ),
        transfer_since=situation.state.component.transfers.get(name),
        outside_channels=[
            ChannelDocument(name=channel.name, source=str(Address(channel.host, channel.port)), running=channel.running)
            for channel in (feeds.outside_channels(situation, name, status) if status else ())
        ],
        consumers=[f"{reader.user}@{reader.host}" for reader in consumers.of(situation, name)],
    )


def _describe_agent(situation: Situation, name: str) -> AgentDocument:
    host, connected = situation.snapshot.agents[name].report, name in situation.live_agents()
    report = host.clusters[situation.name]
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
