"""Gives a fresh cluster what a long life leaves behind: a large GTID set, large logs, or a backlog."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, sysbench
from tillerman_lab.bench.contender import PRIMARY
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for

SOURCES, INTERVALS = 1000, 100_000
BACKLOG, _WRITERS, _LONGEST_STATEMENT = 20_000, 32, 300


@dataclass(frozen=True)
class Wear:
    """A cluster that has been working for months."""

    megabytes: int = 2000
    # The servers' own default is 1 GB a file, for binlogs and relay logs alike.
    logged_megabytes: int = 950
    idle_connections: int = 1000
    # As many as the replicas keep up with beside the checking client, when they all share two cores.
    transactions_per_second: int = 50


def mysql_set() -> str:
    intervals = ":".join(f"{1000 * number + 1}-{1000 * number + 500}" for number in range(INTERVALS // SOURCES))
    return ",".join(f"{uuid.UUID(int=number + 1)}:{intervals}" for number in range(SOURCES))


def lengthen_gtid_set(lab: Lab) -> None:
    """MariaDB keeps no intervals, so it gets only the sources."""
    if lab.options.database == "mysql":
        for name in reversed(lab.names("database")):
            access.sql(lab, name, f"SET GLOBAL gtid_purged = '+{mysql_set()}'")
        return
    write = "INSERT INTO app.ledger (run, number) VALUES (0, 0)"
    turns = (statement for number in range(SOURCES) for statement in (f"SET server_id = {1000 + number}", write))
    access.sql(lab, PRIMARY, *turns)


def fill_logs(lab: Lab, megabytes: int) -> None:
    # A change of one column logs the whole row twice.
    change = ["UPDATE app.filler SET turn = turn + 1"] * megabytes
    table = "CREATE TABLE app.filler (id INT PRIMARY KEY, turn INT, words MEDIUMTEXT)"
    access.sql(lab, PRIMARY, table, "INSERT INTO app.filler VALUES (1, 0, REPEAT('x', 500000))", *change)
    last = f"SELECT 1 FROM app.filler WHERE turn = {megabytes}"
    wait_for("the replicas to catch up", lambda: all(access.sql(lab, name, last) for name in lab.names("database")))


def build_backlog(lab: Lab, transactions: int = BACKLOG) -> None:
    access.sql(lab, PRIMARY, "CREATE TABLE app.backlog (id INT PRIMARY KEY)")
    leave_unapplied(lab, [f"INSERT INTO app.backlog VALUES ({number})" for number in range(transactions)])


def leave_unapplied(lab: Lab, statements: Sequence[str]) -> None:
    """Put each into the replicas' relay logs as a transaction. They have just begun to apply them on return."""
    # Few statements are large ones, which would only wait for one another's locks.
    writers = min(_WRITERS, len(statements) // 100 + 1)

    def write(writer: int) -> None:
        with access.as_admin(lab, PRIMARY, _LONGEST_STATEMENT) as connection:
            for statement in statements[writer::writers]:
                access.execute(connection, statement)

    with contextlib.ExitStack() as locks:
        for name in set(lab.names("database")) - {PRIMARY}:
            locks.enter_context(faults.lagging(lab, name))
        with ThreadPoolExecutor(writers) as pool:
            list(pool.map(write, range(writers)))


@contextlib.contextmanager
def in_use(lab: Lab, target: Address, wear: Wear) -> Iterator[None]:
    """An application's pool of idle connections, and sysbench's load."""
    for name in lab.names("database"):
        access.sql(lab, name, f"SET GLOBAL max_connections = @@max_connections + {wear.idle_connections}")
    with contextlib.ExitStack() as pool:
        for _ in range(wear.idle_connections):
            connection = pool.enter_context(access.connect(lab, target.host, target.port, lab.app))
            access.execute(connection, "SELECT 1")
        with sysbench.writing(lab, target, f"--rate={wear.transactions_per_second}"):
            sysbench.wait_for_commits(lab, PRIMARY, 20)
            yield
