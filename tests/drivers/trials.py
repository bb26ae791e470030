"""What the drivers are put through, and what each of them makes of it."""

import itertools
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from tests.drivers.application import Application, now_ms
from tests.support import until, until_replaced, until_whole
from tillerman_lab import access, faults, lifecycle


@dataclass
class Outcome:
    pauses_ms: list[int] = field(default_factory=list)
    write_errors: list[str] = field(default_factory=list)
    read_errors: list[str] = field(default_factory=list)
    staleness_ms: int = 0


class Trials(ExitStack):
    def __init__(self, lab, names):
        super().__init__()
        self.lab, self._names = lab, names

    def __enter__(self):
        lifecycle.wait_until_ready(self.lab)
        with ExitStack() as stack:
            self.applications = [stack.enter_context(Application(self.lab, name)) for name in self._names]
            self._settle()
            self.push(stack.pop_all())
        return self

    def _settle(self):
        for application in self.applications:
            application.wait_until_it_works()
        lifecycle.wait_until_ready(self.lab)

    def _each_time(self, times, event, afterwards=lifecycle.wait_until_ready):
        outcomes = {one.name: Outcome() for one in self.applications}
        before = [(len(one.writer.errors), len(one.reader.errors)) for one in self.applications]
        for _ in range(times):
            since = now_ms()
            event()
            for one in self.applications:
                one.wait_until_it_works()
                outcome = outcomes[one.name]
                outcome.pauses_ms.append(one.pause_ms(since))
                outcome.staleness_ms = max(outcome.staleness_ms, one.staleness_ms(since))
            afterwards(self.lab)
        for one, (writes, reads) in zip(self.applications, before, strict=True):
            outcomes[one.name].write_errors = one.writer.errors[writes:]
            outcomes[one.name].read_errors = one.reader.errors[reads:]
        return outcomes

    def switch_over(self, times):
        def to_the_next():
            number = int(access.status(self.lab)["primary"][-1])
            access.operate(self.lab, "switchover", to=f"db{number % 3 + 1}")

        return self._each_time(times, to_the_next)

    def kill_the_primary(self, times, bring_back=True):
        def kill():
            faults.kill(self.lab, primary := access.status(self.lab)["primary"], "database")
            until_replaced(self.lab, primary)

        return self._each_time(times, kill, until_whole if bring_back else lambda _: None)

    def hold_each_replica_back(self, seconds):
        """In turn, to meet every pool. It comes before a promotion, which may leave a pool on the primary for good."""
        primary = access.status(self.lab)["primary"]
        replicas = itertools.cycle(name for name in self.lab.names("database") if name != primary)

        def hold_back():
            with faults.lagging(self.lab, name := next(replicas)):
                time.sleep(seconds)
                until(self.lab, lambda now: not any(name in one["readers"] for one in now["agents"]))

        return self._each_time(2, hold_back)

    def lost_and_doubled(self):
        return {one.name: one.lost_and_doubled() for one in self.applications}
