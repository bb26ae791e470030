"""What the benchmark found, as data and as tables."""

import math
import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from tillerman_core.errors import UsageError
from tillerman_lab import programs
from tillerman_lab.ledger import Account
from tillerman_lab.model import Options

_NOTABLY_STOLEN_PERCENT = 2


@dataclass(frozen=True)
class Outcome:
    # None if writes never resumed.
    seconds: float | None
    parts: dict[str, float]
    commits_per_second: float
    errors: int
    account: Account
    stolen_percent: float = 0.0

    def describe(self) -> str:
        parts = ", ".join(f"{name} {seconds * 1000:.0f}" for name, seconds in self.parts.items())
        took = "never" if self.seconds is None else f"{self.seconds * 1000:.0f} ms"
        return f"{took}{f' ({parts})' if parts else ''}; {len(self.account.lost)} lost, {self.errors} errors"


class Row(BaseModel):
    scenario: str
    contender: str
    # None if the contender is absent, or if writes never resumed in that run.
    median_ms: float | None = None
    worst_ms: float | None = None
    runs: int = 0
    # Sums over the runs.
    lost: int = 0
    errors: int = 0
    doubled: int = 0
    acknowledged: int = 0
    commits_per_second: int | None = None
    # Of the cores' time, what a hypervisor gave to other machines.
    stolen_percent: float | None = None
    # The median of each part.
    breakdown_ms: dict[str, float] = {}
    absent: str | None = None
    # Why each run that is not counted could not be measured.
    failures: list[str] = []


class Results(BaseModel):
    database: str
    proxy: str
    hardware: str
    # The commits a second that the client tried for.
    rate: int
    worn: bool = False
    rows: list[Row]


def load(path: Path) -> Results:
    try:
        results = Results.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it holds something else"
        raise UsageError(f"cannot read results from {path}: {cause}; give the output of `lab bench --json`") from None
    if not any(row.runs for row in results.rows):
        raise UsageError(f"{path} holds no run; run `lab bench --json` again, and let it finish one")
    return results


def row_of(
    scenario: str, contender: str, outcomes: Sequence[Outcome], absent: str | None, failures: Sequence[str] = ()
) -> Row:
    if not outcomes:
        return Row(scenario=scenario, contender=contender, absent=absent or "no run ended", failures=list(failures))
    times = [math.inf if outcome.seconds is None else outcome.seconds for outcome in outcomes]
    names = dict.fromkeys(name for outcome in outcomes for name in outcome.parts)
    parts = {name: statistics.median(outcome.parts.get(name, 0) for outcome in outcomes) for name in names}
    return Row(
        scenario=scenario,
        contender=contender,
        median_ms=_milliseconds(statistics.median(times)),
        worst_ms=_milliseconds(max(times)),
        runs=len(outcomes),
        lost=sum(len(outcome.account.lost) for outcome in outcomes),
        errors=sum(outcome.errors for outcome in outcomes),
        doubled=sum(len(outcome.account.doubled) for outcome in outcomes),
        acknowledged=sum(outcome.account.acknowledged for outcome in outcomes),
        commits_per_second=round(statistics.median(outcome.commits_per_second for outcome in outcomes)),
        stolen_percent=round(statistics.median(outcome.stolen_percent for outcome in outcomes), 1),
        breakdown_ms={name: round(seconds * 1000, 1) for name, seconds in parts.items()},
        failures=list(failures),
    )


def _milliseconds(seconds: float) -> float | None:
    return None if math.isinf(seconds) else round(seconds * 1000, 1)


def on_this_machine(options: Options, mysql_home: Path | None, rate: int, rows: list[Row]) -> Results:
    home = programs.find_mysql_home(mysql_home, print) if options.database == "mysql" else None
    said = programs.mysql_version(home) if home else programs.run(programs.which("mariadbd") or "", "--version")
    version = re.findall(r"Ver ([\d.]+)", said)[0]
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    hardware = f"{len(os.sched_getaffinity(0))} cores of {models[0]}, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    database = f"{'MySQL' if home else 'MariaDB'} {version}"
    return Results(database=database, proxy=options.proxy, hardware=hardware, rate=rate, rows=rows)


def shown(milliseconds: float | None) -> str:
    return "never" if milliseconds is None else f"{milliseconds:,.0f} ms"


def as_text(results: Results) -> str:
    """In Markdown, which reads well at a terminal too."""
    cluster = f"{'A worn ' * results.worn}{results.database} behind {results.proxy}"
    heading = f"{cluster}, trying for {results.rate} commits a second, on {results.hardware}"
    columns = ("scenario", "contender", "median", "worst", "runs", "lost", "errors", "commits/s")
    absent = dict.fromkeys(f"{row.contender} is absent: {row.absent}." for row in results.rows if row.absent)
    failed = (f"A run of {row.scenario}, {row.contender} failed: {why}" for row in results.rows for why in row.failures)
    stolen = max((row.stolen_percent or 0 for row in results.rows), default=0)
    slowed = f"The hypervisor took up to {stolen:.0f}% of the cores' time, which lengthens short outages most."
    notes = "\n".join([*absent, *failed, *([slowed] if stolen >= _NOTABLY_STOLEN_PERCENT else [])])
    blocks = [heading, _table(columns, map(_cells, results.rows)), _breakdown(results.rows), notes]
    return "\n\n".join(filter(None, blocks))


def _cells(row: Row) -> Sequence[object]:
    figures = (shown(row.median_ms), shown(row.worst_ms), row.runs, row.lost, row.errors, row.commits_per_second)
    return row.scenario, row.contender, *(("absent", "", "", "", "", "") if row.absent else figures)


def _breakdown(rows: list[Row]) -> str:
    recorded = [row for row in rows if row.breakdown_ms]
    parts = (", ".join(f"{name} {ms:,.0f}" for name, ms in row.breakdown_ms.items()) for row in recorded)
    lines = ((row.scenario, row.contender, text) for row, text in zip(recorded, parts, strict=True))
    return _table(("scenario", "contender", "the median of each part, in ms"), lines) if recorded else ""


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(columns), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
