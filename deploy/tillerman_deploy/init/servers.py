"""From one server's address to the whole cluster, along its replication."""

import asyncio
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tillerman_core.errors import Refused, TillermanError, UsageError
from tillerman_core.observation import ServerError
from tillerman_core.recognition import NAMES, recognise
from tillerman_core.settings.controller import MAX_SERVERS
from tillerman_core.settings.values import Address
from tillerman_deploy.admin import CONNECT_TIMEOUT, Administrator
from tillerman_deploy.estate import TooOld
from tillerman_mysql import inspection
from tillerman_mysql.connection import Connection
from tillerman_mysql.inspection import Inspection

_NEW_HEARTBEAT_TABLES = ("meta.heartbeat", "meta.tillerman_heartbeat")
# Three readings of pt-heartbeat at its usual pace.
_BEAT_PATIENCE = 2.5


@dataclass(frozen=True)
class Member:
    address: Address
    seen: Inspection


@dataclass
class Search:
    admin: Administrator
    notes: list[str] = field(default_factory=list)
    _by_id: dict[int, Member] = field(default_factory=dict)
    _tried: set[Address] = field(default_factory=set)

    async def start_at(self, first: Address) -> None:
        seen = await self.admin.inspect(first)
        if isinstance(seen, ServerError):
            fix = "check --admin-user and its password" if seen.answered else "check the address"
            kind = UsageError if seen.kind == "denied" else TillermanError
            raise kind(f"{first}: {seen}; {seen.fix if isinstance(seen, TooOld) else fix}")
        if (found := recognise({str(first): seen.status}, None, ())) and found[0] != "no_gtids":
            what = "Galera" if found[0] == "galera" else NAMES[found[0]]
            message = f"this is {what} ({found[1]}), and `init` adopts one primary with its replicas"
            raise Refused("not_managed", f"{message}; write the settings by hand, as the manual's page on it says")
        self._tried.add(first)
        await self._take_in(Member(first, seen))

    async def try_also(self, addresses: Iterable[Address]) -> None:
        """A replica that is stopped shows only in the proxy. It belongs if its source does."""
        for address in addresses:
            seen = await self._visit(address)
            if seen and seen.status.source and any(_is_source_of(member, seen) for member in self._by_id.values()):
                await self._take_in(Member(address, seen))

    async def _take_in(self, member: Member) -> None:
        if twin := self._by_id.get(member.seen.status.server_id):
            if twin.seen.status.boot != member.seen.status.boot:
                message = f"{twin.address} and {member.address} have the same server id; give each its own"
                raise Refused("identity_clash", message)
            return
        if len(self._by_id) == MAX_SERVERS:
            raise UsageError(f"a cluster has at most {MAX_SERVERS} servers")
        self._by_id[member.seen.status.server_id] = member
        for address in _neighbours(member.seen):
            if seen := await self._visit(address):
                await self._take_in(Member(address, seen))

    async def _visit(self, address: Address) -> Inspection | None:
        if address in self._tried:
            return None
        self._tried.add(address)
        seen = await self.admin.inspect(address)
        if isinstance(seen, ServerError):
            self.notes.append(f"{address} is left out: {seen}. If it belongs, add it to controller.toml.")
            return None
        return seen

    def members(self) -> dict[str, Member]:
        """Under their host names, if those tell them apart."""
        found = [self._by_id[number] for number in sorted(self._by_id)]
        names = [(member.seen.value("hostname") or "").split(".")[0] for member in found]
        if len(set(names)) < len(names) or not all(
            re.fullmatch(r"[A-Za-z0-9][\w-]{0,62}", name, re.ASCII) for name in names
        ):
            names = [f"db{number}" for number in range(1, len(found) + 1)]
        return dict(zip(names, found, strict=True))


def _is_source_of(member: Member, replica: Inspection) -> bool:
    source = replica.status.source
    return source is not None and (
        source.origin == member.seen.status.origin or Address(source.host, source.port) == member.address
    )


def _neighbours(seen: Inspection) -> Iterator[Address]:
    if source := seen.status.source:
        yield Address(source.host, source.port)
    # MySQL lists a replica's host only if that has report_host, so it is taken from the connection.
    hosts = {thread.host.rpartition(":")[0] for thread in seen.threads if thread.command.startswith("Binlog Dump")}
    yield from (Address(host, port) for host in sorted(filter(None, hosts)) for port in sorted(seen.follower_ports))


def chains(members: dict[str, Member], primary: str) -> dict[str, str]:
    """The replicas that follow another replica, and which."""
    return {
        name: other
        for name, member in members.items()
        for other, source in members.items()
        if primary not in (name, other) and _is_source_of(source, member.seen)
    }


def primary_of(members: dict[str, Member]) -> str:
    writable = [name for name, member in members.items() if not member.seen.status.read_only]
    roots = [
        name for name in writable if not any(_is_source_of(other, members[name].seen) for other in members.values())
    ]
    if len(candidates := roots or writable) != 1:
        found = ", ".join(str(members[name].address) for name in candidates)
        state = f"{found} are all writable" if found else "no server is writable"
        raise Refused("no_primary", f"{state}; make exactly one server writable")
    return candidates[0]


async def heartbeat_table(admin: Administrator, primary: Member, notes: list[str]) -> str:
    """The one in which pt-heartbeat beats already, if that is in UTC. Otherwise a new one."""
    tables = [
        name
        for name, columns in primary.seen.heartbeat_tables.items()
        if {"ts", "server_id"} <= set(columns) and re.fullmatch(r"\w{1,64}\.\w{1,57}", name, re.ASCII)
    ][:5]

    async def can_be_shared(table: str) -> bool:
        async with admin.session(primary.address) as session:
            server_id = primary.seen.status.server_id
            if await inspection.beat_interval(session.connection, table, server_id, _BEAT_PATIENCE) is None:
                return False
            if not (in_utc := await inspection.beats_in_utc(session.connection, table, server_id)):
                notes.append(f"{table} is in local time, so it is left alone. Keep its writer while anything reads it.")
            return in_utc

    shared = [name for name, can in zip(tables, await asyncio.gather(*map(can_be_shared, tables)), strict=True) if can]
    free = [name for name in _NEW_HEARTBEAT_TABLES if name not in primary.seen.heartbeat_tables]
    return [*shared, *free, _NEW_HEARTBEAT_TABLES[-1]][0]


async def check_replication_login(admin: Administrator, primary: Member, user: str, password: str) -> str | None:
    """A wrong password would stop each replica that tillerman re-points. Returns a note if it cannot be tried."""
    try:
        (
            await Connection.open(replace(admin, user=user, password=password).login(primary.address), CONNECT_TIMEOUT)
        ).quit()
    except ServerError as error:
        if error.number == 1045 and any(
            (account.user, account.host) == (user, "%") for account in primary.seen.accounts
        ):
            raise UsageError(f"{primary.address} refuses that password for {user!r}, the replicas' account") from None
        return f"The password of {user!r} cannot be tried from this host. If it is wrong, the replicas will stop."
    return None
