import re

from mysql_mimic.errors import MysqlError

from tests.contract.proxysql_double import ProxysqlDouble
from tests.support import recorded

NOT_MODELLED = re.compile(
    r"@@version$|SHOW CREATE|checksums|galera|users|rules|variables|SET mysql-|stats_|proxysql_servers", re.IGNORECASE
)


def test_double_answers_as_the_real_proxysql_did():
    double, compared = ProxysqlDouble(), 0
    for case in recorded("proxysql-admin.jsonl"):
        # The volatile answers depend on the monitor and on the time.
        if NOT_MODELLED.search(case["sql"]) or "volatile" in case.get("note", ""):
            continue
        try:
            rows, columns = double.answer(case["sql"]) or ([], [])
            answer = {"rows": rows, "columns": columns}
        except MysqlError as error:
            answer = {"error": [error.code, error.msg]}
        assert answer == {key: case[key] for key in ("rows", "columns", "error") if key in case}, case["sql"]
        compared += 1
    assert compared >= 59
