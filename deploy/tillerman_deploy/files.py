"""Renders the set-up files that a cluster needs. The lab runs on these same files."""

import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tillerman_core.errors import UsageError
from tillerman_mysql.connection import quote

REBUILD_MARIADB = Path(__file__).with_name("rebuild-mariadb")


def _double_quoted(value: object) -> str:
    """A string for an option file or for ProxySQL's settings."""
    return '"' + re.sub(r'(["\\])', r"\\\1", str(value)).replace("\n", "\\n") + '"'


def _for_proxysql(value: object, separators: str = "") -> str:
    """ProxySQL ignores a variable whose value holds a double quote, and keeps its default: admin:admin, say."""
    if refused := sorted(set(str(value)) & set('"' + separators)):
        raise UsageError(f"ProxySQL cannot take {' or '.join(refused)} in this user or password; choose another")
    return _double_quoted(value)[1:-1]


_templates = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"sql": quote, "quoted": _double_quoted, "proxysql": _for_proxysql}


def render(name: str, **values: object) -> str:
    return _templates.get_template(f"{name}.j2").render(values)
