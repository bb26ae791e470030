"""What `init` is told, and what it finds from there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tillerman_core.errors import Refused, UsageError
from tillerman_core.observation import STOP_USER
from tillerman_core.settings.agent import ProxyKind
from tillerman_core.settings.tls import TlsSettings
from tillerman_core.settings.values import Address, TimingName
from tillerman_deploy.admin import Administrator
from tillerman_deploy.init import proxies, servers
from tillerman_deploy.init.floating_ip import FoundAddress, read_floating_ip
from tillerman_deploy.init.proxies import FoundProxysql
from tillerman_deploy.init.servers import Member, Search
from tillerman_deploy.tls.authority import Authority
from tillerman_deploy.tls.servers import Trust, learn
from tillerman_proxysql import kills

CONTROLLER_USER, AGENT_USER, HEARTBEAT_USER = "tillerman", "tillerman_agent", "tillerman_heartbeat"
API_PORT = 7480

# Is given a word for the account, such as PROXY, and a description for the prompt.
AskPassword = Callable[[str, str], str]


@dataclass(frozen=True)
class Request:
    cluster: str
    server: Address
    # By the name of each host's agent: its proxy's admin port.
    hosts: dict[str, Address]
    proxy_kind: ProxyKind = "proxysql"
    proxy_user: str = ""
    probe_user: str | None = None
    writer: str | None = None
    reader: str | None = None
    monitor: str | None = None
    keepalived: Path | None = None
    vip: str | None = None
    listen: Address | None = None
    account_host: str = "%"
    timing: TimingName = "steady"
    portable: bool = False
    # The controller's certificate, if it is not to come from an authority of tillerman's own.
    api_tls: TlsSettings | None = None


@dataclass(frozen=True)
class ProxyHost:
    # For the proxy's table, and for the cluster's.
    proxy: dict[str, object]
    places: dict[str, object]
    credentials: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Discovery:
    members: dict[str, Member]
    primary: str
    heartbeat_table: str
    listen: Address
    replication_user: str
    replication_password: str = field(repr=False)
    hosts: dict[str, ProxyHost]
    monitor_user: str | None
    floating_ip: FoundAddress | None
    peers: dict[str, list[str]]
    notes: list[str]
    authority: Authority | None
    trust: Trust

    @property
    def chains(self) -> dict[str, str]:
        return servers.chains(self.members, self.primary)

    def describe(self) -> Iterator[str]:
        for name, member in self.members.items():
            status, role = member.seen.status, "primary" if name == self.primary else "replica"
            yield f"{name}: {member.address}, {status.flavor} {'.'.join(map(str, status.version))}, {role}"
        for name, host in self.hosts.items():
            yield f"{name}: {', '.join(f'{key} {value}' for key, value in host.places.items())}"
        if self.floating_ip:
            yield f"The floating IP is {', '.join(self.floating_ip.addresses)}, on {self.floating_ip.interface}."
            yield from self.floating_ip.notes
        yield f"The heartbeat table is {self.heartbeat_table}, and the controller is to listen on {self.listen}."
        yield from self.notes


async def discover(request: Request, admin: Administrator, ask: AskPassword) -> Discovery:
    floating_ip = read_floating_ip(request.keepalived, request.vip) if request.keepalived else None
    ips = {name: await proxies.ips_of(address.host) for name, address in request.hosts.items()}
    peers = floating_ip.peers_by_host(ips) if floating_ip else {}
    search = Search(admin)
    await search.start_at(request.server)
    password = ask("PROXY", f"{request.proxy_user} on the proxies") if request.proxy_kind != "haproxy" else ""
    hosts, monitor_user = {}, None
    for name, address in request.hosts.items():
        if request.proxy_kind == "proxysql":
            found = await proxies.read_proxysql(address, request.proxy_user, password)
            hosts[name], monitor_user = (
                await _proxysql_host(request, name, found, password, search, ask),
                found.monitor_user,
            )
        else:
            hosts[name] = _other_host(request, address, password)
    members = search.members()
    primary = members[primary_name := servers.primary_of(members)]
    _check_is_new(members, primary)
    user = _replication_user(members, primary)
    replication_password = ask("REPLICATION", f"{user}, with which the replicas log in")
    search.notes += filter(None, [await servers.check_replication_login(admin, primary, user, replication_password)])
    if floating_ip is None:
        search.notes.append("No --keepalived was given, so the agents leave the floating IP alone.")
    async with admin.session(primary.address) as session:
        listen = request.listen or Address(session.connection.own_host, API_PORT)
    table = await servers.heartbeat_table(admin, primary, search.notes)
    authority = None if request.api_tls else Authority.new()
    trust = await _trust(admin, members, authority)
    notes = list(dict.fromkeys(search.notes + trust.notes))
    return Discovery(
        members,
        primary_name,
        table,
        listen,
        user,
        replication_password,
        hosts,
        monitor_user,
        floating_ip,
        peers,
        notes,
        authority,
        trust,
    )


async def _trust(admin: Administrator, members: dict[str, Member], authority: Authority | None) -> Trust:
    if admin.tls and admin.tls.ca:
        return Trust(admin.tls.ca.read_text(errors="replace"))
    logins = {name: admin.login(member.address) for name, member in members.items()}
    return await learn(logins, authority.certificate if authority else None)


def _replication_user(members: dict[str, Member], primary: Member) -> str:
    user, *others = sorted(
        {member.seen.channel.user for member in members.values() if member.seen.channel and member is not primary}
    )
    if others:
        message = f"the replicas log in as {user} and {others[0]}, and `init` adopts one shared account"
        raise Refused("several_accounts", f"{message}; give them one, or write the settings by hand")
    return user


def _check_is_new(members: dict[str, Member], primary: Member) -> None:
    if not any(member.seen.channel for member in members.values() if member is not primary):
        raise Refused("no_replica", f"no replica of {primary.address} was found; start one, and give its address")
    if len({member.seen.status.flavor for member in members.values()}) > 1:
        raise Refused("identity_clash", "MySQL and MariaDB replicate from one another here; a cluster is of one kind")
    if taken := {account.user for account in primary.seen.accounts} & {
        CONTROLLER_USER,
        AGENT_USER,
        HEARTBEAT_USER,
        STOP_USER,
    }:
        message = (
            f"the account {min(taken)} exists already; use the files that `init` wrote then, or `tillerman release`"
        )
        raise Refused("already_adopted", message)


async def _proxysql_host(
    request: Request, name: str, found: FoundProxysql, password: str, search: Search, ask: AskPassword
) -> ProxyHost:
    named = await proxies.members_by_hostgroup(found, search.members())
    if request.writer and request.reader:
        if not (request.writer.isdecimal() and request.reader.isdecimal()):
            raise UsageError("with ProxySQL, --writer and --reader are the numbers of hostgroups")
        writer, reader = int(request.writer), int(request.reader)
    else:
        writer, reader = proxies.choose_hostgroups(named, found.pairs, servers.primary_of(search.members()))
    await search.try_also(sorted(found.addresses.get(reader, ()), key=str))
    for other in sorted(named.keys() - {writer, reader}):
        search.notes.append(
            f"Hostgroup {other} has these servers too. It follows no failover unless it is a reader group."
        )
    if found.kills_on_disconnect and not any(member.seen.is_mysql for member in search.members().values()):
        search.notes.append(
            f"From manual mode on, the agents set {kills.VARIABLE} = false, which MariaDB needs to lose no write."
        )
    probe = request.probe_user or next(iter(found.logins), None)
    if probe is None:
        raise UsageError(
            f"the ProxySQL of {name} has only hashed passwords; name a user for the probe with --probe-user"
        )
    if probe in found.logins:
        search.notes.append(f"The agents probe ProxySQL as {probe}, with the password that it has; see --probe-user.")
    proxy = {
        "admin": f"127.0.0.1:{request.hosts[name].port}",
        "admin_user": request.proxy_user,
        "client": f"127.0.0.1:{found.client_port}",
        "probe_user": probe,
    }
    credentials = {"admin": password, "probe": found.logins.get(probe) or ask("PROBE", f"{probe} on the proxies")}
    return ProxyHost(dict(proxy), {"writer_hostgroup": writer, "reader_hostgroup": reader}, credentials)


def _other_host(request: Request, address: Address, password: str) -> ProxyHost:
    """Their admin ports are closed to other hosts, so nothing is discovered."""
    if request.proxy_kind == "haproxy":
        if not (request.writer and request.reader):
            raise UsageError("name HAProxy's backends with --writer and --reader")
        return ProxyHost({}, {"writer_backend": request.writer, "reader_backend": request.reader}, {})
    if not (request.writer and request.monitor):
        raise UsageError("name MaxScale's service and monitor with --writer and --monitor")
    places: dict[str, object] = {"monitor": request.monitor, "writer_service": request.writer}
    places |= {"reader_service": request.reader} if request.reader else {}
    return ProxyHost(
        {"admin": f"http://127.0.0.1:{address.port}", "admin_user": request.proxy_user}, places, {"admin": password}
    )
