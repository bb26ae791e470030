"""A lab's description, which is also its `lab.json`."""

import hashlib
import secrets
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tillerman_core.errors import UsageError
from tillerman_core.gtid import Flavor
from tillerman_core.settings.agent import ProxyKind
from tillerman_core.settings.values import TIMINGS, TimingName

NodeKind = Literal["database", "proxy", "controller", "store"]
LabTopology = Literal["replication", "galera", "two-sites", "group-replication"]

# The client and the controllers are in the first.
SITES = ("east", "west")
SUBNET = "10.77.0"
CLIENT_ADDRESS = f"{SUBNET}.41"
API_PORT, ETCD_PORT = 7480, 2379
WRITER_HOSTGROUP, READER_HOSTGROUP = 10, 20
PROXY_ADMIN_PORT = 6032
CHECK_PORT = 7481
OLD_HEARTBEAT = "old-heartbeat"
# In the order in which a node starts them.
PROCESSES: dict[NodeKind, tuple[str, ...]] = {
    "database": ("database", "heartbeat"),
    "proxy": ("proxy", "agent", "keepalived"),
    "controller": ("controller",),
    "store": ("etcd",),
}


class Account(BaseModel):
    user: str
    password: str


class AppAccount(Account):
    model_config = ConfigDict(serialize_by_alias=True)

    schema_name: str = Field(default="app", alias="schema")


class Node(BaseModel):
    kind: NodeKind
    netns: str
    address: str
    port: int | None = None
    site: str | None = None
    pidfiles: dict[str, Path]


class Options(BaseModel):
    database: Flavor = "mariadb"
    proxy: ProxyKind = "haproxy"
    topology: LabTopology = "replication"
    servers: int = 3
    proxies: int = 2
    # With several there are three members of etcd.
    controllers: int = 1
    tls: bool = True
    timing: TimingName = "fast"
    # In place of the timing's own.
    failure_timeout: float | None = None
    alert_url: str | None = None
    acks: int = 1
    rejoin: Literal["rewind", "quarantine", "rebuild"] = "rewind"
    errant_repair: Literal["if_no_data_changed", "on_request"] = "if_no_data_changed"
    # The size of sysbench's table, which the servers begin with.
    megabytes: int = 0
    # The database servers are known by IPv6 addresses.
    ipv6: bool = False
    # An estate as it is found, with nothing of tillerman's running.
    unmanaged: bool = False

    @property
    def seconds_to_detect(self) -> float:
        return self.failure_timeout or TIMINGS[self.timing].failure_timeout

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    def check(self) -> None:
        if self.acks >= self.servers or (self.acks > 1 and self.database == "mariadb"):
            raise UsageError("--acks must be less than --servers, and MariaDB can wait for one replica only")
        if self.unmanaged and (self.proxy != "proxysql" or self.ipv6):
            raise UsageError(
                "an unmanaged lab has ProxySQL and IPv4; put proxysql on PATH, and leave those options out"
            )
        if self.unmanaged and (self.controllers > 1 or self.topology != "replication"):
            raise UsageError("an unmanaged lab has no controller yet; leave --controllers and --topology out")
        database = {"galera": "mariadb", "group-replication": "mysql"}.get(self.topology)
        if database and (self.database != database or self.proxy == "maxscale" or self.ipv6):
            raise UsageError(f"--topology {self.topology} needs --database {database}, and no MaxScale or --ipv6")
        if database and self.servers < 3:
            raise UsageError(f"--topology {self.topology} needs three servers or more, for a quorum")


class Lab(BaseModel):
    cluster: str = "lab"
    api: list[str]
    token: str
    # With TLS: the authority of the controllers' certificates. In an unmanaged lab, `init` makes it.
    ca: Path | None = None
    client_netns: str
    vip: str = f"{SUBNET}.100"
    write_port: int = 6033
    read_port: int = 6034
    app: AppAccount
    admin: Account
    # Only in an unmanaged lab.
    proxy_admin: Account | None = None
    replication: Account | None = None
    nodes: dict[str, Node]

    # The rest is the lab's own business.
    folder: Path
    options: Options
    programs: dict[str, Path]
    agent_tokens: dict[str, str]
    accounts: dict[str, Account]

    def names(self, kind: NodeKind) -> list[str]:
        return [name for name, node in self.nodes.items() if node.kind == kind]

    def node(self, name: str, kind: NodeKind | None = None) -> Node:
        choices = self.names(kind) if kind else list(self.nodes)
        if name not in choices:
            raise UsageError(f"{name!r} is no {kind or 'node'} of this lab; choose one of {', '.join(choices)}")
        return self.nodes[name]

    def write(self, name: str) -> None:
        path = self.folder / f"{name}.new"
        path.touch(0o600)
        path.write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n")
        path.replace(self.folder / name)

    @staticmethod
    def load(folder: Path) -> "Lab":
        try:
            return Lab.model_validate_json((folder / "lab.json").read_bytes())
        except (OSError, ValidationError):
            raise UsageError(
                f"{folder} holds no running lab; start one with `tillerman lab up --dir {folder}`"
            ) from None


def both_families(address: str) -> tuple[str, str]:
    """A host's IPv4 and IPv6 addresses, from either. They end in the same digits."""
    number = address.replace(":", ".").rsplit(".", 1)[1]
    return f"{SUBNET}.{number}", f"fd77::{number}"


def netns_prefix(folder: Path) -> str:
    """Follows from the folder alone, so that a lab can be removed whatever became of its files."""
    return f"tm-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}-"


def _site_of(kind: NodeKind, number: int, count: int) -> str:
    return SITES[kind in ("database", "proxy") and 2 * (number - 1) >= count]


def plan(folder: Path, options: Options, programs: dict[str, Path], secret: str) -> Lab:
    """The passwords follow from `secret`, so labs that share it can share a first data folder."""

    def account(user: str) -> Account:
        return Account(user=user, password=hashlib.sha256(f"{secret}{user}".encode()).hexdigest()[:24])

    prefix = netns_prefix(folder)
    kinds: list[tuple[NodeKind, str, int, int]] = [
        ("database", "db", 10, options.servers),
        ("proxy", "proxy", 20, options.proxies),
        ("controller", "ctl", 30, options.controllers),
        ("store", "etcd", 50, 3 * (options.controllers > 1)),
    ]
    nodes = {
        f"{stem}{number}": Node(
            kind=kind,
            netns=f"{prefix}{stem}{number}",
            address=both_families(f"{SUBNET}.{base + number}")[options.ipv6 and kind == "database"],
            port=3306 if kind == "database" else None,
            site=_site_of(kind, number, count) if options.topology == "two-sites" else None,
            pidfiles={process: folder / f"{stem}{number}" / f"{process}.pid" for process in PROCESSES[kind]},
        )
        for kind, stem, base, count in kinds
        for number in range(1, count + 1)
    }
    accounts = {
        user: account(user) for user in ("tillerman", "agent", "monitor", "heartbeat", "proxy_admin", "probe", "etcd")
    }
    for name in (name for name, node in nodes.items() if node.kind == "database"):
        accounts[f"repl_{name}"] = Account(user=f"repl_{name}", password=account("repl").password)
    lab = Lab(
        api=[f"{options.scheme}://{node.address}:{API_PORT}" for node in nodes.values() if node.kind == "controller"],
        ca=folder / "tls" / "ca.pem" if options.tls else None,
        token=secrets.token_hex(16),
        client_netns=f"{prefix}client",
        app=AppAccount(**account("app").model_dump()),
        admin=account("admin"),
        nodes=nodes,
        folder=folder,
        options=options,
        programs=programs,
        agent_tokens={name: secrets.token_hex(16) for name, node in nodes.items() if node.kind == "proxy"},
        accounts=accounts,
    )
    if options.unmanaged:
        lab.api, lab.ca = [url.replace("http:", "https:") for url in lab.api], folder / "ctl1" / "ca.pem"
        lab.accounts |= {user: account(user) for user in ("app_ro", "reports", "percona")}
        lab.proxy_admin, lab.replication, lab.read_port = accounts["proxy_admin"], account("repl"), lab.write_port
        nodes["db1"].pidfiles[OLD_HEARTBEAT] = folder / "db1" / f"{OLD_HEARTBEAT}.pid"
    return lab
