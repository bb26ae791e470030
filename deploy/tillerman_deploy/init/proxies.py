"""What the agent of each proxy host has to be told: the hostgroups, a login to probe with, and the floating IP."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tillerman_core.errors import ProxyError, UsageError
from tillerman_core.settings.agent import ProxysqlSettings
from tillerman_core.settings.values import Address
from tillerman_deploy.init.servers import Member
from tillerman_keepalived import conf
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


@dataclass(frozen=True)
class FoundAddress:
    addresses: list[str]
    interface: str
    router_id: int
    # With unicast, those of the host whose file was read.
    peers: list[str]

    def peers_by_host(self, ips: Mapping[str, set[str]]) -> dict[str, list[str]]:
        """`ips` has every address of each host. Peers that do not hear one another would each hold the address."""
        if not self.peers:
            return {}
        is_ipv6 = ":" in self.peers[0]
        own = {}
        for name, all_of_it in ips.items():
            usable = [ip for ip in sorted(all_of_it) if (":" in ip if is_ipv6 else re.fullmatch(r"[\d.]+", ip))]
            own[name] = next((ip for ip in usable if ip in self.peers), None) or next(iter(usable), "")
        if not all(own.values()) or not set(self.peers) <= set(own.values()):
            raise UsageError(f"keepalived's peers are {', '.join(self.peers)}; give each --proxy by its VRRP address")
        return {name: [ip for other, ip in own.items() if other != name] for name in own}


def read_floating_ip(path: Path, wanted: str | None) -> FoundAddress:
    instances = [
        entry
        for entry in conf.read(path).all("vrrp_instance")
        if entry.addresses and (wanted is None or wanted in (address.split("/")[0] for address in entry.addresses))
    ]
    if len(instances) != 1:
        found = (
            f"has the instances {', '.join(entry.name for entry in instances)}" if instances else "has no such instance"
        )
        raise UsageError(f"{path} {found}; name the floating IP with --vip, and check that its includes are here too")
    [instance] = instances
    interface, router_id = instance.value("interface"), instance.value("virtual_router_id") or ""
    if not interface or not router_id.isdecimal():
        raise UsageError(f"{instance.place}: the instance needs an interface and a virtual_router_id")
    for line in (
        line for block in instance.children if "virtual_ipaddress" in block.words[0] for line in block.children
    ):
        if "dev" in line.words[:-1] and (device := line.words[line.words.index("dev") + 1]) != interface:
            message = (
                f"{line.place}: the address is on {device}, and tillerman keeps it where VRRP runs, on {interface}"
            )
            raise UsageError(f"{message}; leave --keepalived out, and write [keepalived] by hand")
    return FoundAddress(instance.addresses, interface, int(router_id), instance.items("unicast_peer"))
