"""tillerman as a contender, and the parts of its outage."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from tillerman_core.settings.controller import Rejoin
from tillerman_core.settings.values import TimingName
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.bench.contender import Contender
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Lab, Options


@dataclass(frozen=True)
class Tillerman(Contender):
    timing: TimingName
    # What the cluster has been through before the fault.
    past: Callable[[Lab], None] | None = None
    rejoin: Rejoin = "rewind"
    megabytes: int = 0
    failure_timeout: float | None = None

    def options(self, asked: Options) -> Options:
        own = {"timing": self.timing, "rejoin": self.rejoin, "megabytes": max(self.megabytes, asked.megabytes)}
        return asked.model_copy(update=own | {"tls": True, "failure_timeout": self.failure_timeout})

    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        lifecycle.build_managed(lab, seeds)
        if self.past:
            self.age(lab, self.past)

    def age(self, lab: Lab, past: Callable[[Lab], None]) -> None:
        # It would take GTIDs that are put on one server after another for errant.
        faults.shut_down(lab, "ctl1")
        past(lab)
        lifecycle.start(lab, "ctl1")
        lifecycle.wait_until_ready(lab)

    def switch_over(self, lab: Lab) -> None:
        access.ask_for(lab, "switchover")

    def breakdown(self, lab: Lab, began: float, ended: float) -> dict[str, float]:
        listed = access.get(lab, "/v1/operations")["operations"]
        return parts_of(access.outcome(lab, listed[0]["id"]), began, ended) if listed else {}


def parts_of(operation: access.Document, began: float, ended: float) -> dict[str, float]:
    """They add up to the outage: what lies before or after it counts for nothing."""
    starts = [("detection", began)] if operation["kind"] == "failover" else []
    for step in operation["steps"]:
        start = _seconds(step["started_at"])
        if step["name"] != "route":
            starts.append((step["name"], start))
            continue
        # The step lasts until the slowest host has confirmed, and each says how long its proxy took.
        in_proxy = max(operation["proxy_seconds"].values(), default=0.0)
        starts += [("route delivery", start), ("proxy", max(start, _seconds(step["finished_at"]) - in_proxy))]
    moments = [began, *(min(max(at, began), ended) for _, at in starts[1:]), ended]
    return {name: end - start for (name, _), (start, end) in zip(starts, itertools.pairwise(moments), strict=True)}


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()
