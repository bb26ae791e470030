"""A change, as it is shown to a person. tillerman can run those of the first two kinds itself."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["sql", "proxysql", "options", "restart", "shell", "by_hand"]
HIDDEN = "********"
_HEADINGS: dict[Kind, str] = {
    "sql": "on {}, run:",
    "proxysql": "on ProxySQL's admin port of {}, run:",
    "options": "in the [mysqld] section of the option file of {}, set:",
    "restart": "restart {}, in maintenance if it is a replica, and after a switchover if it is the primary",
    "shell": "on the host of {}, run:",
    "by_hand": "on {}:",
}


@dataclass(frozen=True)
class Step:
    kind: Kind
    where: str
    lines: tuple[str, ...] = ()
    # What is run, where `lines` hides a password.
    secret_lines: tuple[str, ...] = field(default=(), repr=False)
    # Its first line stops the applier, and its last starts it. `appliers.restart` runs it.
    restarts_applier: bool = False

    @property
    def can_be_run(self) -> bool:
        return self.kind in ("sql", "proxysql")

    def document(self) -> dict[str, object]:
        return {"kind": self.kind, "where": self.where, "lines": self.lines}

    def describe(self) -> Iterator[str]:
        yield _HEADINGS[self.kind].format(self.where)
        yield from (f"    {line}{';' * self.can_be_run}" for line in self.lines)


def step(kind: Kind, where: str, *lines: str) -> Step:
    return Step(kind, where, lines)


def describe(steps: Iterable[Step], indent: str = "") -> str:
    return "\n".join(printable(indent + line) for planned in steps for line in planned.describe())


def printable(text: str) -> str:
    """A name from a server must not steer the terminal, or start a line of its own."""
    return "".join(char if char.isprintable() else "?" for char in text)
