"""Clears a server's errant GTIDs. No row is changed."""

import asyncio

from tillerman_controller.operations.run import Run
from tillerman_controller.replication.decide import acker_set, errant
from tillerman_controller.rules import announce
from tillerman_core.gtid import GtidSet
from tillerman_core.refusals import Refusal
from tillerman_service.tasks import now


class ErrantRepair(Run):
    async def carry_out(self) -> None:
        situation, name, gtids = self.look(), self.target, GtidSet.parse(self.operation.request.accept_errant or "")
        status, primary, databases = situation.status(name), situation.primary, self.cluster.databases
        if status is None or primary is None:
            raise Refusal.REPAIR_LOST_A_SERVER(server=name)

        if gtids.flavor == "mysql":
            await self.begin("commit_empty_transactions", f"{gtids} on {situation.state.primary}")
            await databases[situation.primary_name].commit_empty_transactions(gtids)
        else:
            self.change(
                acker_set.without_proof(situation, [name]).state.protection,
                situation.state.channels.to_be_started(name),
            )
            await self.begin("reset_binlog_state", f"{gtids} on {name}")
            await databases[name].replace_binlog_state(
                gtids,
                primary.executed,
                detached=not situation.follows_primary(status),
                was_reset=name in situation.state.history.reset_as_primary,
            )

        await self.begin("verify")
        await self._look_twice()
        situation = self.look()
        # A comparison alone never clears a quarantined server's set, so the repaired part is taken out first.
        situation = errant.review(errant.with_verdicts(situation, {name: situation.errant(name) - gtids}))
        if left := situation.errant(name):
            raise Refusal.STILL_ERRANT(server=name, left=left)
        ended = self.operation.ended("succeeded", situation.snapshot.wall)
        await self.cluster.save(situation.state.recording(ended), [announce.outcome(ended, situation.state)], ended)

    async def _look_twice(self) -> None:
        """Wait for two answers since the repair, because the errant check may use the older of a server's last two.

        This retries, because a server is often silent while its replication threads stop.
        """
        repaired_at, settings = now(), self.cluster.settings
        while now() - repaired_at < 2 * settings.failure_timeout:
            await self.cluster.look_afresh()
            track = self.cluster.observer.tracks[self.target]
            if track.status and track.previous and track.previous.asked_at >= repaired_at:
                return
            await asyncio.sleep(settings.poll_interval / 10)
