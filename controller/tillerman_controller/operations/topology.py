"""The one protocol behind which a topology stands."""

from typing import Protocol

from tillerman_controller.model.operation import OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Rules
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import Run


class Topology(Rules, Protocol):
    async def plan(self, cluster: Cluster, situation: Situation, kind: OperationKind, request: Request, /) -> Plan:
        """For a person's request. It may try things on the servers, changes none, and raises `Refused`."""

    def begin(self, cluster: Cluster, kind: OperationKind, /) -> Run:
        """For the operation that is stored."""
