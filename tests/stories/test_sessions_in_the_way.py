"""What a switchover finds out about the primary's clients before it holds a write."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support import INSERT, cli, configure, one_message, post, problem, run, until
from tillerman_core.errors import TillermanError
from tillerman_lab import access, lifecycle, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

LOCKS = {
    "SELECT GET_LOCK('mine', 0)": "has a named lock",
    "LOCK TABLES app.spare WRITE": "has table locks",
    "LOCK TABLES app.spare READ": "has table locks",
}
STATE = LOCKS | {
    "SET @mine = 7": "has a user variable",
    "CREATE TEMPORARY TABLE app.mine (id INT)": "has a temporary table",
    "PREPARE mine FROM 'SELECT 1'": "has an SQL PREPARE",
}


def session(lab):
    return access.connect(lab, lab.vip, lab.write_port, lab.app)


def refusal_for(lab, code, **body):
    def refused():
        answer = post(lab, "switchover", **body).json()
        assert "steps" not in answer, "it was not refused"
        return answer["code"] == code and answer["detail"]

    return wait_for(f"a refusal with {code}", refused)


def operations(lab):
    return access.get(lab, "/v1/operations")["operations"]


@pytest.mark.parametrize(("proxy", "state"), [("proxysql", STATE), ("maxscale", LOCKS)], ids=["proxysql", "maxscale"])
def test_each_kind_of_state_is_named_and_no_write_is_held(make_lab, proxy, state):
    lab = make_lab(proxy=proxy)
    configure(lab, drain_timeout="500ms")
    access.sql(lab, "db1", "CREATE TABLE app.spare (id INT PRIMARY KEY)")
    lifecycle.wait_until_ready(lab)
    for statement, words in state.items():
        with session(lab) as tied:
            access.execute(tied, statement)
            detail = refusal_for(lab, "sessions_in_the_way")
            assert words in detail and "app@10.77.0.41:" in detail and detail.count("app@") == 1, detail
    assert operations(lab) == []

    with session(lab) as tied, session(lab) as plain:
        access.execute(tied, "SELECT GET_LOCK('mine', 0)")
        access.execute(plain, INSERT)
        assert "has a named lock" in one_message(cli(lab, "switchover", "lab", "--dry-run"), 3)
        assert "to be disconnected: through proxy" in " ".join(
            access.operate(lab, "switchover", cut_clients=True)["reasons"]
        )
        access.execute(plain, INSERT)
        with pytest.raises(TillermanError):
            access.execute(tied, INSERT)


def test_old_transaction_is_named_and_a_switchover_can_wait_for_its_end(make_lab):
    lab = make_lab(proxy="proxysql")
    configure(lab, drain_timeout="1s")
    with CheckingClient(lab, writers=2) as client, session(lab) as slow, ThreadPoolExecutor() as pool:
        access.execute(slow, "BEGIN", "SELECT 1 FROM app.ledger LIMIT 1")
        wait_for("it to be old", lambda: "transaction open" in post(lab, "switchover", dry_run=True).text)
        with session(lab) as writer:
            access.execute(writer, "BEGIN", INSERT)
            wait_for("that one too", lambda: "primary_busy" in post(lab, "switchover", dry_run=True).text)
            detail = post(lab, "switchover", dry_run=True).json()["detail"]
            assert "app@10.77.0.41:" in detail and "as does 1 more from app@10.77.0.41" in detail, detail
        command = ["switchover", "lab", "--yes", "--wait-until-quiet"]
        assert "sessions_in_the_way" in one_message(cli(lab, *command, "1s"), 3)
        waiting = pool.submit(run, lab, *command, "2m", "--cut-clients")
        with pytest.raises(TimeoutError):
            waiting.result(3)
        assert [one for one in operations(lab) if not one["dry_run"]] == []
        access.execute(slow, "COMMIT")
        assert "transaction open" in waiting.result() and "is the primary" in waiting.result()
    assert client.failed_writes == 0
    assert access.proxysql_admin(lab, "proxy1", "SELECT @@mysql-show_processlist_extended")[0].popitem()[1] == "0"


def test_state_of_a_session_that_ends_soon_is_waited_for(make_lab):
    lab = make_lab(proxy="proxysql")
    configure(lab, drain_timeout="30s")
    lifecycle.wait_until_ready(lab)
    access.execute(request := session(lab), "SET @mine = 7")
    threading.Timer(1, request.close).start()
    access.operate(lab, "switchover")


def test_maxscale_moves_a_session_that_repeats_its_commands_and_closes_one_that_outgrew_the_history(make_lab):
    lab = make_lab(proxy="maxscale")
    with session(lab) as pooled, session(lab) as outgrown:
        access.execute(pooled, "SET @mine = 7", *["SET autocommit = 0", "SET autocommit = 1"] * 600)
        access.execute(outgrown, "SET @mine = 7", *(f"SET @other = {number}" for number in range(1000)))
        detail = refusal_for(lab, "sessions_in_the_way")
        assert "max_sescmd_history" in detail and detail.count("app@") == 1, detail
        access.operate(lab, "switchover", cut_clients=True)
        assert access.execute(pooled, INSERT, "SELECT @mine AS kept") == [{"kept": 7}]
        with pytest.raises(TillermanError):
            access.execute(outgrown, INSERT)


def test_two_clients_never_hold_one_lock_behind_maxscale(make_lab):
    lab, ended, intruders = make_lab(proxy="maxscale"), threading.Event(), []

    def use_a_lock(name):
        while not ended.is_set():
            with ExitStack() as stack:
                try:
                    own = stack.enter_context(session(lab))
                    while not ended.is_set():
                        access.execute(own, f"SELECT GET_LOCK('{name}', 5)", INSERT)
                        intruders.extend(
                            access.execute(
                                own, f"SELECT 1 FROM (SELECT RELEASE_LOCK('{name}') AS ok) t WHERE ok IS NULL"
                            )
                        )
                except TillermanError:
                    pass

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(use_a_lock, f"lock{number}") for number in range(4)]
        try:
            for _ in range(4):
                access.operate(lab, "switchover", cut_clients=True)
                lifecycle.wait_until_ready(lab)
        finally:
            ended.set()
    assert ([one.result() for one in users], intruders) == ([None] * 4, [])


def test_maxscale_over_a_server_that_hides_its_locks_is_reported_and_refused(make_lab):
    lab = make_lab(proxy="maxscale")
    access.sql(lab, "db1", "UNINSTALL SONAME 'metadata_lock_info'")
    assert "on db1, run INSTALL SONAME" in problem(lab, "which sessions hold a lock")
    assert "INSTALL SONAME" in refusal_for(lab, "sessions_in_the_way")
    with session(lab) as tied:
        access.execute(tied, "SELECT GET_LOCK('mine', 0)")
        access.operate(lab, "switchover", cut_clients=True)
        with pytest.raises(TillermanError):
            access.execute(tied, INSERT)


def test_online_schema_change_is_left_to_finish(lab, tmp_path):
    rows = "INSERT INTO app.big (id) SELECT id + (SELECT MAX(id) FROM app.big) FROM app.big"
    access.sql(lab, "db1", "CREATE TABLE app.big (id INT PRIMARY KEY) SELECT 1 AS id", *[rows] * 10)
    (login := tmp_path / "login.cnf").write_text(f"[client]\nuser = admin\npassword = {lab.admin.password}\n")
    (pause := tmp_path / "pause").touch()
    options = f"--no-version-check --execute --recursion-method none --chunk-size 100 --pause-file {pause}"
    command = [programs.which("pt-online-schema-change"), *options.split(), "--alter", "ADD note INT"]
    with inside(lab.client_netns):
        tool = subprocess.Popen([*command, f"F={login},h={lab.nodes['db1'].address},D=app,t=big"])
    try:
        wait_for("its triggers", lambda: len(access.sql(lab, "db1", "SHOW TRIGGERS FROM app")) == 3)
        assert "`app`.`_big_new` shows that pt-online-schema-change" in refusal_for(lab, "schema_change_running")
    finally:
        tool.kill()
        tool.wait()

    with access.as_admin(lab, "db1") as copier, ThreadPoolExecutor() as pool:
        pool.submit(access.execute, copier, "SELECT SLEEP(3) FROM (SELECT COUNT(*) FROM `app`.`_big_new`) AS t")
        assert "is copying rows" in refusal_for(lab, "schema_change_running", cut_clients=True)
    assert "left over" in " ".join(post(lab, "switchover", cut_clients=True, dry_run=True).json()["reasons"])

    triggers = [f"DROP TRIGGER app.pt_osc_app_big_{one}" for one in ("ins", "upd", "del")]
    access.sql(lab, "db1", *triggers, "RENAME TABLE app._big_new TO app.`_big-1_gho`")
    assert "`app`.`_big-1_gho` shows that gh-ost" in refusal_for(lab, "schema_change_running")
    access.sql(lab, "db1", "DROP TABLE app.`_big-1_gho`")
    until(lab, lambda now: now["failover_ready"]["ready"])
    access.operate(lab, "switchover")
