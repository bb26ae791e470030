"""How long a primary that crashed with unacknowledged commits takes to be in service again."""

import time

from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.bench.contender import PRIMARY
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for

_PATIENCE = 3600
# A row of sysbench's shape takes about 230 bytes with its index.
_ROWS_IN_A_MEGABYTE, _ROWS_AT_ONCE = 4500, 10_000
_COLUMNS = "id INT AUTO_INCREMENT PRIMARY KEY, k INT NOT NULL, c CHAR(120) NOT NULL, pad CHAR(60) NOT NULL, KEY (k)"


def add_data(lab: Lab, megabytes: int) -> None:
    """Give each server the same table of sysbench's, unlogged, which is far quicker than replicating it."""
    digits = " UNION ".join(f"SELECT {digit} AS n" for digit in range(10))
    numbers = ", ".join(f"({digits}) AS {name}" for name in "abcd")
    inserts = [
        "INSERT INTO app.sbtest1 SELECT id, id, RPAD(id, 120, MD5(id)), RPAD(id, 60, SHA1(id)) FROM"
        f" (SELECT {first} + a.n * 1000 + b.n * 100 + c.n * 10 + d.n AS id FROM {numbers}) AS numbers ORDER BY id"
        for first in range(1, megabytes * _ROWS_IN_A_MEGABYTE, _ROWS_AT_ONCE)
    ]
    for name in lab.names("database"):
        lift = ["SET GLOBAL super_read_only = 0"] * (lab.options.database == "mysql" and name != PRIMARY)
        access.sql(lab, name, *lift, "SET sql_log_bin = 0", f"CREATE TABLE app.sbtest1 ({_COLUMNS})", *inserts)
        if lift:
            access.sql(lab, name, "SET GLOBAL super_read_only = 1")


def crash_and_return(lab: Lab, client: CheckingClient) -> float:
    """Return the seconds from the start of its mysqld until it is in service."""
    # A beat alone would be put right with no rewind.
    faults.kill(lab, PRIMARY, "heartbeat")
    # Only this way, or a commit could get through and lack just its acknowledgement.
    for name in lab.names("database"):
        if name != PRIMARY:
            faults.deafen(lab, name, [PRIMARY])
    waiting = "SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%_wait_sessions'"
    wait_for("a commit to wait", lambda: int(access.sql(lab, PRIMARY, waiting)[0]["Value"]))
    # Some commit waits at any moment, so let those that had got through end.
    time.sleep(0.3)
    faults.kill(lab, PRIMARY)
    wait_for("a failover", lambda: access.status(lab)["primary"] != PRIMARY)
    # Any earlier, its host would still deliver what it had sent.
    faults.heal(lab)
    client.wait_for_writes()
    began = time.monotonic()

    def is_in_service() -> bool:
        # A clone ends with the server stopping.
        lifecycle.start(lab, PRIMARY)
        return lifecycle.is_ready(lab)

    wait_for("the old primary to be in service", is_in_service, _PATIENCE)
    seconds = time.monotonic() - began
    if access.get(lab, "/v1/operations")["operations"][0]["kind"] != lab.options.rejoin:
        raise TillermanError(f"{PRIMARY} rejoined with no {lab.options.rejoin}, so that was not measured")
    return seconds
