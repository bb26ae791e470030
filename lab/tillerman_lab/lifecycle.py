"""Brings a lab up, restarts its nodes, and takes it down."""

import re
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from tillerman_core.errors import TillermanError, UsageError
from tillerman_keepalived.track import track_path
from tillerman_lab import (
    access,
    certificates,
    databases,
    estate,
    etcd,
    model,
    network,
    processes,
    programs,
    relay,
    settings,
    sites,
)
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Lab, Options
from tillerman_lab.processes import pid_of, wait_for
from tillerman_service.notifier import unusable

# Written first, so that `down` knows the folder for a lab's even after a crash.
PLAN_FILE = "plan.json"
_OWN_ENTRY = re.compile(r"(db|proxy|ctl|etcd)\d+|seed|tls|line|(lab|plan)\.json(\.new)?")
_TILLERMAN = (sys.executable, "-m", "tillerman_cli")


def up(
    folder: Path,
    options: Options,
    mysql_home: Path | None = None,
    say: Callable[[str], None] = print,
    seeds: Seeds | None = None,
    build: Callable[[Lab, Seeds], None] | None = None,
) -> Lab:
    """Returns when the cluster is ready for a failover. A lab that fails to start is removed."""
    folder = folder.resolve()
    programs.require_root()
    _check_folder(folder)
    _check_alert_url(options.alert_url)
    options.check()
    seeds = seeds or Seeds(folder / "seed")
    found = programs.find(options.database, options.proxy, mysql_home, say, with_etcd=options.controllers > 1)
    lab = model.plan(folder, options, found | programs.find_for(options.topology), seeds.secret)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}; choose another --dir") from None
    try:
        lab.write(PLAN_FILE)
        (build or (_build_unmanaged if options.unmanaged else build_managed))(lab, seeds)
        lab.write("lab.json")
    except BaseException:
        down(folder)
        raise
    return lab


def _check_folder(folder: Path) -> None:
    if not re.fullmatch(r"[\w/.+=~-]+", str(folder)):
        raise UsageError("the lab's programs cannot take spaces or signs in a path; choose a plainer --dir")
    if network.namespaces(folder) or (folder / PLAN_FILE).exists():
        raise UsageError(f"{folder} has a lab already; remove it with `tillerman lab down --dir {folder}`")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder; choose a new one, since `lab down` removes it")


def _check_alert_url(url: str | None) -> None:
    if url is not None and unusable({"--alert-url": url}):
        raise UsageError("--alert-url is not a URL that Apprise accepts, such as json://HOST:PORT/PATH")


def build_managed(lab: Lab, seeds: Seeds) -> None:
    network.create(lab)
    if lab.options.topology == "two-sites":
        sites.connect(lab)
    certificates.write_for(lab)
    for name in lab.names("proxy"):
        settings.write_proxy_host(lab, name)
        # MaxScale reads the accounts from the servers when it starts, so it waits for them.
        if lab.options.proxy != "maxscale":
            start_process(lab, name, "proxy")
    for name in lab.names("controller"):
        settings.write_controller(lab, name)
    for name in lab.names("store"):
        (lab.folder / name).mkdir()
        start(lab, name)
    databases.prepare(lab, seeds)
    shutil.rmtree(lab.folder / "seed", ignore_errors=True)
    if lab.options.topology == "galera":
        processes.start(lab.nodes["db1"], "database", [*command_of(lab, "db1", "database"), "--wsrep-new-cluster"])
        wait_for("db1 to start", lambda: _accepts_clients(lab, "db1"))
    for name in lab.names("database"):
        start_process(lab, name, "database")
    for name in [*lab.names("controller"), *lab.names("proxy")] if relay.is_needed(lab.options.alert_url) else []:
        processes.spawn(
            lab.folder / name / "relay.pid", [sys.executable, "-m", relay.__name__, lab.folder / PLAN_FILE, name]
        )
    for name in lab.names("database"):
        start(lab, name)
    databases.open_first_primary(lab)
    if lab.names("store"):
        etcd.prepare(lab)
    for name in lab.names("controller"):
        start(lab, name)
    for name in lab.names("proxy"):
        start_process(lab, name, "proxy")
        start_process(lab, name, "agent")
    # Started any sooner, keepalived would move the address about while the agents raise their claims.
    _wait_while_running(lab, "the agents", lambda: _hosts_are_fit(lab), unstarted="keepalived")
    for name in lab.names("proxy"):
        start(lab, name)
    wait_until_ready(lab)
    if lab.options.topology == "two-sites":
        wait_for("the address to be in the client's site", lambda: access.holder(access.status(lab)) == "proxy1")


def build_servers(lab: Lab, seeds: Seeds) -> None:
    """The network and the database servers, which do not replicate yet."""
    network.create(lab)
    (lab.folder / "ctl1").mkdir()
    certificates.write_for(lab)
    databases.prepare(lab, seeds)
    shutil.rmtree(lab.folder / "seed", ignore_errors=True)
    for name in lab.names("database"):
        start_process(lab, name, "database")
    for name in lab.names("database"):
        start(lab, name)


def _build_unmanaged(lab: Lab, seeds: Seeds) -> None:
    build_servers(lab, seeds)
    for name in lab.names("proxy"):
        estate.write_proxy_host(lab, name)
    # Hosts that start together may both take the address, and the loser would keep a client's transaction open.
    first = lab.names("proxy")[0]
    start(lab, first)
    wait_for("the address to be taken", lambda: network.holders(lab) == [first])
    start_all(lab)
    estate.start_replication(lab)
    estate.wait_until_it_serves(lab)


def start(lab: Lab, name: str) -> None:
    """Start whatever of this node is not running."""
    node = lab.node(name)
    for process in node.pidfiles:
        start_process(lab, name, process)
        # pt-heartbeat gives up if its server is not there yet.
        if process == "database":
            wait_for(f"{name} to start", lambda: not pid_of(node, "database") or _accepts_clients(lab, name))
            _check_running(lab, name, process)


def install_mysql(lab: Lab, name: str, home: Path) -> None:
    """From its next start, this node runs another MySQL, as after an upgrade of the package."""
    lab.node(name, "database")
    if lab.options.database != "mysql":
        raise UsageError("--mysql-home is for a lab of MySQL servers")
    lab.programs[f"mysqld of {name}"] = programs.find("mysql", lab.options.proxy, home, print)["mysqld"]
    lab.write("lab.json")


def start_all(lab: Lab) -> None:
    for name in lab.nodes:
        start(lab, name)


def _accepts_clients(lab: Lab, name: str) -> bool:
    """Asked from inside the node, so that it works across a fault of the network too."""
    inner = lab.model_copy(update={"client_netns": lab.nodes[name].netns})
    access.connect(inner, "127.0.0.1", lab.nodes[name].port or 0, lab.admin).close()
    return True


def start_process(lab: Lab, name: str, process: str) -> None:
    node = lab.nodes[name]
    if pid_of(node, process) or not estate.is_installed(lab, name, process):
        return
    if process == "keepalived":
        _clear_after_keepalived(lab, name)
    processes.start(node, process, command_of(lab, name, process))


def _clear_after_keepalived(lab: Lab, name: str) -> None:
    """A killed keepalived leaves its pidfiles, on which the next one would give up."""
    for pidfile in (lab.folder / name).glob("keepalived-*.pid"):
        pidfile.unlink()


def command_of(lab: Lab, name: str, process: str) -> list[str | Path]:
    folder = lab.folder / name
    match process:
        case "database":
            return databases.server_command(lab, name)
        case "heartbeat":
            return databases.heartbeat_command(lab)
        case model.OLD_HEARTBEAT:
            return estate.old_heartbeat_command(lab)
        case "proxy" if lab.options.proxy == "proxysql":
            places: list[str | Path] = ["-c", folder / "proxysql.cnf", "-D", folder / "proxysql"]
            return [lab.programs["proxysql"], "--no-version-check", "-f", *places]
        case "proxy" if lab.options.proxy == "maxscale":
            return programs.maxscale_command(lab.programs["maxscale"], folder / "maxscale.cnf", folder / "maxscale")
        case "proxy":
            return [lab.programs["haproxy"], "-db", "-f", folder / "haproxy.cfg"]
        case "etcd":
            return etcd.command(lab, name)
        case "keepalived":
            pidfiles: list[str | Path] = ["-p", folder / "keepalived-parent.pid", "-r", folder / "keepalived-vrrp.pid"]
            flags = ["--dont-fork", "--dont-respawn", "--vrrp", "--log-console", "--no-syslog"]
            return [lab.programs["keepalived"], *flags, "-f", folder / "keepalived.conf", *pidfiles]
        case _:
            return [*_TILLERMAN, process, "--config", folder / f"{process}.toml"]


def _check_running(lab: Lab, name: str, process: str) -> None:
    if not pid_of(lab.nodes[name], process):
        raise TillermanError(f"the {process} of {name} has stopped:\n{processes.log_tail(lab.nodes[name], process)}")


def last_words(lab: Lab) -> str:
    """The end of the controller's log, and of any agent's that has stopped."""
    daemons = [
        (name, pidfile)
        for name, node in lab.nodes.items()
        for pidfile in node.pidfiles
        if pidfile in ("controller", "agent")
    ]
    return "".join(
        f"\nThe log of the {daemon} of {name} ends:\n{processes.log_tail(lab.nodes[name], daemon, lines=60)}"
        for name, daemon in daemons
        if daemon == "controller" or not pid_of(lab.nodes[name], daemon)
    )


def wait_until_ready(lab: Lab) -> None:
    _wait_while_running(lab, "the lab to be ready", lambda: is_ready(lab))


def _wait_while_running(lab: Lab, what: str, look: Callable[[], bool], unstarted: str = "") -> None:
    """A process that has stopped ends the wait at once, with the end of its log."""
    every = [(name, pidfile) for name, node in lab.nodes.items() for pidfile in node.pidfiles if pidfile != unstarted]
    expected = [(name, one) for name, one in every if estate.is_installed(lab, name, one)]
    wait_for(what, lambda: not all(pid_of(lab.nodes[name], one) for name, one in expected) or look(), pause=0.1)
    for name, process in expected:
        _check_running(lab, name, process)


def _hosts_are_fit(lab: Lab) -> bool:
    tracks = [track_path(lab.folder / name / "run") for name in lab.names("proxy")]
    if not all(track.exists() and int(track.read_text()) >= 0 for track in tracks):
        raise TillermanError(f"a proxy host is not fit for the address: {access.status(lab)['problems']}")
    return True


def is_ready(lab: Lab) -> bool:
    cluster = access.status(lab)
    if not (cluster["failover_ready"]["ready"] or cluster["not_managed"]):
        raise TillermanError("; ".join(cluster["failover_ready"]["reasons"] + cluster["problems"]))
    replicas = [server for server in cluster["servers"] if server["name"] != cluster["primary"]]
    direct = [
        replica
        for replica in replicas
        if cluster["topology"] == "replication" and replica["source"] in (None, cluster["primary"])
    ]
    faults = [f"{replica['name']} is no acker" for replica in direct if not replica["acker"]]
    if (
        len([host for host in cluster["agents"] if host["writer"] and host["writer"] == cluster["primary"]])
        < lab.options.proxies
    ):
        faults.append("a proxy host does not have the route")
    # What a killed agent last reported, and its track file, would pass for those of its successor.
    faults += [f"the agent of {host['name']} is not connected" for host in cluster["agents"] if not host["connected"]]
    for agent in cluster["agents"]:
        serving = [replica for replica in replicas if not replica["spare"]]
        readers = {replica["name"] for replica in [one for one in serving if one["site"] == agent["site"]] or serving}
        faults += [access.describe_drained(cluster, name) for name in readers - set(agent["readers"])]
        faults += [f"{name} still serves reads" for name in set(agent["readers"]) - readers]
    if access.holder(cluster) is None:
        faults.append("the address has no one holder")
    if faults:
        raise TillermanError("; ".join(faults + cluster["problems"]))
    _hosts_are_fit(lab)
    with access.connect(lab, lab.vip, lab.write_port, lab.app) as connection:
        return bool(access.execute(connection, "SELECT COUNT(*) FROM app.ledger WHERE id = 0"))


def down(folder: Path) -> bool:
    """End every process in the lab's namespaces, and remove those and its files. False if there was none."""
    folder = folder.resolve()
    programs.require_root()
    namespaces = network.namespaces(folder)
    # Frozen first, so that no part of the lab reacts to the end of another.
    processes.send(processes.pids_in(namespaces), signal.SIGSTOP)
    processes.kill_all_in(namespaces)
    for namespace in namespaces:
        try:
            programs.run(programs.which("ip") or "ip", "netns", "delete", namespace.name)
        except TillermanError:
            # A `lab up` whose processes were just ended clears up too.
            if namespace.exists():
                raise
    if not (folder / PLAN_FILE).exists():
        return bool(namespaces)
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == PLAN_FILE):
        if _OWN_ENTRY.fullmatch(entry.name):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    if not any(folder.iterdir()) and not folder.is_mount():
        folder.rmdir()
    return True
