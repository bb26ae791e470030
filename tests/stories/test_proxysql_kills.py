"""What a real MariaDB sees of ProxySQL when a client hangs up or is cut."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import HOSTS, INSERT, outlast
from tillerman_core.errors import TillermanError
from tillerman_lab import access
from tillerman_lab.processes import wait_for
from tillerman_proxysql.kills import VARIABLE

SLOW = "SELECT SLEEP(20)"


def running(lab):
    query = f"SELECT ID FROM information_schema.PROCESSLIST WHERE INFO = '{SLOW}'"
    return {row["ID"] for row in access.sql(lab, "db1", query)}


def test_statement_is_killed_neither_for_a_client_that_hangs_up_nor_for_one_that_is_cut(make_lab):
    lab = make_lab(proxy="proxysql")
    host, value = HOSTS[0], f"SELECT variable_value FROM runtime_global_variables WHERE variable_name = '{VARIABLE}'"
    access.proxysql_admin(lab, host, f"SET {VARIABLE} = true", "LOAD MYSQL VARIABLES TO RUNTIME")
    wait_for(
        "the agent to set it again", lambda: access.proxysql_admin(lab, host, value)[0]["variable_value"] == "false"
    )

    leaver, busy, idle = (access.connect(lab, lab.nodes[host].address, lab.write_port, lab.app) for _ in range(3))
    with ThreadPoolExecutor() as pool, idle:
        answers = [pool.submit(access.execute, one, SLOW) for one in (leaver, busy)]
        wait_for("both statements", lambda: len(running(lab)) == 2)
        leaver._sock.shutdown(socket.SHUT_RDWR)
        access.execute(idle, "BEGIN", INSERT)
        access.operate(lab, "switchover", cut_clients=True)
        assert [type(one.exception(10)) for one in answers] == [TillermanError] * 2
        with pytest.raises(TillermanError):
            access.execute(idle, "COMMIT")
    # A kill comes from a thread of its own, which logs it first.
    outlast(0.5)
    log = (lab.folder / host / "proxy.log").read_text(errors="replace")
    assert "Closing killed client connection" in log
    assert [line for line in log.splitlines() if "KILL QUERY" in line or "KILL CONNECTION" in line] == []
