"""The parts of aiomysql that tillerman replaces read what PyMySQL reads, from a real server."""

from contextlib import closing

import pytest

from tillerman_core.observation import ServerError
from tillerman_core.settings.values import Address
from tillerman_core.trust import client_context
from tillerman_lab import access
from tillerman_lab.network import inside
from tillerman_mysql.connection import Connection, Login

DIGITS = " UNION ALL ".join(f"SELECT {digit} AS n" for digit in range(10))
QUERIES = [
    "SELECT 1 AS a, NULL AS b, '' AS c, 'ü€😀' AS d, X'00FBFEFF' AS e, 1.50 AS f, 2e0 AS g, DATE('2026-01-02') AS h",
    # The same first column and number of columns, and yet other types.
    "SELECT 1 AS a, 'text' AS b",
    "SELECT 1 AS a, 7 AS b",
    "SELECT 1 AS a FROM DUAL WHERE FALSE",
    # Around the lengths at which a value, or a packet, is written in another way.
    *(f"SELECT REPEAT('x', {length}) AS a, NULL AS b" for length in (250, 251, 4090, 4100, 70_000)),
    # More packets, and more columns, than a sequence number counts.
    f"SELECT x.n AS a, y.n AS b, z.n AS c FROM ({DIGITS}) x, ({DIGITS}) y, ({DIGITS}) z ORDER BY 1, 2, 3",
    "SELECT " + ", ".join(f"{number} AS c{number}" for number in range(300)),
]


@pytest.mark.shares_lab
@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "tls"])
async def test_answers_are_those_of_pymysql_also_when_their_columns_are_remembered(lab, has_tls):
    expected = [access.sql(lab, "db1", query) for query in QUERIES]
    tls = client_context(lab.ca) if has_tls else None
    with inside(lab.client_netns):
        login = Login(Address(lab.nodes["db1"].address, 3306), lab.admin.user, lab.admin.password, tls)
        with closing(await Connection.open(login, 30)) as connection:
            assert connection.is_encrypted == has_tls
            for _ in range(2):
                assert [await connection.query(query) for query in QUERIES] == expected
            with pytest.raises(ServerError, match="no_such_column"):
                await connection.batch(QUERIES[0], "SELECT no_such_column")
            assert await connection.batch(*QUERIES) == expected
