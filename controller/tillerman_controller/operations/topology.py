"""The protocol that each topology implements."""

from typing import Protocol

from tillerman_controller.model.operation import OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Rules
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import Run


class Topology(Rules, Protocol):
    async def plan(self, cluster: Cluster, situation: Situation, kind: OperationKind, request: Request, /) -> Plan:
        """Plan a person's request, or raise `Refused`. This may run tests on the servers, but changes none of them."""

    def begin(self, cluster: Cluster, kind: OperationKind, /) -> Run:
        """Create the `Run` for the stored operation."""
