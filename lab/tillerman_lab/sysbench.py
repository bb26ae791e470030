"""sysbench's table and its load."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, network, processes, programs
from tillerman_lab.model import Lab

# A row takes about 230 bytes with its index.
ROWS_IN_A_MEGABYTE = 4500
THREADS = 16
_ROWS_AT_ONCE = 10_000
_COLUMNS = "id INT AUTO_INCREMENT PRIMARY KEY, k INT NOT NULL, c CHAR(120) NOT NULL, pad CHAR(60) NOT NULL, KEY (k)"


def table_statements(megabytes: int) -> list[str]:
    """They make a table like that of `sysbench prepare`, with no client."""
    digits = " UNION ".join(f"SELECT {digit} AS n" for digit in range(10))
    numbers = ", ".join(f"({digits}) AS {name}" for name in "abcd")
    inserts = [
        "INSERT INTO app.sbtest1 SELECT id, id, RPAD(id, 120, MD5(id)), RPAD(id, 60, SHA1(id)) FROM"
        f" (SELECT {first} + a.n * 1000 + b.n * 100 + c.n * 10 + d.n AS id FROM {numbers}) AS numbers ORDER BY id"
        for first in range(1, megabytes * ROWS_IN_A_MEGABYTE, _ROWS_AT_ONCE)
    ]
    return [f"CREATE TABLE app.sbtest1 ({_COLUMNS})", *inserts] if inserts else []


def command(lab: Lab, target: Address, rows: int, *words: str) -> list[str | Path]:
    program = programs.which("sysbench")
    if not program:
        raise TillermanError("this needs sysbench; on Debian, run `apt-get install sysbench`")
    login = lab.folder / "ctl1" / "sysbench.cnf"
    login.write_text(f"mysql-user={lab.app.user}\nmysql-password={lab.app.password}\nmysql-db=app\n")
    where = [f"--config-file={login}", f"--mysql-host={target.host}", f"--mysql-port={target.port}"]
    return [program, *where, f"--table-size={rows}", f"--threads={THREADS}", "--time=0", *words]


@contextlib.contextmanager
def running(lab: Lab, target: Address, rows: int, *words: str) -> Iterator[int]:
    """Yields its pid. It ends at the first connection that it loses."""
    pidfile = lab.folder / "ctl1" / "sysbench.pid"
    with network.inside(lab.client_netns):
        processes.spawn(pidfile, command(lab, target, rows, *words, "run"))
    pid = int(pidfile.read_text())
    try:
        yield pid
    finally:
        processes.send(set(processes.pids_in([network.NETNS_FOLDER / lab.client_netns])) & {pid}, signal.SIGKILL)


def writing(lab: Lab, target: Address, *options: str) -> contextlib.AbstractContextManager[int]:
    """`oltp_read_write` on the table that the lab began with."""
    rows = lab.options.megabytes * ROWS_IN_A_MEGABYTE
    return running(lab, target, rows, "--db-ps-mode=disable", *options, "oltp_read_write")


def wait_for_commits(lab: Lab, primary: str, count: int) -> None:
    """The checking client says no COMMIT, so those are sysbench's."""

    def so_far() -> int:
        return int(access.sql(lab, primary, "SHOW GLOBAL STATUS LIKE 'Com_commit'")[0]["Value"])

    enough = so_far() + count
    processes.wait_for("sysbench to commit", lambda: so_far() >= enough)
