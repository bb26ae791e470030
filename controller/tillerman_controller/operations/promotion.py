"""The checklist of every promotion: a failover, a switchover, an adoption, and a move of the writer.

Whatever can fail comes before the commit point, and until then the operation can be undone. After it, the loop's
ordinary repair opens the new primary and attaches the replicas. So a controller that dies at any moment leaves either
an operation to undo, or a state to converge on.
"""

from abc import abstractmethod
from typing import NamedTuple

from tillerman_controller.model.situation import Situation
from tillerman_controller.operations import hooks
from tillerman_controller.operations.run import Run
from tillerman_controller.rules import announce, outcomes
from tillerman_core.observation import ServerStatus


class Promoted(NamedTuple):
    # The state in this situation has the new primary.
    situation: Situation
    # The new primary's position, for display, and whether it is proved to have every acknowledged write.
    position: str
    lossless: bool


class Promotion(Run):
    """Each kind of promotion overrides the steps that it needs."""

    async def carry_out(self) -> None:
        await self.isolate_lost_primary()
        await hooks.before_promotion(self)
        await self.close_working_primary()
        candidate = await self.catch_up()
        await self._commit(await self.last_checks(candidate))

    async def isolate_lost_primary(self) -> None:
        """Stop a dead, unreachable or stalled primary from acknowledging writes, and choose its successor."""

    async def close_working_primary(self) -> None:
        """Stop the writes on a primary that still responds."""

    @abstractmethod
    async def catch_up(self) -> ServerStatus:
        """Wait until the candidate has applied every acknowledged write. Returns its status from then."""

    @abstractmethod
    async def last_checks(self, candidate: ServerStatus) -> Promoted:
        """Raise `Refused`, or return the state that has the candidate as its primary."""

    async def _commit(self, promoted: Promoted) -> None:
        """The commit point is this one write to the store."""
        self.stop_if_cancelled()
        self.state = outcomes.committed(promoted.situation, f"{self.target} at {promoted.position}", promoted.lossless)
        await self.store(announce.changes(self.cluster.state, promoted.situation))
