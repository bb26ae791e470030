"""What the tests that run real programs share."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

import httpx
import tomlkit

from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.model import CHECK_PORT
from tillerman_lab.network import holders, inside
from tillerman_lab.processes import GaveUp, wait_for

DATA = Path(__file__).parent / "data"
INSERT = "INSERT INTO app.ledger (run, number) VALUES (0, 0)"
HOSTS = ("proxy1", "proxy2")
TILLERMAN = [sys.executable, "-m", "tillerman_cli"]
# By the folder of a shared lab, the id of the last event that belongs to an earlier test.
EARLIER_EVENTS = {}
PORTS = itertools.cycle(random.SystemRandom().sample(range(15_000, 32_000), 17_000))
# The real proxies that the running test has used, for the summary.
PROXIES_USED = set()


def recorded(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def tillerman(*arguments, timeout=200, piped="", **environment):
    command = [*TILLERMAN, *map(str, arguments)]
    env = {key: value for key, value in os.environ.items() if key not in ("TILLERMAN_URL", "TILLERMAN_TOKEN")}
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env | environment, input=piped)


def cli(lab, *arguments):
    with inside(lab.client_netns):
        return tillerman(*arguments, **access.variables(lab))


def one_message(done, status):
    """The command failed with `status` and a single line, which is returned."""
    assert done.returncode == status, done.stderr
    [line] = done.stderr.splitlines()
    return line


def until(lab, holds, what="the cluster to change"):
    def look():
        cluster = access.status(lab)
        if not holds(cluster):
            raise TillermanError(json.dumps(cluster))
        return cluster

    return wait_for(what, look, pause=0.1)


def until_replaced(lab, old_primary):
    return until(lab, lambda cluster: cluster["primary"] != old_primary and not cluster["operation"], "a promotion")


server, proxysql_admin, who_serves = access.server, access.proxysql_admin, access.who_serves


def ackers(cluster):
    return [entry["name"] for entry in cluster["servers"] if entry["acker"]]


def events(lab, kind=None, **fields):
    wanted = (fields | ({"kind": kind} if kind else {})).items()
    found = access.get(lab, "/v1/events?limit=1000")["events"]
    return [event for event in found if wanted <= event.items() and event["id"] > EARLIER_EVENTS.get(lab.folder, 0)]


def event(lab, kind, **fields):
    return wait_for(f"an event of kind {kind}", lambda: events(lab, kind, **fields), pause=0.1)[0]


def post(lab, action, **body):
    return access.call(lab, "POST", f"/v1/clusters/{lab.cluster}/{action}", body)


def refusal(response):
    assert response.status_code == 409, response.text
    return response.json()["code"]


def run(lab, *arguments):
    """The command succeeded, and printed this."""
    done = cli(lab, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def until_whole(lab):
    """Do nothing but restart what has stopped, until every server is in service."""

    def is_whole():
        lifecycle.start_all(lab)
        return lifecycle.is_ready(lab)

    wait_for("every server to be in service", is_whole, 120, pause=0.2)
    return access.status(lab)


def problem(lab, text):
    def found():
        problems = access.status(lab)["problems"]
        if not (matching := [one for one in problems if text in one]):
            raise TillermanError(f"there are only {problems}")
        return matching

    return wait_for(f"a problem that says {text!r}", found, pause=0.1)[0]


def replication(lab, name):
    """SHOW REPLICA STATUS, in MySQL's words."""
    [row] = access.sql(lab, name, "SHOW REPLICA STATUS")
    return {key.replace("Master", "Source").replace("Slave", "Replica"): value for key, value in row.items()}


def change_source(lab, name, options):
    mysql = f"CHANGE REPLICATION SOURCE TO {options}"
    mariadb = f"CHANGE MASTER TO {options.replace('SOURCE', 'MASTER')}"
    statement = mysql if lab.options.database == "mysql" else mariadb
    # Repair may start a thread between these two.
    wait_for("the change", lambda: access.sql(lab, name, "STOP REPLICA", statement, "START REPLICA") == [])


def write_on_replica(lab, name, *statements):
    """As an administrator who goes round read_only."""
    lift = ["SET GLOBAL super_read_only = 0"] if lab.options.database == "mysql" else []
    access.sql(lab, name, *lift, *statements)


def purge_binlogs(lab, name):
    def only_one_is_left():
        newest = access.sql(lab, name, "SHOW BINARY LOGS")[-1]["Log_name"]
        return len(access.sql(lab, name, f"PURGE BINARY LOGS TO '{newest}'", "SHOW BINARY LOGS")) == 1

    access.sql(lab, name, "FLUSH LOCAL BINARY LOGS")
    wait_for("the binlogs to go", only_one_is_left, pause=0.2)


def waiting_commits(lab, name):
    [row] = access.sql(lab, name, "SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%_wait_sessions'")
    return int(row["Value"])


def outlast(seconds):
    """For what must not happen: there is no condition to wait for."""
    time.sleep(seconds)


def assert_nothing_lost(client, on=None):
    account = client.account(on)
    assert account.acknowledged > 0
    assert (account.lost, account.doubled, account.invented) == ([], [], [])


def wait_until_equal(lab, names):
    try:
        wait_for(f"{names} to have equal rows", lambda: access.have_equal_rows(lab, names), pause=0.2)
    except GaveUp as error:
        # Rows that stay different may be a lost or doubled write, which must not pass for a busy machine.
        raise AssertionError(str(error)) from None


def stop(lab, node, process):
    faults.kill(lab, node, process)
    wait_for(f"the {process} of {node} to end", lambda: not processes.pid_of(lab.nodes[node], process))


def die_after(lab, step):
    """Replace the controller with one that dies once that step of an operation is done."""
    if processes.pid_of(lab.nodes["ctl1"], "controller"):
        stop(lab, "ctl1", "controller")
    script, settings = DATA.parent / "stories" / "dying_controller.py", lab.folder / "ctl1" / "controller.toml"
    processes.start(lab.nodes["ctl1"], "controller", [sys.executable, script, step, "controller", "--config", settings])


@contextmanager
def edited(lab, node, process):
    """Change a daemon's settings, and restart it."""
    path = lab.folder / node / f"{process}.toml"
    settings = tomllib.loads(path.read_text())
    yield settings
    path.write_text(tomlkit.dumps(settings))
    stop(lab, node, process)
    lifecycle.start(lab, node)


def configure(lab, **changes):
    with edited(lab, "ctl1", "controller") as settings:
        cluster = settings["clusters"][lab.cluster]
        for name, entry in changes.pop("servers", {}).items():
            cluster["servers"][name] |= entry
        cluster |= changes
    until(lab, lambda cluster: all(one["reachable"] or one["error"] for one in cluster["servers"]))


def until_held_by(lab, host, ip=None):
    wait_for(f"{host} alone to hold the address", lambda: holders(lab, ip) == [host])


def other(host):
    return HOSTS[host == HOSTS[0]]


def reads_go_to(lab, servers):
    wait_for(f"reads on {servers}", lambda: all(who_serves(lab, host, lab.read_port) == servers for host in HOSTS))


def writes_go_to(lab, host, name):
    wait_for(f"{host} to write to {name}", lambda: who_serves(lab, host, lab.write_port, clients=2) == {name})


def on_host(lab, host, *arguments):
    """`tillerman agent ...` succeeded there, and printed this."""
    done = tillerman("lab", "exec", "--dir", lab.folder, host, "--", *TILLERMAN, "agent", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def http_check(lab, host, path, method="GET"):
    with inside(lab.client_netns), httpx.Client(trust_env=False, verify=False) as client:
        try:
            return client.request(method, f"http://{lab.nodes[host].address}:{CHECK_PORT}{path}").status_code
        except (httpx.ConnectError, httpx.ReadError):  # A killed agent's port resets those who came last.
            return None


def free_port():
    """From below those that the kernel gives out, so that no connection takes it before its program has started."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(PORTS))):
            return port


def write_that_reaches_no_replica(lab, statement="INSERT INTO app.ledger (run, number) VALUES (0, 424242)"):
    """Returns a thread, and a list that gets what the client is told."""
    told = []

    def write():
        try:
            access.sql(lab, "db1", statement)
            told.append("ok")
        except TillermanError:
            told.append("error")

    stop(lab, "db1", "heartbeat")
    wait_for("the last beat", lambda: not waiting_commits(lab, "db1"))
    faults.cut(lab, "db1", ["db2", "db3"])
    (thread := threading.Thread(target=write)).start()
    wait_for("it to wait", lambda: waiting_commits(lab, "db1"))
    return thread, told
