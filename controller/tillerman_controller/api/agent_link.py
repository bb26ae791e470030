"""The controller's end of an agent's connection: routes go down, reports come up."""

from collections.abc import Mapping

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from tillerman_controller.cluster import Cluster
from tillerman_core.route import Report, RoutePush
from tillerman_service.tasks import Bell, first_of

_POLICY_VIOLATION = 1008


class AgentLinks:
    def __init__(self, clusters: Mapping[str, Cluster]) -> None:
        self._clusters = clusters
        self._newest: dict[str, WebSocket] = {}

    async def serve(self, name: str, socket: WebSocket) -> None:
        await socket.accept()
        self._newest[name] = socket
        bell = Bell()
        served: dict[str, Cluster] = {}
        try:
            await first_of(self._hear(name, socket, served, bell), self._push(socket, served, bell))
        except (WebSocketDisconnect, RuntimeError):
            pass  # The agent has gone; Starlette raises RuntimeError for a send after that.
        finally:
            # An agent that reconnected may be heard again before its old connection is noticed to be dead.
            current = self._newest.get(name) is socket
            if current:
                del self._newest[name]
            for cluster in served.values():
                cluster.route_listeners.discard(bell)
                if current:
                    cluster.agents.lost(name)

    async def _hear(self, name: str, socket: WebSocket, served: dict[str, Cluster], bell: Bell) -> None:
        while True:
            try:
                report = Report.model_validate_json(await socket.receive_text())
            except (ValidationError, KeyError):
                await socket.close(_POLICY_VIOLATION, "not a report")
                return
            for cluster_name in report.clusters.keys() & self._clusters.keys():
                cluster = self._clusters[cluster_name]
                cluster.agents.heard(name, report)
                if cluster_name not in served:
                    served[cluster_name] = cluster
                    cluster.route_listeners.add(bell)
                    bell.ring()

    async def _push(self, socket: WebSocket, served: dict[str, Cluster], bell: Bell) -> None:
        while True:
            await bell.wait()
            routes = [cluster.state.route for cluster in served.values() if cluster.state.route]
            await socket.send_text(RoutePush(routes=routes).model_dump_json())
