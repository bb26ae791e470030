"""Finds the programs that a lab runs, and says how to get one that is missing."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from tillerman_core.errors import TillermanError, UsageError
from tillerman_core.gtid import Flavor
from tillerman_core.settings.agent import ProxyKind

MYSQL_HOME_VARIABLE = "TILLERMAN_MYSQL_HOME"
HOW_TO_ADD_MYSQL = (
    "To add MySQL, give --mysql-home DIR (the folder that holds bin/mysqld), "
    "or put micromamba on PATH, which then installs MySQL 8.4 from conda-forge"
)
_PACKAGES = {
    "ip": "iproute2",
    "nft": "nftables",
    "etcd": "etcd-server",
    "keepalived": "keepalived",
    "pt-heartbeat": "percona-toolkit",
    "haproxy": "haproxy",
    "mariadbd": "mariadb-server-core",
    "mariadb-install-db": "mariadb-server-core",
    "mariadb-dump": "mariadb-client",
    "wsrep_sst_mariabackup": "mariadb-server",
    "mariadb-backup": "mariadb-backup",
    "socat": "socat",
    "galera": "galera-4",
}
_OF_TOPOLOGY = {
    "galera": ["galera", "wsrep_sst_mariabackup", "mariadb-backup", "socat"],
}
_GALERA = Path("/usr/lib/galera/libgalera_smm.so")


def which(name: str) -> Path | None:
    found = shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin:/sbin")
    return Path(found).absolute() if found else None


def require_root() -> None:
    if os.geteuid() != 0:
        raise TillermanError("the lab makes network namespaces, which needs root; run the command under sudo")


def choose_proxy(asked: ProxyKind | None, say: Callable[[str], None]) -> ProxyKind:
    if asked:
        return asked
    if which("proxysql"):
        return "proxysql"
    say("ProxySQL is not on PATH, so the lab uses HAProxy.")
    return "haproxy"


def find(
    database: Flavor, proxy: ProxyKind, mysql_home: Path | None, say: Callable[[str], None], with_etcd: bool = False
) -> dict[str, Path]:
    names = ["ip", "nft", "keepalived", "pt-heartbeat", proxy, *["etcd"] * with_etcd]
    names += ["mariadbd", "mariadb-install-db", "mariadb-dump"] if database == "mariadb" else []
    found = {name: path for name in names if (path := which(name))}
    if proxy == "maxscale" and database == "mysql":
        raise UsageError(
            "MaxScale's monitor cannot read the replication of MySQL 8.4 or later, and would go on writing to a "
            "demoted primary; in the lab, use it with --database mariadb"
        )
    if proxy != "haproxy" and proxy not in found:
        raise TillermanError(f"{proxy} is not on PATH; install it from its makers' packages, or use --proxy haproxy")
    _check_all_are_found(names, found)
    if database == "mysql":
        home = find_mysql_home(mysql_home, say)
        if home is None:
            raise TillermanError(f"no MySQL was found. {HOW_TO_ADD_MYSQL}")
        found["mysqld"] = home / "bin" / "mysqld"
    return found


def find_for(topology: str) -> dict[str, Path]:
    names = _OF_TOPOLOGY.get(topology, [])
    found = {name: path for name in names if (path := _GALERA if name == "galera" else which(name)) and path.exists()}
    _check_all_are_found(names, found)
    return found


def _check_all_are_found(names: list[str], found: dict[str, Path]) -> None:
    if missing := [name for name in names if name not in found]:
        packages = " ".join(sorted({_PACKAGES[name] for name in missing}))
        raise TillermanError(f"the lab needs {', '.join(missing)}; on Debian, run `apt-get install {packages}`")


def find_mysql_home(given: Path | None, say: Callable[[str], None]) -> Path | None:
    if given is None and os.environ.get(MYSQL_HOME_VARIABLE):
        given = Path(os.environ[MYSQL_HOME_VARIABLE])
    if given is not None:
        if not os.access(given / "bin" / "mysqld", os.X_OK):
            raise UsageError(f"{given} has no bin/mysqld; give the folder that MySQL was unpacked or installed in")
        if "MariaDB" in mysql_version(given):
            raise UsageError(f"{given}/bin/mysqld is MariaDB; use --database mariadb for that")
        return given.absolute()
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tillerman" / "mysql-8.4"
    complete = cached / "installed"
    if complete.exists():
        return cached
    micromamba = which("micromamba")
    if micromamba is None:
        return None
    say(f"Installing MySQL 8.4 from conda-forge into {cached}.")
    shutil.rmtree(cached, ignore_errors=True)
    run(
        micromamba,
        "create",
        "-q",
        "-y",
        "-p",
        cached,
        "--override-channels",
        "-c",
        "conda-forge",
        "mysql-server=8.4",
        timeout=1200,
    )
    complete.touch()
    return cached


def maxscale_command(program: Path, settings: Path, folder: Path) -> list[str | Path]:
    places = [f"--{kind}dir={folder}" for kind in ("data", "cache", "log", "pid", "module_config")]
    return [
        program,
        "--nodaemon",
        "--log=stdout",
        "--user=root",
        "-f",
        settings,
        *places,
        f"--persistdir={folder}/changed",
        f"--language={folder}",
    ]


def mysql_version(home: Path) -> str:
    return run(home / "bin" / "mysqld", "--no-defaults", "--version").strip()


def mysql_release(home: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", mysql_version(home).partition(" Ver ")[2])[:3]))


def run(*command: str | Path, stdin: str = "", timeout: float = 120) -> str:
    """Run a program to its end. A failure is an error that quotes its last words."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TillermanError(f"{name} failed: {error}") from None
    if done.returncode:
        raise TillermanError(f"{name} failed: {(done.stderr or done.stdout).strip()[-1500:]}")
    return done.stdout
