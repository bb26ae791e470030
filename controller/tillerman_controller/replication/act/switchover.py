"""A switchover, in the order of the checklist in `operations/promotion.py`. It never turns into a failover."""

import asyncio
import contextlib

from tillerman_controller.observe.pace import HALF_A_PROMOTION
from tillerman_controller.operations import writes
from tillerman_controller.operations.promotion import Promoted, Promotion
from tillerman_controller.replication.act import steps
from tillerman_controller.replication.decide import candidates, errant, feeds, scheduled_events
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.refusals import Refusal
from tillerman_service.tasks import now

_DROP_PATIENCE = 0.1
# A candidate is close behind if it applies all that the primary has within this many seconds.
_CLOSE_BEHIND, _MOST_TRIES_TO_CLOSE_IN = 0.02, 10


class Switchover(Promotion):
    # The old primary's status just after it was made read-only.
    _closed: ServerStatus

    async def close_working_primary(self) -> None:
        # Start a new binlog: the source scans its newest one for each new replica, and the first commit waits for that.
        await self.cluster.databases[self.target].rotate_binlog()
        await self._check_can_lead()
        await self._stop_scheduled_events()
        await self._let_candidate_close_in()
        self.cluster.observer.put_off_routine_looks(HALF_A_PROMOTION)
        await writes.hold(self)
        await self.begin("read_only", self.old_primary)
        self._closed = await self._make_read_only()
        self._check_has_logged_everything()

    async def _let_candidate_close_in(self) -> None:
        """Wait for a moment at which the candidate has little to apply, since held writes would wait for that."""
        if self.operation.request.automatic:
            return  # The primary is of no use, or is about to stop.
        gives_up_at = now() + self.cluster.settings.drain_timeout
        for _ in range(_MOST_TRIES_TO_CLOSE_IN):
            self.stop_if_cancelled()
            await self.cluster.observer.refresh([self.old_primary])
            began, primary = now(), self.look().primary
            if primary is None or began >= gives_up_at:
                return
            seconds = min(gives_up_at - began + _CLOSE_BEHIND, steps.WAIT_SLICE)
            await self.ask(
                self.target, self.cluster.databases[self.target].wait_until_applied(primary.executed, seconds)
            )
            if now() - began < _CLOSE_BEHIND:
                return

    async def _check_can_lead(self) -> None:
        if obstacle := await steps.obstacle_to_leading(self.cluster, self.target):
            raise Refusal.NOT_ELIGIBLE(server=self.target, obstacle=obstacle)

    async def _stop_scheduled_events(self) -> None:
        """Disable the events, because MariaDB lets a privileged one write despite read_only. Repair enables them."""
        database = self.cluster.databases[self.old_primary]
        status, situation = await database.read_schedule_afresh(), self.look()
        schedule = (
            scheduled_events.recording(situation, status) if situation.primary_is_open else situation
        ).state.schedule
        self.change(schedule.to_be_started() if status.schedule.running else schedule)
        await self.store()
        if status.schedule.running:
            # Repair tries again on the former primary, and reports a privilege that is missing.
            with contextlib.suppress(ServerError):
                await database.switch_events(status.schedule.running, on=False)

    async def _make_read_only(self) -> ServerStatus:
        return await self.ask(self.old_primary, self.cluster.databases[self.old_primary].make_read_only())

    def _check_has_logged_everything(self) -> None:
        """Refuse if the primary has closed its binlog, because no replica has what it committed without a GTID."""
        if self._closed.binlog_closed:
            raise Refusal.BINLOG_CLOSED_BEFORE_SWITCHOVER(server=self.old_primary)

    async def catch_up(self) -> ServerStatus:
        self.note_step("apply", self.target)
        deadline = now() + self.cluster.settings.drain_timeout
        applied = await steps.apply(self, self.target, self._closed.executed, deadline)
        # The clients of a primary that is cut off cannot hang up, and their row locks would block its applier.
        if applied.replicated_temporary_tables or self.operation.request.cannot_drain:
            await self._end_sessions(deadline)
        stopped = await (self._revoke_while_fed() if feeds.of_primary(self.look()) else steps.revoke(self))
        if self.target not in stopped:
            raise Refusal.RECEIVER_NOT_STOPPED(server=self.target)
        return stopped[self.target]

    async def _end_sessions(self, deadline: float) -> None:
        """Close the old primary's clients before the commit point, since each logs a DROP on exit despite read_only."""
        emptied = await self.ask(self.old_primary, self.cluster.databases[self.old_primary].close_clients())
        # A session that just disconnected may still log its DROP. Wait only briefly: a crash leaves tables for good.
        gives_up_at = now() + _DROP_PATIENCE
        while (await steps.apply(self, self.target, emptied.executed, deadline)).replicated_temporary_tables:
            if now() > gives_up_at:
                return
            await asyncio.sleep(_DROP_PATIENCE / 20)
            emptied = await self._make_read_only()

    async def _revoke_while_fed(self) -> dict[str, ServerStatus]:
        """Stop the candidate's receiver last, once it has all that the others have. A feed writes despite read_only."""
        new, deadline = self.target, now() + self.cluster.settings.drain_timeout
        stopped, situation = await steps.revoke(self, but_for=new), self.look()
        for name in stopped:
            await steps.apply(self, new, candidates.received(situation, name), deadline)
        if last := (await steps.stop_receivers(self, [new])).get(new):
            stopped[new] = await steps.apply(self, new, situation.clean_received(new, last), deadline)
        return stopped

    async def last_checks(self, candidate: ServerStatus) -> Promoted:
        await self._check_can_lead()
        # The candidate was read first and the primary second, so the difference either way is exact.
        primary, situation = await self._make_read_only(), self.look()
        written = primary.executed.without_origins(feeds.origins(feeds.of_primary(situation)))
        if primary.boot != self._closed.boot or not candidate.has_applied(written):
            raise Refusal.PRIMARY_STILL_WRITTEN(server=self.old_primary)
        found = errant.against_live_primary(candidate.executed, primary)
        return steps.promoted(self, situation, candidate, ErrantVerdict(self.target, candidate.executed, found))
