"""Puts the controller together and runs it."""

import contextlib
import socket
from collections.abc import Iterator
from functools import partial

import structlog
import uvicorn

from tillerman_controller.alerts import Alerts
from tillerman_controller.api.app import create_app
from tillerman_controller.api.context import Context
from tillerman_controller.cluster import Cluster, Surroundings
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
        folder = settings.store.path.parent
        clusters = {
            name: Cluster(name, cluster, Surroundings(store, partial(connect, name, cluster), alerts.tell, folder))
            for name, cluster in settings.clusters.items()
        }
        runners = {name: Runner(cluster) for name, cluster in clusters.items()}
        for runner in runners.values():
            await runner.recover()
        config = uvicorn.Config(
            create_app(Context(clusters, store, settings.api.tokens)),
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


def connect(name: str, cluster: ClusterSettings, address: Address) -> Server:
    # A silent primary has to count as unreachable by the time that the replicas' silence is evidence.
    return Server(
        name, Login(address, cluster.user, cluster.password.get_secret_value()), cluster.failure_timeout * 0.8
    )


def _listen(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise TillermanError(f"cannot listen on {address}: {error.strerror}; check api.listen") from None
