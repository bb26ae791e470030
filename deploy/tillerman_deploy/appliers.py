"""Changes the variables that an applier reads when it starts, and keeps its relay log.

The relay log may hold the only copy of an acknowledged write, and MariaDB discards it when either thread starts while
both are stopped. So the receiver is never stopped here, and the applier is restarted only beside a receiver that runs.
A plan may be minutes old when it is run, so the server is asked again just before the stop, and just before the start.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager

from tillerman_core.errors import TillermanError
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import Step, step
from tillerman_mysql import statements
from tillerman_mysql.connection import identifier, quote
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.inspection import Inspection

TYPE, COMMIT_ORDER, WORKERS = "replica_parallel_type", "replica_preserve_commit_order", "replica_parallel_workers"
MODE, THREADS = "replica_parallel_mode", "replica_parallel_threads"
# Each needs those before it. In this order, a change that breaks off leaves values with which the applier starts.
VARIABLES = (TYPE, COMMIT_ORDER, WORKERS, MODE, THREADS)
# A server refuses to set these while the applier of any channel runs.
_NEED_EVERY_CHANNEL_STOPPED = {TYPE, COMMIT_ORDER, THREADS}
# In seconds: the wait for a receiver or for progress, the wait for a STOP that was not answered, and between two looks.
_PATIENCE, _PATIENCE_FOR_STOP, _PAUSE = 5.0, 60.0, 0.1


def obstacle(estate: Estate, name: str, values: Mapping[str, str]) -> str | None:
    """What a person has to do before these values can be set."""
    status = estate.servers[name].status
    running = [repr(channel.name) for channel in status.other_channels if channel.running]
    if running and values.keys() & _NEED_EVERY_CHANNEL_STOPPED:
        return f"stop each channel that is not tillerman's: {', '.join(running)}"
    if status.source is None or not status.source.applier_running:
        return None
    if estate.primary is None:
        return "wait until the cluster has one primary"
    if name == estate.primary:
        return "stop the channel on which this primary replicates"
    return None if status.source.receiver == "running" else "get its receiver to run"


def change(name: str, server: Inspection, values: Mapping[str, str], scope: str = "GLOBAL") -> Step:
    """Set the values in the order given. An applier that runs is restarted, and one that is stopped stays so."""
    lines = [assignment(server, variable, value, scope) for variable, value in values.items()]
    if server.status.source is None or not server.status.source.applier_running:
        return step("sql", name, *lines)
    stop, start = statements.on_channel(server, "STOP REPLICA SQL_THREAD", "START REPLICA SQL_THREAD")
    return Step("sql", name, (stop, *lines, start), restarts_applier=True)


def assignment(server: Inspection, variable: str, value: str, scope: str) -> str:
    # Its value may be DATABASE, which is a reserved word.
    if variable == TYPE:
        return f"SET {scope} {server.variables[TYPE].name} = {quote(value)}"
    # Each of MariaDB's channels has a mode of its own.
    if variable == MODE and server.status.channel and server.status.source:
        return f"SET GLOBAL {identifier(server.status.channel)}.{server.variables[MODE].name} = {value}"
    return statements.set_variable(server, variable, value, scope)


async def restart(connect: Callable[[], AbstractAsyncContextManager[Dialect]], planned: Step) -> None:
    """Run a step that `change` has made. The applier is started again after a failure or an interruption too."""
    stop, *changes, start = planned.lines
    async with connect() as session, connect() as spare:
        if reason := await _why_not_to_stop(session):
            raise TillermanError(f"on {planned.where}, the applier was left as it is: {reason}. Run this again later")
        may_be_stopping = True
        try:
            try:
                await _run(session, planned.where, stop)
            finally:
                # The server goes on with a STOP whose connection has timed out.
                may_be_stopping = session.connection.closed
            for statement in changes:
                await _run(session, planned.where, statement)
        finally:
            try:
                await _start_again(spare, planned.where, start, may_be_stopping)
            except ServerError as error:
                raise TillermanError(f"on {planned.where}, the applier may have been left stopped: {error}") from None


async def _run(session: Dialect, name: str, statement: str) -> None:
    try:
        await session.connection.query(statement)
    except ServerError as error:
        raise TillermanError(f"on {name}, `{statement}` failed: {error}") from None


async def _statuses(session: Dialect, seconds: float) -> AsyncIterator[ServerStatus]:
    deadline = time.monotonic() + seconds
    yield await session.status()
    while time.monotonic() < deadline:
        await asyncio.sleep(_PAUSE)
        yield await session.status()


async def _why_not_to_stop(session: Dialect) -> str | None:
    """It waits a little, since an earlier fix may just have restarted the receiver."""
    reason, before = None, None
    async for status in _statuses(session, _PATIENCE):
        if (source := status.source) is None or not source.applier_running:
            return "it has stopped since the plan was made"
        applied = (status.executed, source.applied)
        if source.receiver != "running":
            reason = "its receiver does not run"
        elif status.has_backlog and not source.delay and before in (None, applied):
            # STOP would wait with it, and a failover's STOP of the receiver would wait behind that.
            reason = "it is held up by a lock or a long transaction"
        else:
            return None
        before = applied
    return reason


async def _start_again(session: Dialect, name: str, start: str, may_be_stopping: bool) -> None:
    problem = ""
    async for status in _statuses(session, _PATIENCE_FOR_STOP if may_be_stopping else _PATIENCE):
        # It has been promoted, or its applier has refused to stop or been started by the controller.
        if (source := status.source) is None or (source.applier_running and not may_be_stopping):
            return
        if source.applier_running:
            problem = f"the applier may yet stop. If it does, run `{start}` while its receiver runs"
        elif source.receiver == "stopped" and status.flavor == "mariadb":
            problem = (
                "the applier stays stopped: its receiver has been stopped meanwhile, so START REPLICA would discard "
                "its relay log. Start it as the manual's Operations page says"
            )
        else:
            await session.connection.query(start)
            return
    raise TillermanError(f"on {name}, {problem}")
