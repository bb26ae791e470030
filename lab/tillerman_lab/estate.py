"""An unmanaged lab: a cluster as a DBA has it before tillerman, with the usual flaws."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tillerman_lab import access
from tillerman_lab.model import OLD_HEARTBEAT, PROXY_ADMIN_PORT, READER_HOSTGROUP, WRITER_HOSTGROUP, Account, Lab
from tillerman_lab.processes import wait_for
from tillerman_mysql.connection import quote

# A process of tillerman's runs once someone has put this file into the node's folder.
_NEEDS = {"controller": "controller.toml", "agent": "agent.toml", "heartbeat": "heartbeat.conf"}
_templates = Environment(
    loader=PackageLoader(__package__), undefined=StrictUndefined, keep_trailing_newline=True, trim_blocks=True
)


def is_installed(lab: Lab, name: str, process: str) -> bool:
    if process == OLD_HEARTBEAT:
        return not is_installed(lab, name, "heartbeat")
    return not lab.options.unmanaged or process not in _NEEDS or (lab.folder / name / _NEEDS[process]).exists()


def server_options(lab: Lab, number: int) -> str:
    gtids = "gtid_mode = ON\nenforce_gtid_consistency = ON\n" * (lab.options.database == "mysql")
    return f"[mysqld]\nserver_id = {number}\nlog_bin = binlog\nrelay_log = relay\n{gtids}" + "read_only = ON\n" * (
        number > 1
    )


def accounts_sql(lab: Lab) -> str:
    assert lab.replication is not None
    replica_status = "REPLICATION CLIENT" if lab.options.database == "mysql" else "REPLICA MONITOR"
    grants = [
        (lab.replication, "REPLICATION SLAVE ON *.*"),
        (lab.accounts["monitor"], f"{replica_status} ON *.*"),
        (lab.accounts["percona"], "ALL ON *.*"),
        (lab.accounts["app_ro"], "SELECT ON app.*"),
        (lab.accounts["reports"], "SELECT ON app.*"),
    ]
    return (
        "CREATE DATABASE percona;\n"
        "CREATE TABLE percona.heartbeat (ts VARCHAR(26) NOT NULL, server_id INT UNSIGNED NOT NULL PRIMARY KEY);\n"
    ) + "".join(
        f"CREATE USER {account.user}@'%' IDENTIFIED BY {quote(account.password)};\nGRANT {what} TO "
        f"{account.user}@'%';\n"
        for account, what in grants
    )


def old_heartbeat_command(lab: Lab) -> list[str | Path]:
    login = lab.folder / "db1" / f"{OLD_HEARTBEAT}.cnf"
    login.write_text(f"[client]\nuser = percona\npassword = {lab.accounts['percona'].password}\n")
    options = (
        "--no-version-check --update --replace --utc --database percona --host 127.0.0.1 --sentinel heartbeat.stop"
    )
    return [lab.programs["pt-heartbeat"], *options.split(), "--defaults-file", login]


def write_proxy_host(lab: Lab, name: str) -> None:
    (lab.folder / name / "proxysql").mkdir(parents=True)
    write_from_template(lab, name, "proxysql.cnf", writer=WRITER_HOSTGROUP, reader=READER_HOSTGROUP)
    write_usual_keepalived(lab, name)


def write_usual_keepalived(lab: Lab, name: str) -> None:
    write_from_template(lab, name, "keepalived.conf")
    write_from_template(lab, name, "proxysql-status").chmod(0o755)


def write_from_template(lab: Lab, name: str, template: str, **values: object) -> Path:
    """Into the node's folder, under the last part of the template's name."""
    path = lab.folder / name / Path(template).name
    text = _templates.get_template(f"{template}.j2").render(values, lab=lab, name=name, admin_port=PROXY_ADMIN_PORT)
    path.write_text(text)
    return path


def start_replication(lab: Lab) -> None:
    primary, *replicas = lab.names("database")
    assert lab.replication is not None
    for name in replicas:
        access.sql(lab, name, change_source(lab, primary, lab.replication, ssl=int(lab.options.tls)), "START REPLICA")
    access.sql(lab, replicas[-1], "FLUSH PRIVILEGES")


def change_source(lab: Lab, source: str, account: Account, **options: float) -> str:
    """`options` are the statement's own, without SOURCE_ or MASTER_."""
    values = {
        "host": quote(lab.nodes[source].address),
        "user": quote(account.user),
        "password": quote(account.password),
    }
    listed = [f"{name.upper()} = {value}" for name, value in (values | options).items()]
    if lab.options.database == "mariadb":
        return f"CHANGE MASTER TO MASTER_{', MASTER_'.join(listed)}, MASTER_USE_GTID = slave_pos"
    by_gtid = "SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"
    return f"CHANGE REPLICATION SOURCE TO SOURCE_{', SOURCE_'.join(listed)}, {by_gtid}"


def wait_until_it_serves(lab: Lab) -> None:
    for host in lab.names("proxy"):
        wait_for(f"ProxySQL on {host}", lambda: access.who_serves(lab, host, lab.write_port, 1))  # noqa: B023
        # It opens this port after the clients'.
        wait_for(f"its admin port on {host}", lambda: access.proxysql_admin(lab, host, "SELECT 1"))  # noqa: B023
    wait_for("a write through the floating IP", lambda: access.writer_behind(lab), pause=0.2)
    for name in lab.names("database"):
        wait_for(f"a beat on {name}", lambda: access.sql(lab, name, "SELECT 1 FROM percona.heartbeat"))  # noqa: B023
