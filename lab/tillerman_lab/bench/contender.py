"""The scenarios, and what the benchmark asks of a contender."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tillerman_lab import measure
from tillerman_lab.client import CheckingClient
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Lab, Options

PRIMARY = "db1"
FAULTS = {
    "primary-killed": measure.SCENARIOS["kill-primary"],
    "primary-frozen": measure.SCENARIOS["freeze-primary"],
    "primary-silent": measure.SCENARIOS["silence-primary"],
    "primary-stalled": measure.SCENARIOS["stall-primary"],
    "large-logs": measure.SCENARIOS["kill-primary"],
    "backlog": measure.SCENARIOS["kill-primary"],
    "proxy-killed": measure.SCENARIOS["kill-proxy"],
    "proxy-frozen": measure.SCENARIOS["freeze-proxy"],
    "proxy-silent": measure.SCENARIOS["silence-proxy-host"],
}
OF_THE_PRIMARY = (
    "primary-killed",
    "primary-frozen",
    "primary-silent",
    "primary-stalled",
    "large-logs",
    "backlog",
    "switchover",
)
OF_THE_PROXY = ("proxy-killed", "proxy-frozen", "proxy-silent")
OF_A_READER = ("reader-lagging",)
OF_A_RETURN = ("primary-rejoins",)
SCENARIOS = OF_THE_PRIMARY + OF_THE_PROXY + OF_A_READER + OF_A_RETURN


@dataclass(frozen=True)
class Contender(ABC):
    name: str
    scenarios: tuple[str, ...]
    # The period of its own checks, in seconds. The runs' faults are spread evenly over one.
    cycle: float

    def why_absent(self, scenario: str, options: Options, mysql_home: Path | None) -> str | None:
        return None

    def options(self, asked: Options) -> Options:
        return asked

    @abstractmethod
    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        """Returns when it is ready for the fault."""

    def age(self, lab: Lab, past: Callable[[Lab], None]) -> None:
        """Give the cluster a past."""
        past(lab)

    def client(self, scenario: str, lab: Lab, rate: int) -> CheckingClient:
        return CheckingClient(lab, fixed_rate=rate)

    def meet(self, scenario: str, lab: Lab, client: CheckingClient, holder: str) -> None:
        """Strike the fault, or ask for the switchover."""
        if scenario == "switchover":
            self.switch_over(lab)
        else:
            FAULTS[scenario](lab, PRIMARY, holder)

    def switch_over(self, lab: Lab) -> None:
        raise NotImplementedError(f"{self.name} does not move the primary")

    def breakdown(self, lab: Lab, began: float, ended: float) -> dict[str, float]:
        """The parts of an outage between two times of the wall clock, if it keeps a record."""
        return {}


def without_proxysql(options: Options) -> str | None:
    return None if options.proxy == "proxysql" else "it runs behind ProxySQL"
