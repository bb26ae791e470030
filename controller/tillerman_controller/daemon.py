"""Puts the controller together and runs it."""

import contextlib
import socket
from collections.abc import Iterator

import structlog
import uvicorn

from tillerman_controller.alerts import Alerts
from tillerman_controller.api.app import create_app
from tillerman_controller.cluster import Cluster
from tillerman_controller.runner import Runner
from tillerman_controller.store.sqlite import SqliteStore
from tillerman_core.errors import TillermanError
from tillerman_core.route import MAX_MESSAGE_BYTES
from tillerman_core.settings.controller import ClusterSettings, ControllerSettings
from tillerman_core.settings.values import Address
from tillerman_mysql.connection import Login
from tillerman_mysql.server import Server
from tillerman_service.tasks import first_of

log = structlog.get_logger()


class _ApiServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles signals itself."""
        yield


async def serve(settings: ControllerSettings) -> None:
    alerts = Alerts(settings.alerts)
    with contextlib.closing(SqliteStore(settings.store.path)) as store, _listen(settings.api.listen) as listener:
        runners = {
            name: Runner(Cluster(name, cluster, connect(name, cluster), store, alerts.tell))
            for name, cluster in settings.clusters.items()
        }
        for runner in runners.values():
            await runner.recover()
        config = uvicorn.Config(
            create_app(runners, store, settings.api.tokens),
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
        )
        log.info("the controller is listening", address=settings.api.listen, clusters=",".join(runners))
        await first_of(
            _ApiServer(config).serve([listener]), alerts.chat.run(), *(runner.run() for runner in runners.values())
        )


def connect(name: str, cluster: ClusterSettings) -> dict[str, Server]:
    password = cluster.password.get_secret_value()
    # A silent primary has to count as unreachable by the time that the replicas' silence is evidence.
    timeout = cluster.failure_timeout * 0.8
    return {
        server: Server(name, Login(entry.address, cluster.user, password), timeout)
        for server, entry in cluster.servers.items()
    }


def _listen(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise TillermanError(f"cannot listen on {address}: {error.strerror}; check api.listen") from None
