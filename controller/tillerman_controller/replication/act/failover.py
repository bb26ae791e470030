"""A failover, from top to bottom, in the order of the checklist in `operations/promotion.py`.

Why it loses no acknowledged write:
1. The primary tells a client OK only once `acks` of the stored ackers have the write (`decide/protection.py`).
2. The receivers are stopped. Once all but `acks - 1` of the ackers have stopped, the old primary cannot acknowledge
   a write, even if it is alive. `promotion.doubt_about_data` counts them, in the view that `Situation.among` gives.
3. Between them, the stopped ackers hold every acknowledged write. The successor is given all that the fullest of them
   has, or the failover is refused (`decide/promotion.py`).
4. It applies that, and is checked for errant transactions. Only then is it stored as the primary (`decide/commit.py`).
"""

import contextlib
from dataclasses import replace
from functools import partial

from tillerman_controller.model.changes import Fence
from tillerman_controller.model.operation import Plan
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations import hooks
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.promotion import Promoted, Promotion
from tillerman_controller.replication.act import steps
from tillerman_controller.replication.decide import candidates, death, errant, history, promotion
from tillerman_controller.routing import routes
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal
from tillerman_service.commands import CommandError
from tillerman_service.tasks import now

# The candidate is not asked again if it has shown, within this many seconds, that it has applied everything.
_FRESH_FOR = 0.02


class Failover(Promotion):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        # Each replica's status from when its receiver stopped, after which it acknowledges nothing. `catch_up` replaces
        # the candidate's with its status once it has applied everything.
        self._stopped: dict[str, ServerStatus] = {}
        self._donor: str | None = None
        # What the candidate and its donor had received when they were chosen.
        self._received: dict[str, GtidSet] = {}

    async def isolate_lost_primary(self) -> None:
        self._bar_writes()
        await self._fence()
        await self._revoke()
        if self.operation.has_begun("fence_stalled"):
            # Ask again: it may have closed its binlog, and acknowledged writes without one, before the fence held.
            await self._check_has_logged_everything()
        await self._choose_successor()
        # An acker that was not seen to stop may go on acknowledging for the old primary.
        if not self.operation.has_begun("fence"):
            await self._run_fence_command_if_needed(self._look_at_the_stopped())

    def _bar_writes(self) -> None:
        self.state = routes.publish(history.for_failover(self.look()), writer=None).state
        self.note_step("bar_writes")

    async def _fence(self) -> None:
        """Begin to fence the old primary if it still answers, so that its clients fail at once and do not hang.

        In a protected cluster it is `_revoke` that prevents a loss. In any other, the settings' `fence` is run.
        """
        if self.look().primary:
            self.stop_if_cancelled()
            await self.store()
        if (situation := self.look()).primary:
            if not death.evidence_of_death(situation):
                await self._check_has_logged_everything()
                self.change(replace(self.state.tenure, fence_begun=True))
                await self.begin("fence_stalled", self.old_primary)
            self.cluster.repairs.start([Fence(self.old_primary)], row=None)
        await self._run_fence_command_if_needed(self.look())

    async def _check_has_logged_everything(self) -> None:
        """Refuse if the primary has closed its binlog. A full disk may do that just before it stalls the commits."""
        old = self.old_primary
        if not self.operation.request.accept_data_loss and await self.cluster.databases[old].has_closed_its_binlog():
            raise Refusal.BINLOG_CLOSED_BEFORE_FAILOVER(server=old)

    async def _run_fence_command_if_needed(self, situation: Situation) -> None:
        """Run the `fence` command if stopping the receivers is not enough to stop the old primary's writes."""
        if not situation.settings.fence or situation.topology.is_lossless(situation):
            return
        await self.begin("fence", self.old_primary)
        try:
            await self.cluster.run_command(situation.settings.fence, self.old_primary, situation.settings.fence_timeout)
        except CommandError as error:
            if not self.operation.request.accept_data_loss:
                raise Refusal.FENCE_FAILED(situation, server=self.old_primary, error=error) from None
            await self.show_progress(f"failed: {error}")

    async def _revoke(self) -> None:
        self.change(replace(self.state.tenure, revoked=True))
        self._stopped = await steps.revoke(self)
        situation = self._look_at_the_stopped()
        found = {
            name: errant.check_without_primary(situation, name, status).errant for name, status in self._stopped.items()
        }
        self.state = errant.with_verdicts(situation, found).state

    async def _choose_successor(self) -> None:
        """Choose the best replica that nothing, such as a backup's lock, keeps from becoming the primary.

        If there is none, wait until one is free or the best has applied its relay log. Then choose again, or refuse.
        """
        situation = self._look_at_the_stopped()
        choose = partial(promotion.choose_successor, request=self.operation.request)

        async def plan_for_a_free_one() -> Plan | None:
            with contextlib.suppress(Refused):
                return await steps.plan_for_one_that_can_lead(self.cluster, situation, choose)
            return None

        if (plan := await plan_for_a_free_one()) is None:
            best = choose(situation).candidate
            await self.begin("apply", best)
            await steps.apply(
                self, best, candidates.received(situation, best), meanwhile=lambda _: plan_for_a_free_one()
            )
            plan = await steps.plan_for_one_that_can_lead(self.cluster, situation, choose)
        self._take_up(situation, plan)

    def _take_up(self, situation: Situation, plan: Plan) -> None:
        self._received = {name: candidates.received(situation, name) for name in (plan.candidate, plan.donor) if name}
        reasons, self._donor = [self.operation.reasons[0], *plan.reasons], plan.donor
        self.state = self.state.recording(replace(self.operation, target=plan.candidate, reasons=reasons))

    async def catch_up(self) -> ServerStatus:
        if self.operation.has_begun("before_promotion"):
            steps.stop_if_primary_is_back(self)
        name = self.target
        self.note_step("apply", name)
        if self._donor or name in self.state.channels.relaxed or not self._has_just_shown_all_applied():
            self.stop_if_cancelled()
            await self.store()
            status = await steps.apply_quickly(self, name, self._received[name], unless=self._choose_one_that_is_ready)
            if self.target != name:
                await hooks.before_promotion(self)
                return await self.catch_up()
            if self._donor:
                status = await self._fetch_the_rest_from(self._donor, self._received[self._donor])
            self._stopped[name] = status
        return self._stopped[name]

    async def _choose_one_that_is_ready(self) -> bool:
        """If the candidate's applier gets nowhere, turn to a replica that has applied all that it waits for."""
        if not (ready := promotion.ready_in_place_of(self.look(), self.target, self._stopped, self.operation.request)):
            return False
        self._stopped |= ready
        situation, blocked = self._look_at_the_stopped(), {self.target: "has an applier that gets nowhere"}

        def choose(tried: Situation) -> Plan:
            tried = tried.passing_over(tried.snapshot.obstacles_to_leading | blocked)
            return promotion.choose_successor(tried, self.operation.request)

        with contextlib.suppress(Refused):
            if (plan := await steps.plan_for_one_that_can_lead(self.cluster, situation, choose)).candidate in ready:
                self._take_up(situation, plan)
                return True
        return False

    def _has_just_shown_all_applied(self) -> bool:
        """Whether the candidate has just reported that it has applied all that it received.

        That does not count after the `fence` command or the `before_promotion` hook, since either may write to it.
        """
        last, status = self.cluster.observer.tracks[self.target].last, self._stopped.get(self.target)
        if last is None or last.status is not status or self.operation.has_begun("fence", "before_promotion"):
            return False
        return now() - last.answered_at < _FRESH_FOR and last.status.has_applied(self._received[self.target])

    async def _fetch_the_rest_from(self, donor: str, gtids: GtidSet) -> ServerStatus:
        name, database = self.target, self.cluster.databases[self.target]
        await self.begin("catch_up", f"{name} from {donor}")
        await steps.apply_quickly(self, donor, gtids)
        # The candidate has applied all that it acknowledged, so its relay log is no longer needed as proof.
        self.change(self.state.channels.to_be_started(name), self.state.protection.with_marks({name: []}))
        await self.store()
        await database.attach(self.cluster.settings.upstream(name, donor), acknowledge=False, start_applier=True)
        await steps.apply_quickly(self, name, gtids)
        status = await self.ask(name, database.stop_receiver())
        return await steps.apply(self, name, status.received)

    async def last_checks(self, candidate: ServerStatus) -> Promoted:
        situation = self._look_at_the_stopped()
        try:
            promoted = steps.promoted(
                self, situation, candidate, errant.check_without_primary(situation, self.target, candidate)
            )
        except Refused:
            # The errant sets and the choice may not be stored yet, and they explain the refusal.
            await self.store()
            raise
        # Leaving a sick primary must not bar the failover of a dead one.
        if self.operation.request.leaves_sick_primary:
            return promoted
        cooling_down = replace(situation.state.controls, last_failover_at=situation.snapshot.wall)
        return promoted._replace(situation=promoted.situation.with_parts(cooling_down))

    def _look_at_the_stopped(self) -> Situation:
        return self.look().among(self._stopped)
