"""The agent's own view of a cluster's database servers."""

import asyncio
import contextlib
from collections.abc import Callable

from tillerman_agent.policy.lag import ServerReading
from tillerman_core.observation import ServerError
from tillerman_core.route import Route
from tillerman_core.settings.agent import AgentClusterSettings
from tillerman_core.settings.tls import context_for_servers
from tillerman_core.settings.values import Address
from tillerman_mysql.connection import Login
from tillerman_mysql.heartbeat import HeartbeatReader
from tillerman_service.tasks import ask_fairly, first_of, now

_LONGEST_INTERVAL = 0.5
# In units of failure_timeout.
_LOG_IN_EVERY = 6


def login_to(settings: AgentClusterSettings, address: Address) -> Login:
    return Login(address, settings.user, settings.password.get_secret_value(), context_for_servers(settings.tls))


def reading_interval(route: Route) -> float:
    return min(_LONGEST_INTERVAL, route.tightest_lag / 5, route.failure_timeout / 5)


def what_is_watched(route: Route) -> object:
    """The parts of a route that the watchers depend on. When these change, the watchers are restarted."""
    servers = {name: (server.host, server.port, server.channel) for name, server in route.servers.items()}
    return servers, route.topology, route.heartbeat_table, reading_interval(route), route.failure_timeout


async def watch(
    route: Route,
    settings: AgentClusterSettings,
    readings: dict[str, ServerReading],
    heartbeat_is_late: Callable[[], bool],
    on_reading: Callable[[], None],
) -> None:
    interval, timeout = reading_interval(route), max(1.0, route.failure_timeout)

    def silent_from(asked_at: float) -> float:
        """A wait longer than the timeout was the agent's own pause, and is not held against the server."""
        return max(asked_at, now() - timeout)

    async def watch_one(name: str) -> None:
        server = route.servers[name]
        login = login_to(settings, Address(server.host, server.port))
        is_galera = route.topology == "galera"
        reader = HeartbeatReader(login, route.cluster, route.heartbeat_table, timeout, server.channel, is_galera)
        with contextlib.closing(reader):
            await first_of(read(name, reader), try_logins(name, reader))

    async def read(name: str, reader: HeartbeatReader) -> None:
        while True:
            asked_at = now()
            try:
                reading = await ask_fairly(lambda: reader.read(heartbeat_late=heartbeat_is_late()), timeout)
                readings[name] = readings[name].after(reading, now())
            except ServerError as error:
                readings[name] = readings[name].failed(error, silent_from(asked_at))
            on_reading()
            # All servers are read on the same tick, so that their rows can be compared.
            await asyncio.sleep(interval - (now() + 0.002) % interval + 0.002)

    async def try_logins(name: str, reader: HeartbeatReader) -> None:
        while True:
            pause = route.failure_timeout * (1 if readings[name].refusals else _LOG_IN_EVERY)
            await asyncio.sleep(interval if readings[name].logins_silent_since else pause)
            asked_at, failure = now(), None
            try:
                await ask_fairly(reader.log_in_anew, timeout)
            except ServerError as error:
                failure = error
            readings[name] = readings[name].after_login(failure, silent_from(asked_at))

    kept = {name: readings.get(name, ServerReading()) for name in route.servers}
    readings.clear()
    readings.update(kept)
    await first_of(*map(watch_one, route.servers))
