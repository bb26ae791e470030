"""Settings, stored state and a snapshot together, with the questions that every rule asks of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

from tillerman_controller.model.events import Event
from tillerman_controller.model.snapshot import AgentContact, Snapshot, Track
from tillerman_controller.model.state import ClusterState, Part
from tillerman_controller.model.topology import Rules
from tillerman_core.conditions import Condition
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerError, ServerStatus, Source
from tillerman_core.recognition import member_at
from tillerman_core.route import ClusterReport
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.topology import Channel
from tillerman_core.wording import fill_in

_LONGEST_STALL = 1.5


@dataclass(frozen=True)
class Situation:
    name: str
    settings: ClusterSettings
    state: ClusterState
    snapshot: Snapshot
    topology: Rules
    # True if the settings file's mode would manage the cluster, but `settings` has the mode `follow` instead.
    mode_overruled: bool = False
    # Members that were deleted from the settings file. They stay until they have been removed safely.
    struck: frozenset[str] = frozenset()

    def with_parts(self, *parts: Part) -> "Situation":
        """A situation in which these parts of the state are replaced. Nothing is written to the store."""
        return self.with_state(self.state.with_parts(*parts))

    def with_state(self, state: ClusterState) -> "Situation":
        return self if state is self.state else replace(self, state=state)

    def report(self, condition: Condition, server: str | None = None, /, key: str = "", **facts: object) -> Event:
        """Say that a condition holds. It is announced when its key first appears, and ends when a pass lacks that."""
        kind, message = condition.kind, fill_in(condition.message, self, facts | {"server": server})
        key = key or (f"{kind}:{server}" if server else kind)
        return Event(kind=kind, severity=condition.severity, message=message, server=server, condition=key)

    def passing_over(self, obstacles: dict[str, str]) -> "Situation":
        return replace(self, snapshot=replace(self.snapshot, obstacles_to_leading=obstacles))

    def among(self, stopped: Mapping[str, ServerStatus]) -> "Situation":
        """Show each replica as it was when its receiver stopped. A replica not in `stopped` counts as unreachable."""
        tracks, at = dict(self.snapshot.servers), self.snapshot.now
        for name in self.others:
            track = tracks[name]
            if name in stopped and track.last:
                tracks[name] = replace(track, last=replace(track.last, status=stopped[name]), failure=None)
            elif track.status and track.status.source and self.in_replica_role(name, track.status):
                tracks[name] = track.failed(at, ServerError("silent", "its receiver could not be stopped"), at)
        return replace(self, snapshot=replace(self.snapshot, servers=tracks))

    @property
    def wants_semi_sync(self) -> bool:
        """Whether the settings ask for lossless semi-sync. That does not say that the cluster is protected now."""
        return self.settings.durability == "lossless" and self.topology.replicates_binlogs

    @property
    def compares_gtids(self) -> bool:
        """Whether the servers' GTID sets can be compared, to tell how much of the primary's history each has."""
        foreign = self.state.foreign
        return self.topology.replicates_binlogs and (foreign is None or foreign.kind == "replica_set")

    @property
    def has_looked(self) -> bool:
        return all(track.asked_at is not None for track in self.snapshot.servers.values())

    @property
    def may_repair(self) -> bool:
        return self.settings.managed and (self.state.controls.pause is None or self.state.unfinished)

    @property
    def may_operate(self) -> bool:
        """Whether the mode allows operations. On Galera `follow` does too, since a move changes only the proxies."""
        return self.settings.managed or (self.settings.mode == "follow" and not self.topology.replicates_binlogs)

    def is_quarantined(self, server: str) -> bool:
        return server in self.state.errant.quarantined or self.cannot_be_compared(server)

    def cannot_be_compared(self, server: str) -> bool:
        """Whether the server's GTIDs say nothing about how much of the primary's data it has."""
        return server in self.state.rebuilds.half_done or server in self.state.history.strangers

    def is_away(self, server: str) -> bool:
        """Whether the server is in maintenance or being rebuilt, and so is not a reader, an acker or a candidate."""
        return server in self.state.members.maintenance or server in self.state.rebuilds.running

    def may_heal(self, server: str) -> bool:
        maintenance = self.state.members.maintenance.get(server)
        return server not in self.state.rebuilds.running and (maintenance is None or maintenance.phase == "returning")

    def is_left_alone(self, server: str) -> bool:
        """Whether a person or a rebuild is working on the server, so that repair should leave it alone."""
        maintenance, rebuild = self.state.members.maintenance.get(server), self.state.rebuilds.running.get(server)
        if rebuild:
            return rebuild.steps[-1].name not in ("check", "leave", "compare")
        return maintenance is not None and maintenance.phase == "away"

    def is_leaving_for_work(self, server: str) -> bool:
        """Whether a rebuild or a rewind needs the server's receiver stopped. A rewind's last step needs it running."""
        work = self.state.rebuilds.running.get(server)
        return work is not None and not work.has_begun("compare")

    def work_on(self, server: str) -> str | None:
        if (work := self.state.rebuilds.running.get(server)) is None:
            return None
        return "is being rewound" if work.kind == "rewind" else "is being rebuilt"

    def lacks_binlogs(self, server: str) -> GtidSet:
        """Return the GTIDs that the server still needs and that the primary has purged from its binlogs."""
        primary = self.primary
        if (
            primary is None
            or not self.compares_gtids
            or not primary.purged
            or (status := self.status(server)) is None
            or self.can_follow(server, status, primary)
            or (self.follows_its_own_source(server, status) and self.status(self.source_of(status)))
        ):
            return EMPTY
        return primary.purged - status.received

    def can_follow(self, server: str, status: ServerStatus, source: ServerStatus) -> bool:
        """Whether the binlogs of `source` go back far enough for the server to replicate from it."""
        is_former_primary = status.source is None and status.flavor == "mariadb"
        return status.has_received(source.purged) or (
            is_former_primary and self.clean_received(server, status).reaches(source.purged)
        )

    def read_before_primary(self, server: str) -> ServerStatus | None:
        """Return the server's newest status that arrived before the primary's latest status was requested."""
        primary, track = self.primary_track.last, self.snapshot.servers[server]
        if primary is None or track.status is None:
            return None
        for sample in (track.last, track.previous):
            if sample and sample.answered_at <= primary.asked_at and sample.status.boot == track.status.boot:
                return sample.status
        return None

    def seconds_since(self, moment: datetime) -> float:
        return (self.snapshot.wall - moment).total_seconds()

    def status(self, server: str | None) -> ServerStatus | None:
        """The server's latest answer, if its latest attempt succeeded."""
        track = self.snapshot.servers.get(server or "")
        return track.status if track else None

    @cached_property
    def reachable(self) -> dict[str, ServerStatus]:
        """The latest answer of each server whose latest attempt succeeded."""
        return {name: status for name in self.settings.servers if (status := self.status(name))}

    @cached_property
    def last_seen(self) -> dict[str, ServerStatus]:
        """The latest answer of each server that has ever answered."""
        return {name: track.last.status for name, track in self.snapshot.servers.items() if track.last}

    @property
    def locked_out(self) -> dict[str, str]:
        """The replicas whose accounts are locked on the primary, or are about to be, and those accounts."""
        return self.state.protection.locks.get(self.primary_name, {})

    def quiet_for(self, server: str) -> float:
        """How long the server's receiver has heard nothing."""
        return self.snapshot.now - self.snapshot.servers[server].quiet_since

    def settled(self, server: str | None) -> ServerStatus | None:
        """Like `status`, but None if a change by this controller may have made the status out of date."""
        return None if server in self.snapshot.changing else self.status(server)

    def is_stalled_by_a_change(self, server: str) -> bool:
        """Whether the server has just gone silent during a repair. MySQL does that while semi-sync is turned off."""
        track = self.snapshot.servers[server]
        is_silent = track.failure is not None and track.failure.kind == "silent"
        is_recent = self.snapshot.now - track.failing_since < _LONGEST_STALL
        return server in self.snapshot.changing and is_silent and is_recent

    @property
    def primary_name(self) -> str:
        """The primary's name, or an empty string if there is no primary."""
        return self.state.primary or ""

    @property
    def primary_track(self) -> Track:
        return self.snapshot.servers[self.primary_name]

    @cached_property
    def primary(self) -> ServerStatus | None:
        return self.status(self.state.primary)

    @property
    def primary_history(self) -> GtidSet:
        """All the GTIDs that the primary is known to have had, whether or not it answers now."""
        last, record = self.primary_track.last, self.state.tenure.record
        return GtidSet.parse(record.gtids if record else "") | (last.status.executed if last else EMPTY)

    @property
    def primary_is_open(self) -> bool:
        """Whether the primary answers, and has been seen writable since its last restart."""
        return self.primary is not None and self.primary.boot == self.state.tenure.opened_boot

    @property
    def primary_can_be_copied(self) -> bool:
        """Whether a rebuild may copy the primary. Under `block`, a primary may need that before it can open."""
        if self.primary is None or self.source_of(self.primary):
            return False
        is_reopening = not self.primary_is_open and self.primary.semi_sync.source_on
        is_opening = self.state.journal_epoch < self.state.epoch or is_reopening
        awaits_ackers = self.settings.without_ackers == "block" and is_opening
        return (self.primary_is_open and not self.primary.read_only) or awaits_ackers

    def primary_last_seen_at_work(self) -> datetime | None:
        track = self.snapshot.servers.get(self.primary_name)
        if track is None or track.last is None or track.last.status.read_only:
            return None
        moments = filter(None, (track.stalled_since, track.waiting_since, track.last.answered_at))
        return self.snapshot.wall - timedelta(seconds=self.snapshot.now - min(moments, default=0.0))

    @cached_property
    def others(self) -> list[str]:
        return [name for name in self.settings.servers if name != self.state.primary]

    def replicas(self) -> Iterator[tuple[str, ServerStatus]]:
        """The reachable servers that are set up to replicate from the primary."""
        for name in self.others:
            if (status := self.status(name)) and self.follows_primary(status):
                yield name, status

    def in_replica_role(self, name: str, status: ServerStatus) -> bool:
        """Whether the server replicates from the primary, or tillerman has interrupted its replication."""
        return self.follows_primary(status) or name in self.state.channels.interrupted

    def source_of(self, status: ServerStatus) -> str | None:
        """The member of the cluster that this server replicates from."""
        return self.member_at(status.source) if status.source else None

    def member_at(self, source: Source | Channel) -> str | None:
        return member_at(source, self.settings.servers, self.last_seen.items())

    def follows_primary(self, status: ServerStatus) -> bool:
        return self.state.primary is not None and self.source_of(status) == self.state.primary

    def follows_its_own_source(self, name: str, status: ServerStatus) -> bool:
        """Whether the server replicates from the `source` in its settings, and that is a replica out of quarantine."""
        source = self.settings.servers[name].source
        return source in self.others and self.source_of(status) == source and not self.is_quarantined(source or "")

    def errant(self, server: str) -> GtidSet:
        return GtidSet.parse(self.state.errant.sets.get(server, ""))

    def clean_received(self, server: str, status: ServerStatus) -> GtidSet:
        """Return the GTIDs of the primary's history that the server has received, whether applied or not."""
        apart = self.errant(server) | self.fed_directly(server, status)
        applied = (status.executed - apart) | status.restored_at
        return applied | (status.source.fetched - apart) if status.source else applied

    def has_got(self, server: str, status: ServerStatus, gtids: GtidSet) -> bool:
        """Whether the server has received `gtids` from the primary's history.

        Its errant transactions are left out, since on MariaDB a local write can advance the same sequence number.
        """
        return status.has_received(gtids) and self.clean_received(server, status).reaches(gtids)

    def origins_of(self, channel: Channel) -> set[str]:
        return channel.origins - self.member_origins

    @cached_property
    def member_origins(self) -> set[str]:
        seen = {status.origin for status in self.last_seen.values()}
        return seen | set(map(str, self.state.members.server_ids.values()))

    def stranded_origins(self, server: str) -> set[str]:
        return {origin for feed in self.state.channels.stranded.get(server, ()) for origin in feed.origins}

    def fed_directly(self, server: str, status: ServerStatus) -> GtidSet:
        """Return the GTIDs that an outside channel gave this server but not the primary. The set may still grow."""
        if not status.other_channels and server not in self.state.channels.stranded:
            return EMPTY
        origins = self.stranded_origins(server).union(
            *(self.origins_of(channel) for channel in status.other_channels if channel.running)
        )
        last, record = self.primary_track.last, self.state.tenure.record
        through_primary = last.status.executed if last else GtidSet.parse(record.gtids if record else "")
        return status.received.of_origins(origins) - through_primary

    def why_no_status(self, server: str) -> str:
        """Why nothing is known of the server now, as words that follow its name."""
        failure = self.snapshot.servers[server].failure
        if failure and failure.answered:
            return f"{'refuses the login' if failure.kind == 'denied' else 'answers with an error'} ({failure})"
        return f"is unreachable ({failure or 'not yet asked'})"

    def is_down(self, server: str) -> bool:
        """Whether the server refuses connections or has been unreachable for a while, and is not just slow once."""
        track = self.snapshot.servers[server]
        if track.failure is None or track.failure.answered:
            return False
        waited = self.snapshot.now - track.failing_since
        return track.failure.kind == "refused" or waited >= self.settings.failure_timeout / 2

    def stuck_for(self, server: str) -> float:
        """How long the server has had a backlog, and has applied nothing."""
        track = self.snapshot.servers[server]
        return track.last.answered_at - track.stuck_since if track.last and track.stuck_since is not None else 0.0

    def is_stuck(self, server: str) -> bool:
        return self.stuck_for(server) >= self.settings.failure_timeout

    def lag_seconds(self, server: str) -> float | None:
        """Return the lag that the agents measure with pt-heartbeat, or else the lag that the replica reports."""
        if server == self.state.primary:
            return 0.0 if self.primary else None
        views = (agent.report.clusters[self.name].servers.get(server) for agent in self.live_agents().values())
        measured = [view.lag_seconds for view in views if view and view.reachable and view.lag_seconds is not None]
        if measured:
            return min(measured)
        status = self.status(server)
        return status.source.lag_seconds if status and status.source else None

    def live_agents(self) -> dict[str, AgentContact]:
        return {name: agent for name, agent in self.snapshot.agents.items() if agent.is_live(self.snapshot.now)}

    def serving_reports(self) -> dict[str, ClusterReport]:
        """What each live agent whose proxy answers reports about this cluster."""
        hosts = self.live_agents().items()
        return {name: agent.report.clusters[self.name] for name, agent in hosts if agent.report.proxy_healthy}
