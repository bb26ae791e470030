"""The one assessment of a server: whether it may serve reads, acknowledge commits, and be promoted, and why not."""

from dataclasses import dataclass

from tillerman_controller.model.operation import AUTOMATIC, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Reads
from tillerman_controller.replication.decide import chains, death, errant_notes, feeds, preparedness
from tillerman_controller.routing import reach
from tillerman_controller.rules import permission
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus, Source

_NO_BINLOG = "keeps no binlog of what it replicates; set log_bin and log_slave_updates"
_HIDDEN = "is reached by no proxy host"
_STOPPING = "is about to be stopped by its host"
_NO_PLUGINS = "lacks the semi-sync plugins"


@dataclass(frozen=True)
class ReplicaAssessment:
    """Implements `model.topology.Assessment` for replication."""

    situation: Situation
    name: str

    def reads(self, writer: str | None) -> Reads:
        situation, name, status = self.situation, self.name, self.situation.status(self.name)
        before = situation.state.route.readers.get(name) if situation.state.route else None
        # A weight of 0 lets the server's current readers finish.
        draining, full = None if before is None else 0, Reads(situation.settings.servers[name].weight)
        if name == situation.state.primary:
            # Until it opens, a new primary keeps the reads that it had.
            return Reads(None if name == writer else before, "is the primary")
        if situation.is_quarantined(name) or situation.is_down(name):
            return Reads(None, "is quarantined" if situation.is_quarantined(name) else "is unreachable")
        if obstacle := self._is_out_of_service() or (_STOPPING if status and status.is_stopping else None):
            return Reads(draining, obstacle)
        if status is None or name in situation.state.channels.interrupted or name in situation.snapshot.changing:
            weight = 0 if before is None and situation.state.route and situation.state.route.writer == name else before
            return Reads(weight, None if weight else "has not been seen to replicate yet")
        if status.group:
            return full if status.group.serves else Reads(None, f"is {self.member_state()} in its group")
        if status.source is None or situation.source_of(status) is None:
            return Reads(draining, "replicates from no member")
        if not status.source.applier_running:
            return Reads(0, "has a stopped applier")
        if obstacle := _is_incomplete_on_purpose(status.source):
            return Reads(0, obstacle)
        return Reads(0, "has errant transactions") if self._is_too_errant_for_reads() else full

    def obstacle_to_acknowledging(self) -> str | None:
        is_acker = self.name in self.situation.state.protection.ackers
        return self.bar_to_acknowledging() or (None if is_acker else self.shortcoming_as_acker())

    def shortcoming_as_acker(self) -> str | None:
        """Why it could not hand on what it acknowledges. An acker is given `evict_after` to get over that."""
        situation, name, status = self.situation, self.name, self.situation.status(self.name)
        if situation.errant(name):
            return "has errant transactions"
        if status is None or status.source is None:
            return None
        if name in situation.state.protection.ackers and status.can_acknowledge:
            is_failing = situation.stuck_for(name) >= max(
                situation.settings.evict_after, situation.settings.failure_timeout
            )
        else:
            is_to_be_started = situation.state.channels.interrupted.get(name) and not status.source.applier_error
            is_failing = situation.is_stuck(name) or not (status.source.applier_running or is_to_be_started)
        return "does not apply what it receives" if is_failing else None

    def bar_to_acknowledging(self) -> str | None:
        situation, name, status = self.situation, self.name, self.situation.status(self.name)
        if status is None:
            return "is unreachable"
        if name == situation.state.primary or not situation.wants_semi_sync:
            return "is the primary" if situation.wants_semi_sync else "uses no semi-sync"
        if obstacle := "is quarantined" if situation.is_quarantined(name) else self._is_out_of_service():
            return obstacle
        if chains.is_chained(situation, name):
            return f"is chained to {chains.wanted_source(situation, name)}"
        if feeds.stays_detached(situation, name, status) or status.has_running_channel:
            return "has a channel that is not tillerman's"
        if not (status.semi_sync.installed and status.logs_updates):
            return _NO_BINLOG if status.semi_sync.installed else _NO_PLUGINS
        if (source := status.source) is None:
            return None if status.read_only else "is writable"
        if (
            source.receiver == "stopped"
            and not source.applier_running
            and name not in situation.state.channels.interrupted
        ):
            return "has been stopped by someone"
        if situation.follows_primary(status):
            obstacle = "cannot get what it needs from the primary" if source.receiver_gave_up else None
        else:
            obstacle = "has an applier that is blocked" if cannot_be_moved(situation, name, status) else None
        return _is_incomplete_on_purpose(source) or obstacle

    def obstacle_to_passing_on(self, request: Request = AUTOMATIC) -> str | None:
        """Return why the server can neither be promoted nor pass its transactions to a candidate, or None."""
        situation, name, status = self.situation, self.name, self.situation.status(self.name)
        if status is None:
            return situation.why_no_status(name)
        if work := situation.work_on(name):
            return work
        if name in situation.state.history.strangers:
            return "does not share the primary's history"
        if situation.is_quarantined(name):
            return "is quarantined"
        if status.binlog_closed:
            return "has stopped writing its binlog; restart it"
        if not accepts(request, name, situation.errant(name)):
            return f"has errant transactions: {situation.errant(name)}"
        if not status.logs_updates:
            return _NO_BINLOG
        source = status.source
        if name in situation.state.channels.stranded:
            return "waits for its feed to be moved"
        if source is None and status.read_only and not situation.primary_is_open:
            # This is a former primary that has not been attached yet.
            return "has not been fenced yet" if name in situation.state.members.unfenced else None
        if chains.is_chained(situation, name) and not situation.follows_primary(status):
            return f"is chained to {chains.wanted_source(situation, name)}"
        if source is None or not situation.in_replica_role(name, status):
            return f"does not replicate from {situation.state.primary}"
        if obstacle := _is_incomplete_on_purpose(source):
            return obstacle
        if not source.uses_gtids:
            return "does not replicate by GTID"
        if not source.applier_running and status.has_backlog:
            return f"has a backlog and a stopped applier ({source.applier_error or how_to_start_applier(status)})"
        return None

    def obstacle_to_promotion(self, request: Request = AUTOMATIC) -> str | None:
        situation, name, status = self.situation, self.name, self.situation.status(self.name)
        if name == situation.state.primary:
            return "is the primary already"
        is_last_resort = request.to == name and situation.primary is None
        can_be_put_off = (
            not request.automatic and situation.primary_is_open and not death.grounds_for_failover(situation)
        )
        lacks_plugins = situation.wants_semi_sync and status is not None and not status.semi_sync.installed
        return (
            self.obstacle_to_passing_on(request)
            or situation.snapshot.obstacles_to_leading.get(name)
            or permission.ruled_out(situation, name, request)
            or (_NO_PLUGINS if lacks_plugins else None)
            or (_HIDDEN if reach.is_cut_from_every_host(situation, name) and not is_last_resort else None)
            or (_STOPPING if status and status.is_stopping and not is_last_resort else None)
            or (preparedness.refused_followers(situation, name) if can_be_put_off else None)
        )

    def obstacle_to_commits(self) -> str | None:
        if reach.no_host_hears(self.situation, self.name):
            return _HIDDEN
        return "is stalled" if death.stall(self.situation) else None

    def has_caught_up(self) -> bool:
        situation, name = self.situation, self.name
        status, primary = situation.settled(name), situation.primary_track.previous
        if status and status.group:
            return status.group.serves
        if status is None or status.source is None or primary is None or situation.primary is None:
            return False
        source, lag = status.source, situation.lag_seconds(name)
        is_replicating = (
            chains.is_in_place(situation, name, status) and source.receiver == "running" and source.applier_running
        )
        if not is_replicating or name in situation.state.rebuilds.running:
            return False
        if not situation.compares_gtids:
            return lag is not None and lag <= situation.settings.max_lag
        is_near = lag is not None and lag <= situation.settings.max_lag / 2 + source.delay
        executed = primary.status.executed
        return (is_near or status.has_applied(executed)) and status.has_received(executed)

    def is_replica(self) -> bool:
        status = self.situation.status(self.name)
        return bool(status and (self.situation.source_of(status) or status.group))

    def member_state(self) -> str | None:
        group = status.group if (status := self.situation.status(self.name)) else None
        return group.state + " in a minority" * (group.state == "online" and not group.has_majority) if group else None

    def _is_out_of_service(self) -> str | None:
        if self.situation.is_away(self.name):
            return self.situation.work_on(self.name) or "is in maintenance"
        return "needs binlogs that the primary has purged" if self.situation.lacks_binlogs(self.name) else None

    def _is_too_errant_for_reads(self) -> bool:
        situation, name = self.situation, self.name
        if not situation.errant(name) or situation.settings.errant_readers == "keep":
            return False
        return situation.settings.errant_readers == "drain" or errant_notes.may_have_changed_data(situation, name)


def _is_incomplete_on_purpose(source: Source) -> str | None:
    if source.delay:
        return f"is delayed by {source.delay} s on purpose"
    return "has a replication filter" if source.filtered else None


def accepts(request: Request, server: str, errant: GtidSet) -> bool:
    """Whether `errant` is empty, or the request accepts it by naming this server and exactly this set."""
    return not errant or (request.to == server and GtidSet.parse(request.accept_errant or "") == errant)


def cannot_be_moved(situation: Situation, name: str, status: ServerStatus) -> bool:
    """Whether this is a MariaDB replica with a blocked applier. Re-pointing would stop it, so it is left to finish."""
    applying = status.source is not None and status.source.applier_running
    return status.flavor == "mariadb" and applying and situation.is_stuck(name)


def how_to_start_applier(status: ServerStatus) -> str:
    if status.flavor == "mariadb" and status.source and status.source.receiver == "stopped":
        return "START REPLICA would discard its relay log; start it as the manual's Operations page says"
    # Add the caution, because the receiver may have stopped by the time that the alert is read.
    caution = ", while its receiver is not stopped" * (status.flavor == "mariadb")
    return f"start it{caution}: {status.on_own_channel('START REPLICA SQL_THREAD')}"
