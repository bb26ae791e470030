"""Renders the set-up files that a cluster needs. The lab runs on these same files."""

import re
from pathlib import Path
from typing import Any

import tomlkit
from jinja2 import Environment, PackageLoader, StrictUndefined

from tillerman_core.errors import UsageError
from tillerman_core.gtid import Flavor
from tillerman_core.observation import STOP_USER
from tillerman_core.settings.values import TIMINGS, TimingName
from tillerman_mysql.accounts import EVERYTHING
from tillerman_mysql.connection import quote
from tillerman_proxysql import multiplexing

REBUILD_MARIADB = Path(__file__).with_name("rebuild-mariadb")
HEARTBEAT_UNIT = Path(__file__).with_name("systemd") / "tillerman-heartbeat.service"
# Each script that runs before a server stops, and its drop-in. systemd runs them in the order of the drop-ins' names.
_HAND_OVER, _MYSQL_STOP = {"hand-over": "tillerman-hand-over.conf"}, {"mysql-stop": "tillerman-stop.conf"}
_STOP_SCRIPTS = {"mysql": _HAND_OVER | _MYSQL_STOP, "mariadb": _HAND_OVER}
_UNITS = {"mysql": ("mysql.service", "mysqld.service"), "mariadb": ("mariadb.service",)}
_STOP_LOGIN = "mysql-stop.cnf"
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


def before_stopping(flavor: Flavor, port: int, password: str) -> dict[str, str]:
    """The drop-ins under each name of the server's unit, their scripts and their login."""
    written = {_STOP_LOGIN: f"{_login(STOP_USER, password)}host = 127.0.0.1\nport = {port}\n"}
    for script, drop_in in _STOP_SCRIPTS[flavor].items():
        written[script] = Path(__file__).with_name(script).read_text()
        written |= {f"{unit}.d/{drop_in}": HEARTBEAT_UNIT.with_name(drop_in).read_text() for unit in _UNITS[flavor]}
    return written


def installed_for_stopping(flavor: Flavor) -> list[str]:
    names = before_stopping(flavor, 0, "")
    return [f"/etc/systemd/system/{name}" if "/" in name else f"/etc/tillerman/{name}" for name in names]


def _login(user: str, password: str) -> str:
    return f"[client]\nuser = {_double_quoted(user)}\npassword = {_double_quoted(password)}\n"
