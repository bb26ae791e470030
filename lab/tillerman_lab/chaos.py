"""Random overlapping faults on real servers, under the checking client."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import Lab

# For a whole cluster to be healthy again, rebuilds included.
RECOVERY_SECONDS = 300


@dataclass
class Report:
    rounds: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    # The longest gap in writes of each round. It lasts as long as a fault that no failover can mend.
    outages: list[float] = field(default_factory=list)
    acknowledged: int = 0
    broken_promises: list[str] = field(default_factory=list)


class Chaos:
    """The seed fixes the faults and their times. What the real servers make of them varies."""

    def __init__(self, lab: Lab, seed: int, say: Callable[[str], None]) -> None:
        self._lab = lab
        self._seed = seed
        self._say = say
        self._began = time.time()
        self._newest_event = 0
        self._timeline: list[tuple[float, str]] = []
        self._held = contextlib.ExitStack()
        self._primary = access.status(lab)["primary"]
        self._leader = access.leader(lab)
        self._report = Report()

    def run(self, minutes: float) -> Report:
        lab, report = self._lab, self._report
        # The direct writers find any server that acknowledges a write when it should not.
        direct = [Address(lab.nodes[name].address, 3306) for name in lab.names("database")]
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(CheckingClient(lab))]
            clients += [stack.enter_context(CheckingClient(lab, writers=1, readers=0, target=one)) for one in direct]
            try:
                while time.time() - self._began < minutes * 60:
                    self._round(random.Random(f"{self._seed}/{report.rounds}"), clients[0])
                self._recover()
                self._audit(clients)
            except TillermanError as error:
                report.broken_promises.append(f"the cluster did not recover: {error}")
        self._tell()
        return report

    def _round(self, dice: random.Random, client: CheckingClient) -> None:
        self._report.rounds += 1
        began = time.monotonic()
        with self._held:
            for _ in range(dice.choice((1, 2, 2, 3))):
                self._strike(dice)
                time.sleep(dice.choice((0, 0.02, 0.1, 0.5, 1.5, 4.5)) * dice.random() * 2)
            time.sleep(dice.uniform(0.5, 5))
            self._note("mend every link, and start what has stopped")
            faults.heal(self._lab)
        self._start_stopped()
        # Now and then the next faults strike a cluster that is still healing.
        if dice.random() < 0.75:
            self._recover()
            client.wait_for_writes(50)
        self._report.outages.append(client.write_outage(began))
        self._tell()

    def _strike(self, dice: random.Random) -> None:
        lab = self._lab
        replicas = [name for name in lab.names("database") if name != self._primary]
        primary, replica, host = self._primary, dice.choice(replicas), dice.choice(lab.names("proxy"))
        controllers, members = lab.names("controller"), lab.names("store")
        # Drawn only where there is a choice, so that a seed means the same as ever with one controller.
        leader = dice.choice([self._leader, self._leader, *controllers]) if members else self._leader
        choices: dict[str, tuple[int, str, Callable[[], object]]] = {
            "kill the primary": (5, primary, lambda: faults.kill(lab, primary)),
            "freeze the primary": (3, primary, lambda: faults.freeze(lab, primary)),
            "unplug the primary": (2, primary, lambda: faults.cut(lab, primary)),
            "leave the primary only its clients": (
                3,
                primary,
                lambda: faults.cut(lab, primary, [*controllers, *replicas, *lab.names("proxy")]),
            ),
            "cut the primary from the controller": (1, primary, lambda: faults.cut(lab, primary, controllers)),
            "cut the primary from the replicas": (1, primary, lambda: faults.cut(lab, primary, replicas)),
            "kill a replica": (3, replica, lambda: faults.kill(lab, replica)),
            "freeze a replica": (2, replica, lambda: faults.freeze(lab, replica)),
            "cut a replica from the controller": (2, replica, lambda: faults.cut(lab, replica, controllers)),
            "cut a replica from the primary": (2, replica, lambda: faults.cut(lab, replica, [primary])),
            "block a replica's applier": (
                1,
                replica,
                lambda: self._held.enter_context(faults.lagging(lab, replica, seconds=2)),
            ),
            "kill the controller": (2, leader, lambda: faults.kill(lab, leader)),
            "restart the controller": (2, leader, lambda: self._restart(leader)),
            "freeze the controller": (1 + len(members), leader, lambda: faults.freeze(lab, leader)),
            "kill a proxy": (1, host, lambda: faults.kill(lab, host, "proxy")),
            "kill an agent": (1, host, lambda: faults.kill(lab, host, "agent")),
            "unplug a proxy host": (1, host, lambda: faults.cut(lab, host)),
            "ask for a switchover": (
                3,
                replica,
                lambda: access.call(lab, "POST", f"/v1/clusters/{lab.cluster}/switchover", {"to": replica}, seconds=2),
            ),
        }
        if members:
            member, *others = dice.sample(members, len(members))
            choices |= {
                "kill a member of etcd": (2, member, lambda: faults.kill(lab, member)),
                "freeze a member of etcd": (2, member, lambda: faults.freeze(lab, member)),
                "cut a member of etcd from the others": (1, member, lambda: faults.cut(lab, member, others)),
                "kill all of etcd but one": (1, member, lambda: faults.kill_together(lab, others)),
                "cut the controller from etcd": (2, leader, lambda: faults.cut(lab, leader, members)),
                "unplug the controller": (2, leader, lambda: faults.cut(lab, leader)),
            }
        [kind] = dice.choices(list(choices), [weight for weight, _, _ in choices.values()])
        _, node, strike = choices[kind]
        self._note(f"{kind} ({node})")
        try:
            strike()
            self._report.faults[kind] += 1
        except TillermanError:
            self._note("  that came to nothing, for an earlier fault")

    def _restart(self, name: str) -> None:
        faults.kill(self._lab, name)
        processes.wait_for(f"{name} to end", lambda: not processes.pid_of(self._lab.nodes[name], "controller"))
        lifecycle.start(self._lab, name)

    def _start_stopped(self) -> None:
        with contextlib.suppress(TillermanError):  # A server may stop again at once, at the end of a clone.
            lifecycle.start_all(self._lab)

    def _recover(self) -> None:
        def is_healthy() -> bool:
            self._start_stopped()
            return lifecycle.is_ready(self._lab)

        processes.wait_for("every server to be in service", is_healthy, RECOVERY_SECONDS, pause=0.3)
        self._primary, self._leader = access.status(self._lab)["primary"], access.leader(self._lab)

    def _audit(self, clients: list[CheckingClient]) -> None:
        lab, report = self._lab, self._report
        for client in clients:
            client.stop()
        for client in clients:
            account = client.account()
            report.acknowledged += account.acknowledged
            wrong = {"lost": account.lost, "doubled": account.doubled, "never sent": account.invented}
            report.broken_promises += [
                f"{len(rows)} write(s) {how}: {rows[:10]}" for how, rows in wrong.items() if rows
            ]
        processes.wait_for(
            "the servers to have equal rows", lambda: access.have_equal_rows(lab, lab.names("database")), pause=1
        )
        for log in sorted(lab.folder.glob("*/*.log")):
            if log.stem in ("controller", "agent") and "Traceback" in (text := log.read_text(errors="replace")):
                report.broken_promises.append(f"{log.parent.name}: {text[text.index('Traceback') :][:4000]}")

    def _note(self, line: str) -> None:
        self._timeline.append((time.time(), line))

    def _tell(self) -> None:
        """The faults and the controller's events since the last call, in order of time."""
        with contextlib.suppress(TillermanError):
            events = access.get(self._lab, "/v1/events?limit=1000")["events"]
            for event in (event for event in reversed(events) if event["id"] > self._newest_event):
                self._newest_event = event["id"]
                self._report.events[event["kind"]] += 1
                at = datetime.fromisoformat(event["time"]).timestamp()
                self._timeline.append((at, f"    {event['kind']}: {event['message']}"))
        for at, line in sorted(self._timeline, key=lambda entry: entry[0]):
            self._say(f"{max(0.0, at - self._began):8.2f}  {line}")
        self._timeline.clear()


def describe(report: Report) -> str:
    def counts(counter: Counter[str]) -> str:
        return ", ".join(f"{name} {count}" for name, count in counter.most_common()) or "none"

    return "\n".join(
        [
            f"{report.rounds} rounds, {report.faults.total()} faults: {counts(report.faults)}",
            f"Events: {counts(report.events)}",
            f"Longest gap in writes: {max(report.outages, default=0):.1f} s. Acknowledged: {report.acknowledged}",
            *(f"BROKEN: {promise}" for promise in report.broken_promises),
            f"{len(report.broken_promises)} broken promise(s).",
        ]
    )
