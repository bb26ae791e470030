"""Things that go wrong. The product is told only of those that a person does through it."""

import contextlib
import secrets
import signal
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

import tomlkit
from pymysql.constants import COMMAND

from tillerman_core.errors import TillermanError, UsageError
from tillerman_lab import access, network, processes, sites
from tillerman_lab.model import CLIENT_ADDRESS, Lab, both_families
from tillerman_lab.programs import run, which
from tillerman_mysql.connection import quote

_TABLE = "table inet tillerman_lab"


def kill(lab: Lab, name: str, process: str | None = None) -> None:
    """SIGKILL one process: by default the node's main one."""
    processes.send([_pid(lab, name, process)], signal.SIGKILL)


def kill_together(lab: Lab, names: Sequence[str]) -> None:
    processes.send([_pid(lab, name, None) for name in names], signal.SIGKILL)


def shut_down(lab: Lab, name: str, process: str | None = None) -> None:
    """SIGTERM, as a service manager sends. Returns when the process has ended."""
    pid = _pid(lab, name, process)
    processes.send([pid], signal.SIGTERM)
    processes.wait_for(
        f"a process of {name} to end",
        lambda: pid not in processes.pids_in([network.NETNS_FOLDER / lab.nodes[name].netns]),
    )


def freeze(lab: Lab, name: str, process: str | None = None) -> None:
    processes.send([_pid(lab, name, process)], signal.SIGSTOP)


def thaw(lab: Lab, name: str, process: str | None = None) -> None:
    processes.send([_pid(lab, name, process)], signal.SIGCONT)


def _pid(lab: Lab, name: str, process: str | None) -> int:
    node = lab.node(name)
    process = process or next(iter(node.pidfiles))
    if process not in node.pidfiles:
        raise UsageError(f"{name} has no process {process!r}; it has {', '.join(node.pidfiles)}")
    pid = processes.pid_of(node, process)
    if pid is None:
        raise UsageError(f"the {process} of {name} is not running; start it with `tillerman lab start`")
    return pid


def cut(lab: Lab, name: str, peers: Sequence[str] = ()) -> None:
    """Drop every packet between a node and `peers`, or everyone. No connection is closed."""
    node = lab.node(name)
    others = [
        (lab.client_netns, CLIENT_ADDRESS) if peer == "client" else (lab.node(peer).netns, lab.node(peer).address)
        for peer in peers
    ]
    if not peers:
        # At the bridge, so that ARP stops too, as when a cable is pulled at the far end.
        run(lab.programs["ip"], "-n", network.switch_netns(lab), "link", "set", name, "nomaster")
        return
    # Each side drops what arrives. A drop on the way out would show the sender an error.
    _drop_from(lab, node.netns, [address for _, address in others])
    for netns, _ in others:
        _drop_from(lab, netns, [node.address])


def deafen(lab: Lab, name: str, peers: Sequence[str]) -> None:
    """Drop the packets from `peers` to a node. Its own still reach them."""
    _drop_from(lab, lab.node(name).netns, [lab.node(peer).address for peer in peers])


def _drop_from(lab: Lab, netns: str, addresses: list[str]) -> None:
    four, six = (", ".join(family) for family in zip(*map(both_families, addresses), strict=True))
    drops = f"ip saddr {{ {four} }} drop; ip6 saddr {{ {six} }} drop;"
    _nft(lab, netns, f"{_TABLE} {{ chain inbound {{ type filter hook input priority 0; {drops} }}; }}")


def heal(lab: Lab) -> None:
    """Mend every link and disk, and thaw every process. What was killed stays dead until `lab start`."""
    links = "".join(f"link set {name} master {network.bridge_of(lab, name)}\n" for name in lab.nodes)
    run(lab.programs["ip"], "-n", network.switch_netns(lab), "-batch", "-", stdin=links)
    if lab.options.topology == "two-sites":
        sites.mend(lab)
    for netns in [lab.client_netns, *(node.netns for node in lab.nodes.values())]:
        _nft(lab, netns, f"add {_TABLE}\ndelete {_TABLE}")
    processes.send(processes.pids_in(network.namespaces(lab.folder)), signal.SIGCONT)
    for name in lab.names("database"):
        _mend_disk(lab, name)


def _nft(lab: Lab, netns: str, rules: str) -> None:
    with network.inside(netns):
        run(lab.programs["nft"], "-f", "-", stdin=rules + "\n")


@contextlib.contextmanager
def lagging(lab: Lab, name: str, seconds: float = access.TIMEOUT) -> Iterator[None]:
    """Hold the applier up behind a lock, as a backup would. Both replication threads keep running."""
    with access.as_admin(lab, name, seconds) as connection:
        access.execute(connection, "FLUSH TABLES WITH READ LOCK")
        yield


def slow_down_disk(lab: Lab, name: str, seconds_per_sync: float = 3600) -> None:
    """Each sync of the server's takes that long. By default its disk hangs, while it goes on answering."""
    if not (strace := which("strace")):
        raise UsageError("a slow disk needs strace; on Debian, run `apt-get install strace`")
    if _tracers(lab, name):
        raise UsageError(f"the disk of {name} is slow already")
    delay = f"inject=fsync,fdatasync:delay_enter={round(seconds_per_sync * 1000)}ms"
    options = ["-f", "-o", "/dev/null", "-e", "trace=fsync,fdatasync", "-e", delay]
    pidfile = lab.folder / name / "strace.pid"
    (log := pidfile.with_suffix(".log")).write_text("")
    with network.inside(lab.node(name).netns):
        processes.spawn(pidfile, [strace, *options, "-p", str(_pid(lab, name, None))])
    if "attached" not in (said := processes.wait_for("strace to attach", log.read_text, pause=0.002)):
        raise TillermanError(said)


def _tracers(lab: Lab, name: str) -> list[int]:
    pidfile = lab.folder / name / "strace.pid"
    started = int(pidfile.read_text()) if pidfile.exists() else None
    return (
        [pid for pid in processes.pids_in([network.NETNS_FOLDER / lab.node(name).netns]) if pid == started]
        if started
        else []
    )


@contextlib.contextmanager
def slow_disk(lab: Lab, name: str, seconds_per_sync: float = 3600) -> Iterator[None]:
    slow_down_disk(lab, name, seconds_per_sync)
    try:
        yield
    finally:
        _mend_disk(lab, name)


def _mend_disk(lab: Lab, name: str) -> None:
    processes.send(_tracers(lab, name), signal.SIGKILL)
    processes.wait_for("strace to end", lambda: not _tracers(lab, name), pause=0.005)


def plant_errant(lab: Lab, name: str) -> None:
    """What configuration management does: it changes no data, and takes a GTID even when read-only."""
    access.sql(lab, name, "FLUSH PRIVILEGES")


@contextlib.contextmanager
def backup_lock(lab: Lab, name: str, seconds: float = access.TIMEOUT) -> Iterator[None]:
    """Rows go on being applied. Schema changes wait, and MySQL refuses to stop its applier."""
    mariadb = ["BACKUP STAGE START", "BACKUP STAGE BLOCK_DDL"]
    with access.as_admin(lab, name, seconds) as connection:
        access.execute(connection, *(["LOCK INSTANCE FOR BACKUP"] if lab.options.database == "mysql" else mariadb))
        yield


def stop_logging(lab: Lab, name: str) -> None:
    """MariaDB cannot begin its next binlog, as on a disk that is full for a moment. It goes on, and logs nothing."""
    if lab.options.database != "mariadb":
        raise UsageError("only MariaDB goes on without its binlog; MySQL ends itself")
    # It numbers the next binlog above anything of that name. But it first notes that number in this file.
    obstacle = lab.node(name, "database").pidfiles["database"].with_name("data") / "binlog.~rec~"
    obstacle.mkdir()
    try:
        with contextlib.suppress(TillermanError):
            access.sql(lab, name, "FLUSH LOCAL BINARY LOGS")
    finally:
        obstacle.rmdir()
    if access.sql(lab, name, "SHOW MASTER STATUS"):
        raise TillermanError(f"{name} still writes its binlog")


def reset_binlogs(lab: Lab, name: str) -> None:
    """What someone does to free a full disk. The server begins its GTIDs again."""
    with access.as_admin(lab, name) as connection:
        version = access.execute(connection, "SELECT @@version AS version")[0]["version"]
        is_old = lab.options.database == "mariadb" or version.startswith("8.0.")
        access.execute(connection, "RESET MASTER" if is_old else "RESET BINARY LOGS AND GTIDS")


def restart_replication(lab: Lab, name: str, unblock: Callable[[], object] = lambda: None) -> None:
    """MariaDB drops its relay log at that. `unblock` ends a lag, once the stop is done or waits for it."""
    # With half a transaction in its relay log, MySQL takes a minute to stop.
    with access.as_admin(lab, name, seconds=90) as connection, futures.ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(access.execute, connection, "STOP REPLICA")
        futures.wait([stopped], timeout=0.5)
        unblock()
        stopped.result()
        access.execute(connection, "START REPLICA")


@contextlib.contextmanager
def blocked_read_only(lab: Lab, name: str, seconds: float = access.TIMEOUT) -> Iterator[None]:
    """Someone tries to close a server whose commits wait. It goes through if they end before this block does."""
    variable = "super_read_only" if lab.options.database == "mysql" else "read_only"
    with access.as_admin(lab, name, seconds) as connection:
        [own] = access.execute(connection, "SELECT CONNECTION_ID() AS id")
        # Its answer may be long in coming, or never come.
        connection._execute_command(COMMAND.COM_QUERY, f"SET GLOBAL {variable} = 1")  # type: ignore[attr-defined]
        try:
            yield
        finally:
            with contextlib.suppress(TillermanError), access.as_admin(lab, name, seconds) as other:
                # After a restart, that id is someone else's.
                query = (
                    f"SELECT 1 FROM information_schema.PROCESSLIST WHERE ID = {own['id']} AND INFO LIKE 'SET GLOBAL%'"
                )
                if access.execute(other, query):
                    access.execute(other, f"KILL {own['id']}")


@contextlib.contextmanager
def temporary_table(lab: Lab, name: str, seconds: float = access.TIMEOUT) -> Iterator[None]:
    """An idle client has one. When it leaves, MariaDB logs a DROP under a GTID of its own, even when read-only."""
    with access.as_admin(lab, name, seconds) as connection:
        access.execute(connection, "SET SESSION binlog_format = MIXED", "CREATE TEMPORARY TABLE app.scratch (n INT)")
        yield


@contextlib.contextmanager
def in_maintenance(lab: Lab, name: str, seconds: float = access.TIMEOUT) -> Iterator[None]:
    """It runs out by itself, in case the controller is not there to be told of its end."""
    path = f"/v1/clusters/{lab.cluster}/servers/{name}/maintenance"
    answer = access.call(lab, "POST", path, {"duration": "1m", "reason": "a look at its host"}, seconds=seconds)
    if answer.is_error:
        raise TillermanError(f"maintenance: {answer.text}")
    try:
        yield
    finally:
        with contextlib.suppress(TillermanError):
            access.call(lab, "DELETE", path, seconds=seconds)


def rotate_replication_password(lab: Lab, primary: str) -> None:
    """On the servers and in the controllers' files. The replicas' channels still have the old one."""
    password = secrets.token_hex(12)
    accounts = [lab.accounts[f"repl_{name}"] for name in lab.names("database")]
    changes = ", ".join(f"{quote(one.user)}@'%' IDENTIFIED BY {quote(password)}" for one in accounts)
    access.sql(lab, primary, f"ALTER USER {changes}")
    for account in accounts:
        account.password = password
    lab.write("lab.json")
    for name in lab.names("controller"):
        path = lab.folder / name / "controller.toml"
        settings = tomllib.loads(path.read_text())
        settings["clusters"][lab.cluster]["replication_password"] = password
        path.write_text(tomlkit.dumps(settings))
        processes.send(filter(None, [processes.pid_of(lab.nodes[name], "controller")]), signal.SIGHUP)


def throttle(lab: Lab, name: str, megabits: int) -> None:
    """Limit the rate at which packets reach a node."""
    shape = ["root", "tbf", "rate", f"{megabits:d}mbit", "burst", "128kb", "latency", "20ms"]
    run(which("tc") or "tc", "-n", network.switch_netns(lab), "qdisc", "replace", "dev", name, *shape)
