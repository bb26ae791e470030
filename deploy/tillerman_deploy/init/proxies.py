"""What the agent of each proxy host has to be told: the hostgroups, and a login to probe with."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tillerman_core.errors import ProxyError, UsageError
from tillerman_core.settings.agent import ProxysqlSettings
from tillerman_core.settings.values import Address
from tillerman_deploy.init.servers import Member
from tillerman_proxysql import kills, rows
from tillerman_proxysql.admin import Admin

_LOOK_UP_TIMEOUT = 3.0
_HASHED = re.compile(r"\*[0-9A-Fa-f]{40}|\$A\$.*", re.DOTALL)


@dataclass(frozen=True)
class FoundProxysql:
    client_port: int
    monitor_user: str
    # Each hostgroup's rows, and the names of the members among them.
    addresses: dict[int, set[Address]]
    pairs: list[tuple[int, int]]
    # The users whose passwords it has in the clear.
    logins: dict[str, str] = field(repr=False)
    kills_on_disconnect: bool = False


async def read_proxysql(address: Address, user: str, password: str) -> FoundProxysql:
    given = {"admin": address, "admin_user": user, "admin_password": password, "probe_user": "", "probe_password": ""}
    with contextlib.closing(Admin(ProxysqlSettings.model_validate(given))) as admin:
        try:
            variables = await admin.variables()
        except ProxyError as error:
            if "Access denied" not in str(error):
                raise
            raise UsageError(f"ProxySQL at {address} refuses {user!r}; check --proxy-user and its password") from None
        servers = rows.as_configured(map(rows.read_row, await admin.query("SELECT * FROM runtime_mysql_servers")))
        pairs = await admin.query("SELECT * FROM runtime_mysql_replication_hostgroups")
        users = await admin.query(
            "SELECT username, password FROM mysql_users WHERE active = 1 AND frontend = 1 AND use_ssl = 0"
            " AND fast_forward = 0 AND max_connections > 100 ORDER BY default_hostgroup DESC, username"
        )
    addresses: dict[int, set[Address]] = {}
    for row in servers:
        addresses.setdefault(row.hostgroup, set()).add(Address(row.host, row.port))
    port = re.search(r":(\d+)(;|$)", variables["mysql-interfaces"])
    return FoundProxysql(
        client_port=int(port[1]) if port else 6033,
        monitor_user=variables["mysql-monitor_username"],
        addresses=addresses,
        pairs=[(int(pair["writer_hostgroup"]), int(pair["reader_hostgroup"])) for pair in pairs],
        logins={
            login["username"]: login["password"]
            for login in users
            if login["password"] and not _HASHED.fullmatch(login["password"])
        },
        kills_on_disconnect=variables.get(kills.VARIABLE) == "true",
    )


async def members_by_hostgroup(found: FoundProxysql, members: Mapping[str, Member]) -> dict[int, set[str]]:
    """Only the hostgroups that have a member."""
    places = {
        (ip, member.address.port): name for name, member in members.items() for ip in await ips_of(member.address.host)
    }
    named = {
        number: {
            name
            for address in addresses
            for ip in await ips_of(address.host)
            if (name := places.get((ip, address.port)))
        }
        for number, addresses in found.addresses.items()
    }
    return {number: names for number, names in named.items() if names}


async def ips_of(host: str) -> set[str]:
    try:
        async with asyncio.timeout(_LOOK_UP_TIMEOUT):
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return {host}
    return {host, *(str(entry[4][0]) for entry in found)}


def choose_hostgroups(named: Mapping[int, set[str]], pairs: Sequence[tuple[int, int]], primary: str) -> tuple[int, int]:
    if len(monitored := [pair for pair in pairs if primary in named.get(pair[0], ())]) == 1:
        return monitored[0]
    writers = [number for number, names in named.items() if names == {primary}]
    readers = [number for number in named if number not in writers]
    if len(writers) != 1 or len(readers) != 1:
        found = "; ".join(f"{number} has {', '.join(sorted(names))}" for number, names in sorted(named.items()))
        raise UsageError(
            f"ProxySQL's hostgroups are not plain ({found or 'none has these servers'}); give --writer and --reader"
        )
    return writers[0], readers[0]
