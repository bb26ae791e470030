"""Odd answers that real servers give."""

import pytest

from tillerman_core.observation import JournalRow, ServerError
from tillerman_core.transactions import safe_to_show
from tillerman_mysql.dialect import Facts
from tillerman_mysql.mysql import Mysql, read_owned

OLD, NEW = "0f1e2d3c-0041-11f2-90c7-a234c4d2bae3", "1234539c-0041-11f2-90c7-a234c4d2bae3"


@pytest.mark.parametrize("between", ["", ",", ",\n"])
def test_owned_gtids_of_two_servers(between):
    assert str(read_owned(f"{OLD}:7#21:8#22{between}{NEW}:1#23")) == f"{OLD}:7-8,{NEW}:1"


async def test_answer_that_makes_no_sense_is_a_sign_of_life():
    class Garbled:
        async def batch(self, *statements):
            return [[{"unheard of": 1}] for _ in statements]

    with pytest.raises(ServerError, match="not understood") as caught:
        await Mysql(Garbled(), Facts((8, 4, 0), 1, JournalRow(0, ""), None, None)).status()
    assert caught.value.answered


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE USER a identified by 'hunter2'",
        "SET PASSWORD FOR a = 'hunter2'",
        "CREATE TABLE t (a INT) ENGINE=FEDERATED CONNECTION = 'mysql://a:hunter2@b/c/d'",
        "INSERT INTO users (name, password) VALUES ('a', 'hunter2')",
    ],
)
def test_statement_is_cut_before_a_secret(statement):
    assert "hunter2" not in safe_to_show(statement)
    assert safe_to_show(statement).startswith(statement[:12])
