"""Implements `operations.topology.Topology` for Galera, whose only operation is a move of the writer."""

from tillerman_controller.galera.decide import health, review, view, writer
from tillerman_controller.galera.decide.assessment import MemberAssessment
from tillerman_controller.model.operation import OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Job
from tillerman_controller.operations import writes
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.promotion import Promoted, Promotion
from tillerman_controller.operations.run import Run
from tillerman_controller.routing import routes
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal


class Galera:
    replicates_binlogs = False
    find_primary = staticmethod(review.find_primary)
    review = staticmethod(review.review)
    assess = staticmethod(MemberAssessment)
    forecast = staticmethod(health.forecast)
    conditions = staticmethod(health.conditions)
    notices = staticmethod(health.notices)

    def is_lossless(self, situation: Situation) -> bool:
        return situation.state.protection.protected

    def rehearse_loss(self, situation: Situation) -> None:
        """Return None, because the outcome depends on the view that the members form, which cannot be foreseen."""

    def check_offers(self, situation: Situation, job: Job) -> None:
        if job == "adding a server":
            raise Refusal.GALERA_ADDS_MEMBERS_ITSELF()
        raise Refusal.GALERA_HAS_NO_ERRANT_CHECK(situation)

    async def plan(self, cluster: Cluster, situation: Situation, kind: OperationKind, request: Request) -> Plan:
        return writer.plan(situation, kind, request)

    def begin(self, cluster: Cluster, kind: OperationKind) -> Run:
        return _WriterMove(cluster)


class _WriterMove(Promotion):
    """Moves the writer by changing the route. No member is reconfigured."""

    async def isolate_lost_primary(self) -> None:
        if self.operation.kind == "failover":
            self.state = routes.publish(self.look(), writer=None).state
            await self.begin("bar_writes")

    async def close_working_primary(self) -> None:
        if self.operation.kind == "switchover":
            await writes.hold(self)

    async def catch_up(self) -> ServerStatus:
        """Wait for the new writer to catch up, so that clients can read there what they wrote on the old one."""
        await self.begin("apply", self.target)
        database = self.cluster.databases[self.target]
        return await self.ask(self.target, database.catch_up_with_galera(self.cluster.settings.drain_timeout))

    async def last_checks(self, candidate: ServerStatus) -> Promoted:
        situation = self.look()
        if obstacle := MemberAssessment(situation, self.target).obstacle_to_promotion(self.operation.request):
            raise Refusal.NOT_ELIGIBLE(server=self.target, obstacle=obstacle)
        assert candidate.galera is not None
        lossless = situation.state.component.history_doubt is None and not view.is_split(situation)
        return Promoted(writer.promote(situation, self.target), str(candidate.galera.committed), lossless)
