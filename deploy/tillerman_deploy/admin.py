"""An administrator's way to a cluster's servers: looking at them, and running the steps that were shown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from tillerman_core.errors import TillermanError
from tillerman_core.observation import ServerError
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.settings.tls import ServerTls, context_for_servers
from tillerman_core.settings.values import Address
from tillerman_deploy import appliers
from tillerman_deploy.estate import OLDEST, Estate, TooOld
from tillerman_deploy.steps import Step
from tillerman_mysql import inspection
from tillerman_mysql.connection import Login
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.inspection import Inspection
from tillerman_mysql.mysql import Mysql
from tillerman_mysql.sessions import open_session

# Listing the tables of a large server is slow.
TIMEOUT, CONNECT_TIMEOUT = 60.0, 5.0
_LONGEST_BEAT = 5.0
_PLUGIN_IN_USE, _PLUGIN_TRIES = 1883, 50
_RECONNECT_TRIES = 75


@dataclass(frozen=True)
class Administrator:
    user: str
    password: str = field(repr=False)
    tls: ServerTls = None

    def of(self, cluster: ClusterSettings) -> "Administrator":
        """Who connects to its servers as the controller does."""
        return replace(self, tls=cluster.tls)

    def login(self, address: Address) -> Login:
        return Login(address, self.user, self.password, context_for_servers(self.tls))

    @contextlib.asynccontextmanager
    async def session(self, address: Address, channel: str = "") -> AsyncIterator[Dialect]:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT * 2):
                session = await open_session(
                    self.login(address),
                    "",
                    TIMEOUT,
                    CONNECT_TIMEOUT,
                    channel,
                )
        except TimeoutError:
            raise ServerError("silent", "it does not answer") from None
        try:
            yield session
        finally:
            session.connection.quit()

    async def inspect(self, address: Address, channel: str = "") -> Inspection | ServerError:
        try:
            async with self.session(address, channel) as session:
                # An old server fails on statements that it does not know, which would hide the cause.
                flavor, version = "mysql" if isinstance(session, Mysql) else "mariadb", session.facts.version
                return TooOld(flavor, version) if version < OLDEST[flavor] else await inspection.inspect(session)
        except ServerError as error:
            return error

    async def survey(self, name: str, settings: ClusterSettings) -> Estate:
        answers = await asyncio.gather(
            *(self.inspect(server.address, server.channel) for server in settings.servers.values())
        )
        found = dict(zip(settings.servers, answers, strict=True))
        servers = {server: outcome for server, outcome in found.items() if isinstance(outcome, Inspection)}
        failures = {server: error for server, error in found.items() if isinstance(error, ServerError)}
        estate = Estate(name, settings, self.user, servers, failures)
        if primary := estate.primary:
            # Read after the replicas, so that what it lacks of theirs is errant.
            async with self.session(settings.servers[primary].address, settings.servers[primary].channel) as session:
                servers[primary] = replace(servers[primary], status=await inspection.status_in_full(session))
        return estate

    async def with_beat_interval(self, estate: Estate) -> Estate:
        settings, primary = estate.settings, estate.primary
        if primary is None or settings.heartbeat_table not in estate.servers[primary].heartbeat_tables:
            return estate
        server_id, patience = estate.servers[primary].status.server_id, 2.2 * min(settings.max_lag, _LONGEST_BEAT)
        async with self.session(settings.servers[primary].address) as session:
            interval = await inspection.beat_interval(session.connection, settings.heartbeat_table, server_id, patience)
        return replace(estate, beat_interval=interval)

    async def until_receiving(self, before: Estate) -> None:
        """Each replica that was receiving does so again."""
        for name, server in before.replicas.items():
            if server.status.source and server.status.source.receiver == "running":
                async with self.session(before.settings.servers[name].address, server.status.channel) as session:
                    await _until_receiving(session, name)

    async def run(self, settings: ClusterSettings, steps: Iterable[Step]) -> None:
        for step in (planned for planned in steps if planned.kind == "sql"):
            server = settings.servers[step.where]
            if step.restarts_applier:
                await appliers.restart(partial(self.session, server.address, server.channel), step)
            else:
                async with self.session(server.address) as session:
                    await _run_to_the_end(session, step)


async def _until_receiving(session: Dialect, name: str) -> None:
    for _ in range(_RECONNECT_TRIES):
        if (source := (await session.status()).source) is None or source.receiver == "running":
            return
        await asyncio.sleep(0.2)
    assert source is not None
    raise TillermanError(f"{name} does not reconnect: {source.receiver_error}. Mend that, and run this again")


async def _run_to_the_end(session: Dialect, step: Step) -> None:
    """A step's last statements start replication or close the server again, so a failure does not skip them."""
    failure = None
    for shown, statement in zip(step.lines, step.secret_lines or step.lines, strict=True):
        if failure and not shown.startswith(("START REPLICA", "SET GLOBAL super_read_only = ON")):
            continue
        try:
            await _run_patiently(session, statement)
        except ServerError as error:
            # The server may quote the statement.
            cause = str(error) if shown == statement or not error.answered else f"error {error.number}"
            failure = failure or f"on {step.where}, `{shown}` failed: {cause}"
    if failure:
        raise TillermanError(failure)


async def _run_patiently(session: Dialect, statement: str) -> None:
    """A semi-sync plugin stays in use until the replicas have reconnected without it."""
    for tries_left in reversed(range(_PLUGIN_TRIES)):
        try:
            await session.connection.query(statement)
            return
        except ServerError as error:
            if error.number != _PLUGIN_IN_USE or not tries_left:
                raise
        await asyncio.sleep(0.2)
