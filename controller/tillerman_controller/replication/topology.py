"""Implements `operations.topology.Topology` for replication."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tillerman_controller.model.operation import OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Job
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import Run
from tillerman_controller.replication.act import rewind, steps
from tillerman_controller.replication.act.adopt import Adoption
from tillerman_controller.replication.act.errant_repair import ErrantRepair
from tillerman_controller.replication.act.failover import Failover
from tillerman_controller.replication.act.switchover import Switchover
from tillerman_controller.replication.decide import (
    adoption,
    candidates,
    conditions,
    forecast,
    healing,
    notices,
    primary,
    promotion,
    rebuilds,
    review,
    rewinds,
)
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_core.errors import Refused
from tillerman_core.refusals import Refusal

_RUNS: dict[OperationKind, Callable[[Cluster], Run]] = {
    "failover": Failover,
    "switchover": Switchover,
    "errant_repair": ErrantRepair,
    "adopt": Adoption,
}


class Replication:
    replicates_binlogs = True
    find_primary = staticmethod(primary.find)
    review = staticmethod(review.review)
    assess = staticmethod(ReplicaAssessment)
    is_lossless = staticmethod(forecast.is_lossless)
    rehearse_loss = staticmethod(forecast.rehearse_loss)
    forecast = staticmethod(forecast.of)
    conditions = staticmethod(conditions.of)
    notices = staticmethod(notices.of)

    def check_offers(self, situation: Situation, job: Job) -> None:
        if job == "the errant check" and not situation.compares_gtids:
            raise Refusal.NO_ERRANT_CHECK(situation)

    async def plan(self, cluster: Cluster, situation: Situation, kind: OperationKind, request: Request) -> Plan:
        match kind:
            case "failover":
                return await _plan_failover(cluster, situation, request)
            case "switchover":
                await cluster.examiner.refresh(situation.state.primary)
                examined = replace(situation.snapshot, preparedness=cluster.examiner.findings())
                situation = replace(situation, snapshot=examined)
                plan = partial(promotion.plan_switchover, request=request)
                return await steps.plan_for_one_that_can_lead(cluster, situation, plan, beside_repairs=True)
            case "adopt":
                return adoption.plan_adoption(situation, request)
            case "rebuild":
                return rebuilds.plan(situation, request)
            case "rewind":
                return await rewind.try_plan(cluster, situation, rewinds.plan(situation, request))
            case "errant_repair":
                return healing.plan_repair(situation, request)

    def begin(self, cluster: Cluster, kind: OperationKind) -> Run:
        return _RUNS[kind](cluster)


async def _plan_failover(cluster: Cluster, situation: Situation, request: Request) -> Plan:
    plan = partial(promotion.plan_failover, request=request)
    try:
        return await steps.plan_for_one_that_can_lead(cluster, situation, plan, beside_repairs=True)
    except Refused:
        # No candidate is free now. If the best one has a backlog, go ahead, since one may come free while it applies.
        best = plan(situation)
        status = situation.status(best.candidate)
        if status is None or status.has_applied(candidates.received(situation, best.candidate)):
            raise
        return best
