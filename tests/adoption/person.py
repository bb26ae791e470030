"""Does to a lab what the manual and the commands tell a person to do."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support import HOSTS, TILLERMAN, other, run, stop, tillerman, until
from tillerman_keepalived import conf
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.model import OLD_HEARTBEAT
from tillerman_lab.network import holders
from tillerman_lab.processes import wait_for


def config_of(lab, node):
    return lab.folder / node / ("controller.toml" if node == "ctl1" else "agent.toml")


def command_on(lab, node, *arguments):
    return ["lab", "exec", "--dir", lab.folder, node, "--", *TILLERMAN, *arguments]


def on(lab, node, *arguments, status=(0,)):
    done = tillerman(*command_on(lab, node, *arguments))
    assert done.returncode in status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def doctor_arguments(lab, node, with_options=True):
    if node != "ctl1":
        return ["doctor", "--config", config_of(lab, node), "--keepalived", lab.folder / node / "keepalived.conf"]
    options = [f"--options={name}={lab.folder / name / 'my.cnf'}" for name in lab.names("database")]
    return ["doctor", "--config", config_of(lab, node), *(options if with_options else [])]


def findings(lab, node="ctl1", with_options=True):
    return json.loads(on(lab, node, *doctor_arguments(lab, node, with_options), "--json", status=(0, 1)))["findings"]


def set_options(lab, name, *lines):
    with (lab.folder / name / "my.cnf").open("a") as file:
        file.write("".join(f"{line}\n" for line in lines))


def apply_in_parallel(lab):
    """The lab's MariaDB servers come without parallel appliers, which `doctor` warns of."""
    for name in lab.names("database") if lab.options.database == "mariadb" else ():
        set_options(lab, name, "slave_parallel_threads = 4")
        channels = [row for row in access.sql(lab, name, "SHOW ALL SLAVES STATUS") if row["Slave_SQL_Running"] == "Yes"]
        stops, starts = (
            [f"{verb} SLAVE '{row['Connection_name']}' SQL_THREAD" for row in channels] for verb in ("STOP", "START")
        )
        access.sql(lab, name, *stops, "SET GLOBAL slave_parallel_threads = 4", *starts)


def restart(lab, name):
    faults.shut_down(lab, name, "database")
    lifecycle.start(lab, name)


def follow(lab, steps):
    """The steps that need no judgement."""
    for step in steps:
        where, lines = step["where"], step["lines"]
        match step["kind"]:
            case "sql":
                access.sql(lab, where, *lines)
            case "proxysql":
                access.proxysql_admin(lab, where, *lines)
            case "options":
                set_options(lab, where, *lines)
            case "restart":
                restart(lab, where)


def reload(lab, node, process):
    processes.send([processes.pid_of(lab.nodes[node], process)], signal.SIGHUP)


def set_mode(lab, mode):
    path = config_of(lab, "ctl1")
    path.write_text(re.sub(r'(?m)^mode = ".*"', f'mode = "{mode}"', path.read_text()))
    reload(lab, "ctl1", "controller")
    return until(lab, lambda now: now["mode"] == mode and now["primary"] and len(now["agents"]) == len(HOSTS))


def init(lab):
    made, hosts = lab.folder / "ctl1" / "made", [f"--proxy={lab.nodes[host].address}" for host in HOSTS]
    found = ["--server", lab.nodes["db2"].address, *hosts, "--keepalived", lab.folder / "proxy1" / "keepalived.conf"]
    own = ["--proxy-user", lab.proxy_admin.user, "--timing", "fast", "--portable", "--into", made]
    return made, on(lab, "ctl1", "init", lab.cluster, *found, *own)


def install(lab, made):
    access.sql(lab, "db1", *(made / "accounts.sql").read_text().splitlines())
    shutil.copytree(made / "controller", lab.folder / "ctl1", dirs_exist_ok=True)
    shutil.copy(made / "operator.token", lab.folder / "ctl1")
    for host in HOSTS:
        shutil.copytree(made / host, lab.folder / host, dirs_exist_ok=True)
        on(lab, host, "keepalived", "render", "--config", config_of(lab, host), "--into", lab.folder / host)
    for node in ("ctl1", *HOSTS):
        lifecycle.start(lab, node)


def replace_heartbeat(lab, made):
    for name in lab.names("database"):
        wait_for(
            "the account", lambda name=name: access.sql(lab, name, "SHOW GRANTS FOR tillerman_heartbeat@'127.0.0.1'")
        )
        shutil.copytree(made / name, lab.folder / name, dirs_exist_ok=True)
        lifecycle.start(lab, name)
    stop(lab, "db1", OLD_HEARTBEAT)


def change_over(lab, instance_of):
    """From the VRRP instance that each host has, to the text that `instance_of` gives for it."""

    def put(host, text):
        path = lab.folder / host / "keepalived.conf"
        lines = path.read_text().splitlines()
        for old in conf.read(path, follow_includes=False).all("vrrp_instance"):
            del lines[old.first_line - 1 : old.last_line]
        path.write_text("\n".join([*(line for line in lines if not line.startswith("include")), text, ""]))
        log = Path(lab.folder / host / "keepalived.log")
        reloads = log.read_text().count("Reload finished") + log.read_text().count("Reloading\n")
        reload(lab, host, "keepalived")
        wait_for(
            "the reload",
            lambda: log.read_text().count("Reload finished") + log.read_text().count("Reloading\n") > reloads,
        )

    [holder] = holders(lab)
    put(other(holder), "")
    put(holder, instance_of(holder))
    wait_for("the holder to have the address", lambda: holders(lab) == [holder])
    put(other(holder), instance_of(other(holder)))


def take_over(lab, host):
    wait_for("the route", lambda: "follow" in (lab.folder / host / "state" / "agent.json").read_text())
    on(lab, host, "agent", "take-over", "--config", config_of(lab, host))


def restart_in_maintenance(lab, name):
    if name == access.status(lab)["primary"]:
        access.operate(lab, "switchover")
    run(lab, "maintenance", "start", lab.cluster, name, "--for", "10m", "--reason", "options", "--wait")
    restart(lab, name)
    run(lab, "maintenance", "end", lab.cluster, name, "--wait")


def mend(lab, name):
    own = [one for one in findings(lab) if one["where"] == name]
    fixes = [step for one in own if one["severity"] == "error" or one["check"] == "sync_binlog" for step in one["fix"]]
    follow(lab, [step for step in fixes if step["kind"] != "restart"])
    if any(step["kind"] == "restart" for step in fixes):
        restart_in_maintenance(lab, name)


def manage(lab):
    set_mode(lab, "manual")
    wait_for("the repair", lambda: run(lab, "errant", "repair", lab.cluster, "db3", "--yes"))
    for name in reversed(lab.names("database")):
        mend(lab, name)


def make_lossless(lab):
    options = doctor_arguments(lab, "ctl1")[1:]
    command = [*TILLERMAN, *map(str, command_on(lab, "ctl1", "lossless", lab.cluster, *options, "--yes"))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as waiting:
        said = ""
        while (line := waiting.stdout.readline()) and not line.startswith("Waiting"):
            said += line
        assert line, said
        subprocess.run(re.search(r"mv \S+ \S+", said)[0].split(), check=True)
        reload(lab, "ctl1", "controller")
        cost = waiting.stdout.read()
    secrets = [path.read_text().strip() for path in (lab.folder / "ctl1" / "controller.credentials").iterdir()]
    assert [secret for secret in secrets if secret in said] == []
    return cost
