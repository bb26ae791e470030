"""Renders the set-up files that a cluster needs. The lab runs on these same files."""

import re
from pathlib import Path
from typing import Any

import tomlkit
from jinja2 import Environment, PackageLoader, StrictUndefined

from tillerman_core.errors import UsageError
from tillerman_core.settings.values import TIMINGS, TimingName
from tillerman_mysql.accounts import EVERYTHING
from tillerman_mysql.connection import quote
from tillerman_proxysql import multiplexing

REBUILD_MARIADB = Path(__file__).with_name("rebuild-mariadb")
HEARTBEAT_UNIT = Path(__file__).with_name("systemd") / "tillerman-heartbeat.service"
MYSQL_STOP = Path(__file__).with_name("mysql-stop")
MYSQL_STOP_DROP_IN = HEARTBEAT_UNIT.with_name("tillerman-stop.conf")
MYSQL_UNITS = ("mysql.service", "mysqld.service")
STOP_USER = "tillerman_stop"
# SYSTEM_USER is for closing root's connections.
STOP_GRANTS = [
    (privilege, EVERYTHING) for privilege in ("SYSTEM_VARIABLES_ADMIN", "CONNECTION_ADMIN", "PROCESS", "SYSTEM_USER")
]


def _double_quoted(value: object) -> str:
    """A string for an option file or for ProxySQL's settings."""
    return '"' + re.sub(r'(["\\])', r"\\\1", str(value)).replace("\n", "\\n") + '"'


def _for_proxysql(value: object, separators: str = "") -> str:
    """ProxySQL ignores a variable whose value holds a double quote, and keeps its default: admin:admin, say."""
    if refused := sorted(set(str(value)) & set('"' + separators)):
        raise UsageError(f"ProxySQL cannot take {' or '.join(refused)} in this user or password; choose another")
    return _double_quoted(value)[1:-1]


def _for_maxscale(value: object) -> str:
    """MaxScale's settings have no quoting."""
    text = str(value)
    if not text.isprintable() or text != text.strip() or re.search(r"^[$\"]|\s[;#]", text):
        raise UsageError("MaxScale's settings cannot hold this user or password; choose another")
    return text


def _for_toml(value: Any) -> str:
    """Text, a number, or a list of those."""
    return str(tomlkit.item(value).as_string())


_templates = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"sql": quote, "quoted": _double_quoted, "proxysql": _for_proxysql, "maxscale": _for_maxscale}
_templates.filters["toml"] = _for_toml
_templates.globals["multiplexing_rules"] = multiplexing.rules()


def render(name: str, /, **values: object) -> str:
    return _templates.get_template(f"{name}.j2").render(values)


def heartbeat(table: str, port: int, timing: TimingName, user: str, password: str) -> dict[str, str]:
    """pt-heartbeat's settings and its login, by the names that its unit expects."""
    return {
        "heartbeat.conf": render("heartbeat.conf", table=table, port=port, interval=TIMINGS[timing].beat_interval),
        "heartbeat.cnf": _login(user, password),
    }


def mysql_stop(port: int, user: str, password: str) -> dict[str, str]:
    """The drop-in under either name of MySQL's unit, its script and its login."""
    return {f"{unit}.d/{MYSQL_STOP_DROP_IN.name}": MYSQL_STOP_DROP_IN.read_text() for unit in MYSQL_UNITS} | {
        MYSQL_STOP.name: MYSQL_STOP.read_text(),
        f"{MYSQL_STOP.name}.cnf": f"{_login(user, password)}host = 127.0.0.1\nport = {port}\n",
    }


def _login(user: str, password: str) -> str:
    return f"[client]\nuser = {_double_quoted(user)}\npassword = {_double_quoted(password)}\n"
