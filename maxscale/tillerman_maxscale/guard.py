"""Keeps a session from going on without its state.

MaxScale moves a session to the next writer whether or not it has used GET_LOCK or LOCK TABLES, and tells it nothing.
So each session that may have a lock, or variables that cannot be set again, is closed first. In a switchover the old
writer is asked who has a lock, and the last statements of each session cover the instant between that answer and the
hold. In a failover nobody can be asked.
"""

from dataclasses import dataclass, field

from tillerman_core.observation import ServerError
from tillerman_core.proxy import LocksUnknown, TiedSession
from tillerman_core.route import Route
from tillerman_core.settings.values import Address
from tillerman_maxscale import sessions
from tillerman_maxscale.rest import Call, Rest, making_sense
from tillerman_maxscale.sessions import Session
from tillerman_mysql.locks import INSTALL_PLUGIN, NO_PLUGIN, LockReader

RETAINED_STATEMENTS = 20
_UNSEEN = "the agent cannot tell which sessions hold a lock, so a switchover would have to close them all"


@dataclass
class _Hold:
    # The sessions that have been seen with a lock. None if that could not be found out.
    holders: set[int] | None = field(default_factory=set)


class SessionGuard:
    """Guards the sessions of one cluster's writer service. `server_id` is MaxScale's name for the writer."""

    def __init__(self, rest: Rest, service: str, reader: LockReader) -> None:
        self._rest, self._service, self._reader = rest, service, reader
        self._hold: _Hold | None = None
        self._most_commands = 0

    async def tied(self, route: Route, server_id: str) -> list[TiedSession]:
        await self._check_service()
        locks, found = await self._locks_on_the_writer(route), []
        for session in await self._sessions(with_statements=True):
            held = [lock for connection in session.connections_to(server_id) for lock in locks.get(connection, ())]
            if state := (*held, *sessions.cannot_be_set_again(session, self._most_commands)):
                found.append(TiedSession(session.id, session.client, state, age=0))
        return found

    async def look(self, route: Route, server_id: str) -> None:
        """Record which sessions hold a lock on the writer. Called just before a hold, and during it."""
        is_first, self._hold = self._hold is None, self._hold or _Hold()
        try:
            if is_first:
                await self._check_service()
            if self._hold.holders is not None and (locks := await self._locks_on_the_writer(route)):
                own = await self._sessions(with_statements=False)
                self._hold.holders |= {
                    session.id for session in own if session.connections_to(server_id) & locks.keys()
                }
        except LocksUnknown:
            self._hold.holders = None

    async def close_tied(self, stays: str | None) -> list[str]:
        """Close the sessions that may lose state, except those still connected to `stays`, an unchanged writer."""
        holders = self._hold.holders if self._hold else None
        doomed = [
            session.id
            for session in await self._sessions(with_statements=holders is not None)
            if (holders is None or session.id in holders or self._would_lose_state(session))
            and not (stays and session.connections_to(stays))
        ]
        for number in doomed:
            await self._rest.send(Call("DELETE", f"sessions/{number}", may_be_gone=True))
        self._hold = None
        return [f"{self._service}: {len(doomed)} session(s) that may have had state are closed"] * bool(doomed)

    def _would_lose_state(self, session: Session) -> bool:
        return sessions.may_hold_a_lock(session.statements) or bool(
            sessions.cannot_be_set_again(session, self._most_commands)
        )

    async def faults(self, route: Route) -> list[str]:
        found = []
        try:
            await self._check_service()
        except LocksUnknown as fault:
            found.append(str(fault))
        for name in (name for name, server in route.servers.items() if server.flavor == "mariadb"):
            try:
                await self._reader.holders(_address_of(route, name))
            except ServerError as error:
                found += [_fault_of(name, error)] * (error.number == NO_PLUGIN)
        return found

    async def _check_service(self) -> None:
        with making_sense():
            service = await self._rest.get(f"services/{self._service}?fields[services]=parameters")
            parameters = service["attributes"]["parameters"]
            self._most_commands, retained = parameters["max_sescmd_history"], parameters["retain_last_statements"]
        if retained < RETAINED_STATEMENTS:
            command = f"maxctrl alter service {self._service} retain_last_statements={RETAINED_STATEMENTS}"
            raise LocksUnknown(f"{_UNSEEN}; run `{command}`")

    async def _locks_on_the_writer(self, route: Route) -> dict[int, tuple[str, ...]]:
        try:
            return await self._reader.holders(_address_of(route, route.writer or ""))
        except ServerError as error:
            raise LocksUnknown(_fault_of(route.writer or "", error)) from None

    async def _sessions(self, with_statements: bool) -> list[Session]:
        return [
            session for session in await sessions.read(self._rest, with_statements) if session.service == self._service
        ]

    def close(self) -> None:
        self._reader.close()


def _fault_of(server: str, error: ServerError) -> str:
    return f"{_UNSEEN}; " + (
        f"on {server}, run {INSTALL_PLUGIN}" if error.number == NO_PLUGIN else f"{server}: {error}"
    )


def _address_of(route: Route, name: str) -> Address:
    return Address(route.servers[name].host, route.servers[name].port)
