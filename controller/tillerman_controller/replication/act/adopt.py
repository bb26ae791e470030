"""Takes a server that someone has promoted by hand as the primary, after the errant check."""

from tillerman_controller.operations.promotion import Promoted, Promotion
from tillerman_controller.replication.act import steps
from tillerman_controller.replication.decide import adoption, errant
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal


class Adoption(Promotion):
    async def close_working_primary(self) -> None:
        """Stop the receivers, so that no replica acknowledges the old primary's commits if it is still alive."""
        await steps.revoke(self)

    async def catch_up(self) -> ServerStatus:
        """Stop the adopted server's receiver, and read it after the others. It is writable already, so do not wait."""
        await self.cluster.observer.refresh(name for name in self.cluster.settings.servers if name != self.target)
        self._before = self.look()
        return await self.ask(self.target, self.cluster.databases[self.target].stop_receiver())

    async def last_checks(self, candidate: ServerStatus) -> Promoted:
        situation, name, request = self._before, self.target, self.operation.request
        if candidate.read_only:
            raise Refusal.READ_ONLY_AGAIN(server=name)
        adoption.check_nothing_known_is_lost(situation, request, candidate)
        if candidate.flavor == "mariadb" and not request.accept_data_loss:
            known, table = adoption.history_before(situation, name), situation.settings.heartbeat_table
            if gtid := await self.cluster.databases[name].first_overtaken_write(candidate, known, table):
                raise adoption.skipped_write_refusal(name, gtid)
        verdict = adoption.check_adopted(situation, name, candidate)
        # What other servers replicated from the adopted server is now part of the history, and no longer errant.
        kept = candidate.executed - verdict.errant
        cleared = {
            other: EMPTY for other in situation.state.errant.sets if other != name and situation.errant(other) <= kept
        }
        return steps.promoted(self, errant.with_verdicts(situation, cleared), candidate, verdict)
