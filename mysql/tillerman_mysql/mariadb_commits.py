"""Ends MariaDB's waiting commits without telling a client of a success that no replica has.

MariaDB commits in groups. One connection leads each group, and waits for the acknowledgement on behalf of all.
If that leader is killed, the others are told OK at once. So the others are always closed first.

A killed connection that is held up at the disk goes on to lead its group, and then waits for no acknowledgement.
So a fence kills none while the first commit is at the disk, and lets in no new client that could join such a group.
"""

import asyncio
from collections.abc import Callable

from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError
from tillerman_mysql.connection import quote
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.threads import DISK_FULL, DISK_SLOW, SERVERS_OWN, Thread, commit_obstacle_among

_WAITS_FOR_ACK = "semi-sync ACK"
_ROUNDS = 200
# Long enough for commits that are being acknowledged to end by themselves.
_DRAIN = 0.02
# In seconds: how long SET GLOBAL read_only waits for its lock, and how long before that timeout the killing stops.
_PATIENCE, _MARGIN = 8, 1
_NO_SUCH_QUERY = 1957
_WRITE_DOES_NOT_END = "a write does not end, so read_only does not hold and semi-sync stays on"

# MariaDB has no offline_mode. An init_connect that fails turns the same clients away, and needs no disk and no lock.
_REFUSAL = "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'tillerman is fencing this server'; "
_OWN_INIT_CONNECT = f"TRIM(LEADING {quote(_REFUSAL)} FROM IFNULL(@@init_connect, ''))"
_GO_OFFLINE = f"SET GLOBAL init_connect = CONCAT({quote(_REFUSAL)}, {_OWN_INIT_CONNECT})"
GO_ONLINE = f"SET GLOBAL init_connect = {_OWN_INIT_CONNECT}"
IS_OFFLINE = f"INSTR(IFNULL(@@init_connect, ''), {quote(_REFUSAL)}) = 1"


async def close_in_order(
    session: Dialect, is_doomed: Callable[[Thread], bool], writes_are_barred: Callable[[], bool] = lambda: True
) -> None:
    """Kill the clients that `is_doomed` picks, and a commit group's leader only when no other could be in it."""
    closed: set[int] = set()
    for _ in range(_ROUNDS):
        # After KILL QUERY a connection is listed as Killed too, although its client can still be told OK.
        clients = await session.clients(killed_too=True)
        doomed = [client for client in clients if is_doomed(client) and client.id not in closed]
        followers = [client for client in doomed if _WAITS_FOR_ACK not in client.state]
        if not writes_are_barred():
            break
        for client in followers or doomed:
            await session.kill(client.id)
            closed.add(client.id)
        if not any(client.command != "Sleep" for client in doomed):
            return
    raise ServerError("error", _WRITE_DOES_NOT_END)


async def fence(session: Dialect, killer: Dialect) -> None:
    """Set read_only while `killer` closes the clients. New writes queue behind the SET as it waits for its lock."""
    own_user = await session.own_user()

    def is_doomed(client: Thread) -> bool:
        if client.user == own_user:
            return _WAITS_FOR_ACK in client.state
        # Spare a client that has only just connected and waits for the lock: it is in no commit group.
        return client.user != "unauthenticated user" and (client.id <= newest or "lock" not in client.state)

    def writes_are_barred() -> bool:
        return closing.exception() is None if closing.done() else loop.time() < gives_up_at - _MARGIN

    await session.connection.query(_GO_OFFLINE)
    loop = asyncio.get_running_loop()
    gives_up_at = loop.time() + _PATIENCE
    closing = asyncio.ensure_future(
        session.connection.query(f"SET STATEMENT lock_wait_timeout = {_PATIENCE} FOR SET GLOBAL read_only = 1")
    )
    try:
        while not closing.done() and not await _waits_for_a_lock(killer, session.connection.id):
            await asyncio.wait([closing], timeout=_DRAIN / 10)
        await asyncio.wait([closing], timeout=_DRAIN)
        newest = max((client.id for client in await killer.clients()), default=0)
        while loop.time() < gives_up_at - _MARGIN:
            is_closed = closing.done()
            if is_closed:
                closing.result()
            if _first_commit_is_at_the_disk(await killer.threads()):
                await asyncio.sleep(_DRAIN)
                continue
            await close_in_order(killer, is_doomed, writes_are_barred)
            waiting = [thread for thread in await killer.threads() if _WAITS_FOR_ACK in thread.state]
            if all(map(_has_no_client, waiting)) and (is_closed or waiting):
                await killer.stop_waiting_for_acks()
                await closing
                return
            # Not a wait for `closing`, which would not pause once that is done.
            await asyncio.sleep(_DRAIN / 4)
        raise ServerError("error", _WRITE_DOES_NOT_END)
    finally:
        closing.cancel()
        await asyncio.gather(closing, return_exceptions=True)


def _has_no_client(thread: Thread) -> bool:
    """Another channel's applier, or a closed session that logs the DROP of its temporary tables. No KILL ends that."""
    return thread.user == SERVERS_OWN or (thread.command == "Killed" and not thread.statement)


def _first_commit_is_at_the_disk(threads: list[Thread]) -> bool:
    """It will wait for its acknowledgement, and hold up all the later ones, unless someone has killed it."""
    commands = {thread.command for thread in threads if commit_obstacle_among([thread]) in (DISK_FULL, DISK_SLOW)}
    return bool(commands) and "Killed" not in commands and not any(_WAITS_FOR_ACK in one.state for one in threads)


async def _waits_for_a_lock(session: Dialect, connection_id: int) -> bool:
    return any(thread.id == connection_id and "lock" in thread.state for thread in await session.threads())


async def release_received(session: Dialect, received: GtidSet) -> None:
    """End the wait of a group that an acker has received, and has not acknowledged.

    A later commit would do that too, but two waiting groups keep every later one out of the binlog.
    """
    leaders = await session.connection.query(
        f"SELECT QUERY_ID AS id FROM information_schema.PROCESSLIST WHERE STATE LIKE '%{_WAITS_FOR_ACK}%'"
    )
    # Read after the leaders, so the set includes their group. If the group has ended since, the KILL finds no query.
    if received.reaches(await session.executed()):
        for leader in leaders:
            try:
                await session.connection.query(f"KILL QUERY ID {int(leader['id'])}")
            except ServerError as error:
                if error.number != _NO_SUCH_QUERY:
                    raise
