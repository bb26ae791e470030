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
from tillerman_lab import access, faults, lifecycle, processes, styles
from tillerman_lab.client import CheckingClient, RetryingClient
from tillerman_lab.model import Lab

# For a whole cluster to be healthy again, rebuilds included.
RECOVERY_SECONDS = 300
# For a page about a broken history.
PAGE_SECONDS = 30
# The share of the rounds that begin with a new replication password.
_ROTATIONS = 0.05
_TO_REBUILD = ("needs_rebuild", "quarantined")
_FOR_A_PERSON = ("primary_read_only", *_TO_REBUILD)


@dataclass
class Report:
    rounds: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    # The alerts on which the person had to act.
    person: Counter[str] = field(default_factory=Counter)
    # The longest gap in writes of each round. It lasts as long as a fault that no failover can mend.
    outages: list[float] = field(default_factory=list)
    acknowledged: int = 0
    retries: int = 0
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
        # What the person who is on call has to see to.
        self._made_read_only: set[str] = set()
        self._is_whole = True
        self._history_was_broken = False

    def run(self, minutes: float) -> Report:
        lab, report = self._lab, self._report
        # The direct writers find any server that acknowledges a write when it should not.
        direct = [Address(lab.nodes[name].address, 3306) for name in lab.names("database")]
        access.sql(lab, self._primary, styles.KEYED)
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(CheckingClient(lab))]
            clients += [
                stack.enter_context(CheckingClient(lab, writers=1, readers=0, target=address)) for address in direct
            ]
            clients += [stack.enter_context(RetryingClient(lab))]
            clients += [stack.enter_context(RetryingClient(lab, writers=1, target=address)) for address in direct]
            try:
                while time.time() - self._began < minutes * 60:
                    self._round(random.Random(f"{self._seed}/{report.rounds}"), clients[0])
                self._recover()
                self._audit(clients)
            except TillermanError as error:
                report.broken_promises.append(f"the cluster did not recover: {error}{lifecycle.last_words(lab)}")
        self._tell()
        return report

    def _round(self, dice: random.Random, client: CheckingClient) -> None:
        self._report.rounds += 1
        began = time.monotonic()
        if alone := self._draw_fault_of_its_own(dice):
            self._strike_alone(alone, client)
        else:
            self._overlap(dice)
        self._start_stopped()
        # Now and then the next faults strike a cluster that is still healing.
        if alone or self._made_read_only or dice.random() < 0.75:
            self._recover()
            client.wait_for_writes(50)
        self._report.outages.append(client.write_outage(began))
        self._tell()

    def _overlap(self, dice: random.Random) -> None:
        if dice.random() < _ROTATIONS:
            self._rotate_password()
        self._is_whole = False
        with self._held:
            for _ in range(dice.choice((1, 2, 2, 3))):
                self._strike(dice)
                time.sleep(dice.choice((0, 0.02, 0.1, 0.5, 1.5, 4.5)) * dice.random() * 2)
            time.sleep(dice.uniform(0.5, 5))
            self._note("mend every link, and start what has stopped")
            faults.heal(self._lab)

    def _rotate_password(self) -> None:
        """Before the other faults, since a person would see it through. They then make the replicas log in again."""
        self._begin_on_a_whole_cluster("rotate the replication password")
        faults.rotate_replication_password(self._lab, self._primary)
        # Until the controller has begun to reload, it looks whole.
        time.sleep(1)
        self._recover()

    def _draw_fault_of_its_own(self, dice: random.Random) -> str | None:
        """A primary that dies just after its history broke is a stated limit, so these overlap with nothing."""
        weights = {"reset the primary's binlogs": 2, "restart lagging replicas unseen": 3}
        weights |= {"stop the primary's logging": 2} if self._lab.options.database == "mariadb" else {}
        return dice.choices([*weights, None], [*weights.values(), 100 - sum(weights.values())])[0]

    def _begin_on_a_whole_cluster(self, kind: str) -> None:
        if not self._is_whole:
            self._recover()
        self._note(f"{kind} ({self._primary})")
        self._report.faults[kind] += 1
        self._is_whole = False

    def _strike_alone(self, kind: str, client: CheckingClient) -> None:
        self._begin_on_a_whole_cluster(kind)
        lab, primary = self._lab, self._primary
        match kind:
            case "reset the primary's binlogs":
                self._history_was_broken = True
                faults.reset_binlogs(lab, primary)
                self._until_told_of("history_broken", "needs_rebuild")
            case "stop the primary's logging":
                self._history_was_broken = True
                faults.stop_logging(lab, primary)
                self._until_told_of("history_broken")
                self._note(f"the person restarts {primary}")
                faults.shut_down(lab, primary)
            case _:
                self._restart_replicas_unseen(client)

    def _until_told_of(self, *kinds: str) -> None:
        def is_told() -> bool:
            return any(condition["kind"] in kinds for condition in access.status(self._lab)["conditions"])

        processes.wait_for(f"the controller to tell of {' or '.join(kinds)}", is_told, PAGE_SECONDS, pause=0.2)

    def _restart_replicas_unseen(self, client: CheckingClient) -> None:
        """On MariaDB the dead primary then has the only copy of some acknowledged writes."""
        lab, controllers = self._lab, self._lab.names("controller")
        with self._held:
            lags = {name: contextlib.ExitStack() for name in lab.names("database") if name != self._primary}
            for name, lag in lags.items():
                self._held.enter_context(lag).enter_context(faults.lagging(lab, name))
            client.wait_for_writes(50)
            faults.kill_together(lab, [*controllers, self._primary])
            for name, lag in lags.items():
                faults.restart_replication(lab, name, unblock=lag.close)
        self._note("start the controller, and a while later the primary")
        for name in controllers:
            lifecycle.start(lab, name)
        processes.wait_for("the controller", lambda: access.status(lab))
        time.sleep(5)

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
            "cut the primary from the proxies": (2, primary, lambda: faults.cut(lab, primary, lab.names("proxy"))),
            "deafen the primary to the replicas": (1, primary, lambda: faults.deafen(lab, primary, replicas)),
            "deafen a replica to the primary": (1, replica, lambda: faults.deafen(lab, replica, [primary])),
            "hang the primary's disk": (2, primary, lambda: self._held.enter_context(faults.slow_disk(lab, primary))),
            "cut a replica from the proxies": (1, replica, lambda: faults.cut(lab, replica, lab.names("proxy"))),
            "kill a replica": (3, replica, lambda: faults.kill(lab, replica)),
            "freeze a replica": (2, replica, lambda: faults.freeze(lab, replica)),
            "cut a replica from the controller": (2, replica, lambda: faults.cut(lab, replica, controllers)),
            "cut a replica from the primary": (2, replica, lambda: faults.cut(lab, replica, [primary])),
            "block a replica's applier": (
                1,
                replica,
                lambda: self._held.enter_context(faults.lagging(lab, replica, seconds=2)),
            ),
            "hold a backup's lock on a replica": (
                2,
                replica,
                lambda: self._held.enter_context(faults.backup_lock(lab, replica, seconds=2)),
            ),
            "block someone's read_only on a cut-off primary": (
                2,
                primary,
                lambda: self._block_read_only(primary, [*controllers, *replicas]),
            ),
            "put a replaced primary into maintenance": (
                2,
                primary,
                lambda: self._maintain_once_replaced(primary, [*controllers, *replicas, *lab.names("proxy")]),
            ),
            "switch over under an idle client's temporary table": (
                1,
                primary,
                lambda: self._switch_over_under_a_temporary_table(primary, replica),
            ),
            "kill the controller": (2, leader, lambda: faults.kill(lab, leader)),
            "restart the controller": (2, leader, lambda: self._restart(leader)),
            "freeze the controller": (1 + len(members), leader, lambda: faults.freeze(lab, leader)),
            "kill a proxy": (1, host, lambda: faults.kill(lab, host, "proxy")),
            "kill an agent": (1, host, lambda: faults.kill(lab, host, "agent")),
            "unplug a proxy host": (1, host, lambda: faults.cut(lab, host)),
            "ask for a switchover": (3, replica, lambda: self._ask("switchover", to=replica)),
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

    def _ask(self, action: str, **body: object) -> bool:
        path = f"/v1/clusters/{self._lab.cluster}/{action}"
        return access.call(self._lab, "POST", path, body, seconds=2).is_success

    def _hold_beyond_the_mending(self, fault: contextlib.AbstractContextManager[None]) -> None:
        """So that the controller meets it on a server that it reaches again."""
        self._held.enter_context(fault)
        self._held.callback(time.sleep, 2)

    def _block_read_only(self, primary: str, cut_from: list[str]) -> None:
        faults.cut(self._lab, primary, cut_from)
        # For a commit to be waiting.
        time.sleep(0.2)
        self._made_read_only.add(primary)
        self._hold_beyond_the_mending(faults.blocked_read_only(self._lab, primary, seconds=2))

    def _maintain_once_replaced(self, primary: str, cut_from: list[str]) -> None:
        def is_replaced() -> bool:
            answer = access.call(self._lab, "GET", f"/v1/clusters/{self._lab.cluster}", seconds=1)
            return answer.is_success and answer.json()["primary"] != primary and not answer.json()["operation"]

        faults.cut(self._lab, primary, cut_from)
        processes.wait_for("a failover", is_replaced, seconds=6, pause=0.1)
        self._hold_beyond_the_mending(faults.in_maintenance(self._lab, primary, seconds=2))

    def _switch_over_under_a_temporary_table(self, primary: str, to: str) -> None:
        self._held.enter_context(faults.temporary_table(self._lab, primary, seconds=2))
        self._ask("switchover", to=to)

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
            self._do_as_paged()
            return lifecycle.is_ready(self._lab)

        processes.wait_for("every server to be in service", is_healthy, RECOVERY_SECONDS, pause=0.3)
        self._primary, self._leader = access.status(self._lab)["primary"], access.leader(self._lab)
        self._is_whole, self._history_was_broken = True, False
        self._made_read_only.clear()

    def _do_as_paged(self) -> None:
        """The person on call, who never accepts a loss in a failover. It raises while there is more to do."""
        cluster = access.status(self._lab)
        is_busy = cluster["operation"] or any(server["rebuild"] for server in cluster["servers"])
        for condition in cluster["conditions"]:
            kind, name = condition["kind"], condition["server"]
            if kind == "primary_read_only" and name in self._made_read_only and not cluster["operation"]:
                self._note(f"the person makes {name} writable again")
                self._report.person[kind] += 1
                access.sql(self._lab, name, "SET GLOBAL read_only = 0")
            # What only that server has may be in no binlog, and so cannot be saved. The audit shows any loss.
            elif kind in _TO_REBUILD and not is_busy and self._ask(f"servers/{name}/rebuild", accept_data_loss=True):
                self._note(f"the person rebuilds {name}")
                self._report.person[kind] += 1
                if not self._history_was_broken:
                    self._report.broken_promises.append(f"a person was needed: {condition['message']}")
                is_busy = True
        if waiting := [one["message"] for one in cluster["conditions"] if one["kind"] in _FOR_A_PERSON]:
            raise TillermanError("; ".join(waiting))

    def _audit(self, clients: list[CheckingClient]) -> None:
        lab, report = self._lab, self._report
        for client in clients:
            client.stop()
        for client in clients:
            account = client.account()
            report.acknowledged += account.acknowledged
            report.retries += client.retries if isinstance(client, RetryingClient) else 0
            wrong = {"lost": account.lost, "doubled": account.doubled, "never sent": account.invented}
            report.broken_promises += [
                f"{len(rows)} write(s) to {client.table} {how}: {rows[:10]}" for how, rows in wrong.items() if rows
            ]
        tables, servers = {client.table for client in clients}, lab.names("database")
        processes.wait_for(
            "the servers to have equal rows",
            lambda: all(access.have_equal_rows(lab, servers, table) for table in tables),
            pause=1,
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
            f"The person had to act on: {counts(report.person)}",
            f"Writes that were sent again: {report.retries}",
            f"Longest gap in writes: {max(report.outages, default=0):.1f} s. Acknowledged: {report.acknowledged}",
            *(f"BROKEN: {promise}" for promise in report.broken_promises),
            f"{len(report.broken_promises)} broken promise(s).",
        ]
    )
