"""What a server's variables will be after its next start, as far as that can be seen from outside."""

import re
from dataclasses import dataclass

from tillerman_core.gtid import Flavor
from tillerman_mysql.inspection import READ_ONLY, SEMI_SYNC_ROLES, Inspection, modern

_SECTION = re.compile(r"(mysqld|server|mariadbd?|client-server)(-[\d.]+)?")
_SHARED_DEFAULTS = dict.fromkeys((*READ_ONLY, *SEMI_SYNC_ROLES), "OFF") | {"innodb_flush_log_at_trx_commit": "1"}
_DEFAULTS: dict[Flavor, dict[str, str]] = {
    "mysql": _SHARED_DEFAULTS | {"sync_binlog": "1"},
    "mariadb": _SHARED_DEFAULTS | {"sync_binlog": "0"},
}


@dataclass(frozen=True)
class Options:
    values: dict[str, str]
    # It includes no other file, so what it lacks has its default.
    complete: bool


def parse_options(text: str) -> Options:
    """An option file, or what `my_print_defaults` makes of all of them."""
    values, applies, complete = {}, True, True
    for line in (line.split("#")[0].strip() for line in text.splitlines()):
        if line.startswith("["):
            applies = bool(_SECTION.fullmatch(line.strip("[] ").lower()))
        elif line.startswith("!include"):
            complete = False
        elif applies and line and not line.startswith(";"):
            key, given, value = (part.strip() for part in line.removeprefix("--").partition("="))
            name = modern(key).replace("-", "_").removeprefix("loose_")
            switch, _, rest = name.partition("_")
            if switch in ("skip", "disable", "enable") and not given:
                values[rest] = "ON" if switch == "enable" else "OFF"
            else:
                values[name] = value.strip("\"'") if given else "ON"
    return Options(values, complete)


def at_boot(server: Inspection, name: str, options: Options | None) -> str | None:
    """None if it cannot be told."""
    variable = server.variables.get(name)
    if variable and variable.persisted is not None:
        return variable.persisted
    if options and name in options.values:
        return options.values[name]
    if variable is None or (options and options.complete and name in _DEFAULTS[server.status.flavor]):
        return _DEFAULTS[server.status.flavor].get(name)
    return variable.value if variable.as_booted else None


def boots_read_only(server: Inspection, options: Options | None) -> bool | None:
    values = [at_boot(server, name, options) for name in READ_ONLY]
    return True if any(map(is_on, values)) else None if None in values else False


def is_on(value: str | None) -> bool:
    return value is not None and value.upper() in ("ON", "1", "TRUE")
