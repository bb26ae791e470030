"""Gives a fresh cluster what a long life leaves behind: a large GTID set, or large logs."""

import os
import uuid

from tillerman_lab import access
from tillerman_lab.bench.contender import PRIMARY
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for

SOURCES, INTERVALS = 1000, 100_000
LOGGED_MEGABYTES = 200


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


def fill_logs(lab: Lab, file_megabytes: int = 1024) -> None:
    """The servers' own default is 1 GB a file, for binlogs and relay logs alike."""
    for name in lab.names("database"):
        access.sql(
            lab, name, *(f"SET GLOBAL max_{log}_size = {file_megabytes << 20}" for log in ("binlog", "relay_log"))
        )
    # A change of one column logs the whole row twice.
    change = ["UPDATE app.filler SET turn = turn + 1"] * LOGGED_MEGABYTES
    table = "CREATE TABLE app.filler (id INT PRIMARY KEY, turn INT, words MEDIUMTEXT)"
    access.sql(lab, PRIMARY, table, "INSERT INTO app.filler VALUES (1, 0, REPEAT('x', 500000))", *change)
    last = f"SELECT 1 FROM app.filler WHERE turn = {LOGGED_MEGABYTES}"
    wait_for("the replicas to catch up", lambda: all(access.sql(lab, name, last) for name in lab.names("database")))
    os.sync()
