"""What a check has to say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tillerman_deploy.steps import Step, step
from tillerman_mysql import statements
from tillerman_mysql.inspection import Inspection

# error: a promise, or a failover, depends on it. warning: it can do harm. note: it could not be checked.
Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    where: str
    problem: str
    fix: Sequence[Step]
    # `--fix` runs its statements: they cut no client, lock no table and change no data.
    safe: bool = False
    # For `release` to put back.
    variables: tuple[str, ...] = ()


def set_for_good(name: str, server: Inspection, variable: str, value: str) -> list[Step]:
    """Now, and after a restart."""
    if server.is_mysql:
        return [step("sql", name, statements.set_variable(server, variable, value, "PERSIST"))]
    now = (
        [step("sql", name, statements.set_variable(server, variable, value))] if server.value(variable) != value else []
    )
    return [*now, step("options", name, f"{server.variables[variable].name} = {value}")]


def listed(names: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
