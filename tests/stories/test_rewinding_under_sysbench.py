"""The primary of a large, busy cluster is killed again and again, and rejoins each time with no copy."""

import random

import pytest

from tests.support import events, outlast, stop, until_replaced, until_whole
from tillerman_core.settings.values import Address
from tillerman_lab import access, programs, sysbench
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

KILLS, MEGABYTES = 50, 2000


def chunks_that_differ(lab, primary):
    (login := lab.folder / "checksum.cnf").write_text(f"[client]\npassword={lab.admin.password}\n")
    options = ["--no-version-check", "--recursion-method=none", "--no-check-binlog-format", "--databases=app"]
    with inside(lab.client_netns):
        dsn = f"h={lab.nodes[primary].address},u={lab.admin.user},F={login}"
        programs.run("pt-table-checksum", *options, dsn, timeout=1200)
    count = "SELECT COUNT(*) AS chunks, SUM(master_cnt) AS found FROM percona.checksums"
    [expected] = access.sql(lab, primary, count)
    replicas = set(lab.names("database")) - {primary}
    wait_for("the checksums", lambda: all(access.sql(lab, name, count) == [expected] for name in replicas), 600, 1)
    differing = "SELECT tbl, chunk FROM percona.checksums WHERE this_crc != master_crc OR this_cnt != master_cnt"
    return expected["found"], [row for name in replicas for row in access.sql(lab, name, differing)]


@pytest.mark.soak
@pytest.mark.timeout(5400)
def test_killed_primary_is_a_replica_again_each_time_and_no_row_differs(make_lab, database):
    lab, rows = make_lab(database, megabytes=MEGABYTES), MEGABYTES * sysbench.ROWS_IN_A_MEGABYTE
    dice, primary = random.Random(1), until_whole(lab)["primary"]
    for _ in range(KILLS):
        with sysbench.writing(lab, Address(lab.vip, lab.write_port)):
            sysbench.wait_for_commits(lab, primary, 100)
            outlast(dice.random() / 4)
            stop(lab, primary, "database")
            primary = until_replaced(lab, primary)["primary"]
        until_whole(lab)
    rewinds = events(lab, "rewind")
    print(f"{KILLS} kills needed {len(rewinds)} rewinds")
    assert (bool(rewinds), events(lab, "rebuild"), events(lab, "quarantined")) == (True, [], [])
    compared, differing = chunks_that_differ(lab, primary)
    assert (compared >= rows * 0.99, differing) == (True, [])
