"""A lab's database servers, each with its pt-heartbeat."""

import hashlib
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tillerman_deploy.files import heartbeat, render
from tillerman_lab import access, certificates, estate, groups, sysbench
from tillerman_lab.model import Lab
from tillerman_lab.programs import mysql_release, run
from tillerman_mysql import accounts, statements
from tillerman_mysql.accounts import Account
from tillerman_mysql.connection import quote

# Small enough for several labs on one machine. Paths are relative to the data folder.
_LIGHT = """
user = root
socket = mysql.sock
pid_file = server.pid
skip_name_resolve = ON
performance_schema = OFF
innodb_buffer_pool_size = 64M
innodb_log_buffer_size = 4M
innodb_use_native_aio = OFF
max_connections = 300
"""
# Without larger commit groups, three MySQL servers on two cores cannot keep up with the checking client.
_LIGHT_BY_FLAVOR = {
    "mysql": """
innodb_redo_log_capacity = 32M
mysqlx = OFF
replica_parallel_workers = 16
loose_binlog_transaction_dependency_tracking = WRITESET
binlog_group_commit_sync_delay = 3000
""",
    "mariadb": "innodb_log_file_size = 32M\n",
}
# A first data folder that is left half made is made again.
_UNSYNCED = "innodb_doublewrite = OFF\ninnodb_flush_log_at_trx_commit = 0\n"
LEDGER = (
    "CREATE TABLE app.ledger (id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY,"
    " run BIGINT NOT NULL, number BIGINT NOT NULL) ENGINE=InnoDB"
)


@dataclass(frozen=True)
class Seeds:
    """A place to keep initialised data folders, which saves a series of labs most of their start-up time."""

    folder: Path
    secret: str = field(default_factory=secrets.token_hex)


def prepare(lab: Lab, seeds: Seeds) -> None:
    """Give each server a copy of one data folder that has every account in it."""
    recipe = f"{lab.programs.get('mysqld')}{_first_statements(lab)}"
    seed = seeds.folder / hashlib.sha256(recipe.encode()).hexdigest()[:8]
    if not (seed / "complete").exists():
        _initialise(lab, seed)
    for number, name in enumerate(lab.names("database"), start=1):
        folder = lab.folder / name
        shutil.copytree(seed / "data", folder / "data")
        (folder / "tmp").mkdir()
        if lab.options.unmanaged:
            options = estate.server_options(lab, number)
            # So that each MySQL makes certificates of its own.
            for copied in (folder / "data").glob("*.pem"):
                copied.unlink()
        else:
            options = _options_of_topology(lab, name, number)
            account = lab.accounts["heartbeat"].model_dump()
            for file, text in heartbeat("meta.heartbeat", 3306, lab.options.timing, **account).items():
                (folder / file).write_text(text)
        (folder / "my.cnf").write_text(options + certificates.server_options(lab, name) + _own_options(lab, folder))


def _options_of_topology(lab: Lab, name: str, number: int) -> str:
    if lab.options.topology == "galera":
        return groups.galera_options(lab, name, number)
    usual = render("server.cnf", flavor=lab.options.database, server_id=number)
    usual += "plugin_load_add = metadata_lock_info\n" * (lab.options.proxy == "maxscale")
    return usual + (groups.group_options(lab, name) if lab.options.topology == "group-replication" else "")


def _initialise(lab: Lab, seed: Path) -> None:
    shutil.rmtree(seed, ignore_errors=True)
    (seed / "tmp").mkdir(parents=True)
    (seed / "init.sql").write_text(_first_statements(lab))
    (seed / "my.cnf").write_text(f"[mysqld]\n{_own_options(lab, seed)}{_UNSYNCED}")
    timeout = 120 + lab.options.megabytes
    if lab.options.database == "mysql":
        options = ["--initialize-insecure", "--skip-log-bin", f"--init-file={seed / 'init.sql'}"]
        run(lab.programs["mysqld"], f"--defaults-file={seed / 'my.cnf'}", *options, timeout=timeout)
        (seed / "data" / "auto.cnf").unlink()
    else:
        options = ["--force", "--skip-name-resolve", "--skip-test-db", f"--extra-file={seed / 'init.sql'}"]
        run(lab.programs["mariadb-install-db"], f"--defaults-file={seed / 'my.cnf'}", *options, timeout=timeout)
    (seed / "complete").touch()


def _own_options(lab: Lab, folder: Path) -> str:
    return f'{_LIGHT}{_LIGHT_BY_FLAVOR[lab.options.database]}datadir = "{folder}/data"\ntmpdir = "{folder}/tmp"\n'


def _tillermans_accounts(lab: Lab) -> str:
    flavor, table, view = lab.options.database, "meta.heartbeat", "meta.heartbeat_latest"
    # MaxScale checks its clients' logins itself.
    logins = [("SELECT", "mysql.*"), ("SHOW DATABASES", accounts.EVERYTHING)] * (lab.options.proxy == "maxscale")
    version = mysql_release(lab.programs["mysqld"].parents[1]) if flavor == "mysql" else ()
    needs = {
        "tillerman": accounts.of_controller(flavor, version, table),
        "agent": accounts.of_agent(flavor, table),
        "monitor": [*accounts.of_monitor(flavor, "meta.*"), *logins],
        "heartbeat": accounts.of_heartbeat(table),
    } | {f"repl_{name}": accounts.of_replica() for name in lab.names("database")}
    lines = statements.create_heartbeat_table(table)
    for user, grants in needs.items():
        lines += accounts.create(Account(user, "%"), lab.accounts[user].password, grants)
    lines.append(statements.create_heartbeat_view(view, table, Account("heartbeat", "%")))
    return "".join(f"{line};\n" for line in lines)


def _first_statements(lab: Lab) -> str:
    # While MariaDB initialises, it checks no privileges and so manages no accounts until they are loaded.
    return f"""FLUSH PRIVILEGES;
{estate.accounts_sql(lab) if lab.options.unmanaged else _tillermans_accounts(lab)}
CREATE DATABASE app;
{LEDGER};
CREATE USER app@'%' IDENTIFIED BY {quote(lab.app.password)};
GRANT ALL ON app.* TO app@'%';
CREATE USER admin@'%' IDENTIFIED BY {quote(lab.admin.password)};
GRANT ALL ON *.* TO admin@'%' WITH GRANT OPTION;
""" + "".join(f"{statement};\n" for statement in sysbench.table_statements(lab.options.megabytes))


def server_command(lab: Lab, name: str) -> list[str | Path]:
    program = (
        lab.programs.get(f"mysqld of {name}")
        or lab.programs["mysqld" if lab.options.database == "mysql" else "mariadbd"]
    )
    return [program, f"--defaults-file={lab.folder / name / 'my.cnf'}"]


def heartbeat_command(lab: Lab) -> list[str | Path]:
    own = "--config heartbeat.conf --no-version-check --defaults-file heartbeat.cnf --sentinel heartbeat.stop"
    return [lab.programs["pt-heartbeat"], *own.split()]


def open_first_primary(lab: Lab) -> None:
    """The controller finds the one writable server, and attaches the others to it."""
    if lab.options.topology == "group-replication":
        groups.form_group(lab)
    else:
        access.sql(lab, lab.names("database")[0], "SET GLOBAL read_only = 0")
