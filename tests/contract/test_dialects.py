"""What the controller relies on, asked of each real server with no controller running."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from tests.support import INSERT, stop, write_on_replica
from tillerman_controller.cluster.leadership import connect
from tillerman_controller.replication.decide.errant import against_live_primary
from tillerman_core.observation import ServerError
from tillerman_core.settings.controller import ControllerSettings
from tillerman_core.settings.load import load_settings
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for
from tillerman_mysql import binlog, binlog_events, mariadb_commits
from tillerman_mysql.connection import Connection, Login, quote
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.heartbeat import HeartbeatReader
from tillerman_mysql.server import Server


@pytest.fixture
def settings(lab):
    stop(lab, "ctl1", "controller")
    cluster = load_settings(lab.folder / "ctl1" / "controller.toml", ControllerSettings).clusters["lab"]
    with inside(lab.client_netns):
        yield cluster.model_copy(update={"failure_timeout": 3})


@pytest.fixture
async def servers(settings):
    opened = {name: connect("lab", settings, None, entry.address) for name, entry in settings.servers.items()}
    yield opened
    for server in opened.values():
        server.close()


def login(lab, name, account):
    return Login(Address(lab.nodes[name].address, 3306), account.user, account.password)


async def until(server, holds):
    async with asyncio.timeout(60):
        while not holds(status := await server.status()):
            await asyncio.sleep(0.02)
    return status


@pytest.mark.one_database
async def test_old_transaction_bars_a_switchover_also_when_it_is_no_clients(lab, servers, monkeypatch):
    async def nobody(*_, **__):
        return []

    with access.as_admin(lab, "db1") as slow:
        stop(lab, "db1", "heartbeat")
        access.execute(slow, "BEGIN", INSERT)
        assert await servers["db1"].switchover_blockers(longer_than=60) == []
        [named] = await servers["db1"].switchover_blockers(longer_than=-1)
        assert named.startswith(f"connection {slow.thread_id()} ({lab.admin.user}@")
        # The list of clients leaves out one that is being rolled back after a KILL.
        monkeypatch.setattr(Dialect, "clients", nobody)
        [unnamed] = await servers["db1"].switchover_blockers(longer_than=-1)
        assert unnamed.startswith(f"connection {slow.thread_id()} has had a write transaction open")


async def test_status_and_kinds_of_failure(lab, servers):
    primary, replica = await servers["db1"].status(), await servers["db2"].status()
    assert (primary.flavor, primary.server_id, primary.read_only) == (lab.options.database, 1, False)
    assert (primary.source, primary.journal_epoch, sorted(primary.followers)) == (None, 1, [2, 3])
    assert (primary.semi_sync.source_lossless, primary.semi_sync.clients) == (True, 2)
    assert (replica.read_only, replica.semi_sync.replica_active, replica.semi_sync.source_on) == (True, True, False)
    source = replica.source
    assert (source.host, source.origin, source.receiver) == (lab.nodes["db1"].address, primary.origin, "running")
    assert (source.uses_gtids, source.filtered, source.heartbeat_period) == (True, False, pytest.approx(0.2))

    stop(lab, "db1", "heartbeat")
    idle = await until(servers["db2"], lambda now: now.executed == now.received)
    await until(servers["db2"], lambda now: now.source.progress.split(":")[2] != idle.source.progress.split(":")[2])

    async def failure(server):
        with pytest.raises(ServerError) as caught:
            await server.status()
        return caught.value.kind

    assert await failure(Server("lab", replace(login(lab, "db3", lab.app), password="wrong"), 30)) == "denied"
    faults.freeze(lab, "db3")
    assert await failure(servers["db3"]) == "silent"
    stop(lab, "db2", "database")
    await servers["db2"].idle()
    while (kind := await failure(servers["db2"])) in ("closed", "silent"):
        pass  # The port outlives the process by a moment.
    assert kind == "refused"


async def test_fence_acknowledges_no_waiting_commit(lab, servers):
    for name in ("db2", "db3"):
        assert (await servers[name].stop_receiver()).source.applier_running
    clients = [await Connection.open(login(lab, "db1", account), 60) for account in (lab.app, lab.admin) * 8]
    writes = asyncio.gather(*(client.query(INSERT) for client in clients), return_exceptions=True)
    waiting = f"SELECT COUNT(*) AS n FROM information_schema.PROCESSLIST WHERE INFO = {quote(INSERT)}"
    while (await asyncio.to_thread(access.sql, lab, "db1", waiting))[0]["n"] < len(clients):
        await asyncio.sleep(0.02)
    await until(servers["db1"], lambda now: now.semi_sync.waiting_commits)

    await servers["db1"].fence()
    assert [type(outcome) for outcome in await writes] == [ServerError] * len(clients)
    fenced = await servers["db1"].status()
    assert (fenced.read_only, fenced.semi_sync.source_on, fenced.semi_sync.waiting_commits) == (True, False, 0)


async def committing(lab, outcomes):
    """Begin a write, and return once it is held up or has been turned away."""

    async def write():
        with contextlib.closing(await Connection.open(login(lab, "db1", lab.app), 60)) as client:
            await client.query(statement)

    statement = f"INSERT INTO app.ledger (run, number) VALUES (1, {len(outcomes)})"
    outcomes.append(writing := asyncio.ensure_future(write()))
    is_held = f"INFO = {quote(statement)} AND STATE REGEXP 'commit|semi-sync'"
    held = f"SELECT 1 FROM information_schema.PROCESSLIST WHERE {is_held}"
    while not (writing.done() or await asyncio.to_thread(access.sql, lab, "db1", held)):
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("first", ["is at the disk", "waits for an ack", "is cancelled"])
async def test_fence_that_a_hung_disk_breaks_off_lets_no_write_be_acknowledged(lab, servers, first, monkeypatch):
    monkeypatch.setattr(mariadb_commits, "_PATIENCE", 2)
    stop(lab, "db1", "heartbeat")
    access.sql(lab, "db1", "SET GLOBAL init_connect = 'SET @greeted = 1'")
    for name in ("db2", "db3"):
        await servers[name].stop_receiver()
    outcomes = []
    if first == "waits for an ack":
        await committing(lab, outcomes)
    with faults.slow_disk(lab, "db1"):
        # One is at the disk, and the other leads the next group.
        await committing(lab, outcomes)
        await committing(lab, outcomes)
        if first == "is cancelled":
            writers = "information_schema.PROCESSLIST WHERE INFO LIKE 'INSERT INTO app%'"
            [oldest] = access.sql(lab, "db1", f"SELECT MIN(ID) AS id FROM {writers}")
            access.sql(lab, "db1", f"KILL QUERY {oldest['id']}")
        with pytest.raises(ServerError):
            await servers["db1"].fence()
        barrier = "SELECT 1 FROM information_schema.PROCESSLIST WHERE INFO LIKE 'SET%read_only%'"
        while lab.options.database == "mariadb" and access.sql(lab, "db1", barrier):
            await asyncio.sleep(0.02)
        await committing(lab, outcomes)
    await servers["db1"].fence()
    assert not (await servers["db1"].status()).offline
    assert {type(outcome) for outcome in await asyncio.gather(*outcomes, return_exceptions=True)} == {ServerError}
    with access.connect(lab, lab.nodes["db1"].address, 3306, lab.app) as client:
        assert access.execute(client, "SELECT @greeted, @@read_only") == [{"@greeted": 1, "@@read_only": 1}]


@pytest.mark.one_database
async def test_fence_ends_although_a_closed_session_waits_to_log_the_drop_of_its_temporary_table(lab, servers):
    stop(lab, "db1", "heartbeat")
    with faults.temporary_table(lab, "db1"):
        for name in ("db2", "db3"):
            await servers[name].stop_receiver()
    if lab.options.database == "mariadb":
        await until(servers["db1"], lambda now: now.semi_sync.waiting_commits)
    await committing(lab, outcomes := [])
    await servers["db1"].fence()
    fenced = await servers["db1"].status()
    assert (fenced.read_only, fenced.semi_sync.source_on, fenced.semi_sync.waiting_commits) == (True, False, 0)
    with pytest.raises(ServerError):
        await outcomes[0]


async def test_receiver_is_not_started_if_a_person_has_meanwhile_stopped_the_applier_too(lab, servers):
    for name, threads in (("db2", "IO_THREAD"), ("db3", "")):
        access.sql(lab, name, f"STOP REPLICA {threads}")
        await servers[name].restart_receiver(acknowledge=True, only_beside_applier=True)
    assert [(await servers[name].status()).source.receiver == "stopped" for name in ("db2", "db3")] == [False, True]


async def test_replica_ahead_of_a_waiting_commit_is_not_errant(lab, servers):
    await servers["db2"].stop_receiver()
    await servers["db3"].restart_receiver(acknowledge=False)
    await until(servers["db1"], lambda now: now.semi_sync.waiting_commits)
    primary = await servers["db1"].status()
    replica = await until(servers["db3"], lambda now: now.executed.reaches(primary.executed | primary.in_flight))
    if primary.flavor == "mysql":
        assert replica.executed - primary.executed
    assert not against_live_primary(replica.executed, await servers["db1"].status())


async def test_revoking_keeps_the_relay_log(lab, servers):
    with faults.lagging(lab, "db2"):
        access.sql(lab, "db1", INSERT)
        written = (await servers["db1"].status()).executed
        await until(servers["db2"], lambda now: now.received.reaches(written))
        stop(lab, "db1", "database")
        stopped = await servers["db2"].stop_receiver()
        assert not (await servers["db2"].wait_until_applied(stopped.received, 0.1)).executed.reaches(written)
    assert (await servers["db2"].wait_until_applied(stopped.received, 9)).executed.reaches(written)
    assert access.sql(lab, "db2", "SELECT COUNT(*) AS n FROM app.ledger") == [{"n": 1}]


async def test_change_that_was_given_up_cannot_land_later(lab, servers):
    stop(lab, "db1", "heartbeat")
    await servers["db1"].claim()
    with access.as_admin(lab, "db1") as blocker:
        access.execute(blocker, "LOCK TABLES app.ledger WRITE")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await servers["db1"].make_read_only()
        await servers["db1"].claim()
        pending = "SELECT ID FROM information_schema.PROCESSLIST WHERE INFO LIKE 'SET GLOBAL%'"
        assert access.sql(lab, "db1", pending) == []
    assert not (await servers["db1"].status()).read_only


async def test_restarted_server_is_not_opened(servers):
    boot = (await servers["db2"].status()).boot
    with pytest.raises(ServerError, match="restarted"):
        await servers["db2"].make_writable(boot - 1)
    assert (await servers["db2"].status()).read_only
    await servers["db2"].make_writable(boot)
    assert not (await servers["db2"].status()).read_only


async def test_grant_that_is_given_later_is_used(lab, servers):
    async def grant(*statements):
        access.sql(lab, "db1", *statements)
        written = (await servers["db1"].status()).executed
        await until(servers["db2"], lambda now: now.has_applied(written))

    await grant("CREATE USER late IDENTIFIED BY 'late'", "GRANT SELECT ON *.* TO late")
    late = Login(Address(lab.nodes["db2"].address, 3306), "late", "late")
    server, reader = Server("lab", late, 30), HeartbeatReader(late, "lab", "meta.heartbeat", 30)
    with pytest.raises(ServerError, match="denied"):
        await server.status()
    assert (await reader.read(heartbeat_late=True)).reported_lag is None
    await grant("GRANT ALL ON *.* TO late")
    assert (await server.status()).source.receiver == "running"
    async with asyncio.timeout(60):
        while (await reader.read(heartbeat_late=True)).reported_lag is None:
            await asyncio.sleep(0.1)
    server.close()
    reader.close()


async def test_what_a_person_changes_on_a_running_mysql_is_seen(make_lab, mysql):
    lab = await asyncio.to_thread(make_lab, mysql)
    stop(lab, "ctl1", "controller")
    with inside(lab.client_netns):
        server = Server("lab", login(lab, "db3", lab.admin), 1)
        await server.stop_acknowledging()
        assert (await server.status()).semi_sync.installed
        write_on_replica(lab, "db3", "UNINSTALL PLUGIN rpl_semi_sync_source")
        with pytest.raises(ServerError, match="1193"):
            await server.status()
        assert not (await server.status()).semi_sync.installed
        await server.claim()

        write_on_replica(lab, "db3", "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'")
        await until(server, lambda now: now.semi_sync.installed)
        await server.restart_receiver(acknowledge=True)
        assert not (await until(server, lambda now: now.semi_sync.replica_active)).offline

        access.sql(lab, "db3", "SET GLOBAL offline_mode = 1")
        status = await until(server, lambda now: now.offline)
        await server.make_writable(status.boot)
        assert not (await server.status()).offline
        server.close()


async def test_disarmed_channel_fetches_nothing_after_a_restart_and_can_be_attached_again(make_lab, mysql):
    lab = await asyncio.to_thread(make_lab, mysql)
    stop(lab, "ctl1", "controller")
    cluster = load_settings(lab.folder / "ctl1" / "controller.toml", ControllerSettings).clusters["lab"]
    with inside(lab.client_netns):
        server = Server("lab", login(lab, "db3", lab.admin), 30)
        await server.disarm_channel()
        status = await server.status()
        assert (status.source, status.other_channels, status.has_disarmed_channel) == (None, (), True)

        stop(lab, "db3", "database")
        access.sql(lab, "db1", INSERT)
        await asyncio.to_thread(lifecycle.start, lab, "db3")
        # The error varies: for an unknown account, the source pretends to one of its ways of logging in.
        wait_for("a failed login", lambda: access.sql(lab, "db3", "SHOW REPLICA STATUS")[0]["Last_IO_Error"])
        assert access.sql(lab, "db3", "SELECT * FROM app.ledger") == []
        server.close()
        server = Server("lab", login(lab, "db3", lab.admin), 30)
        status = await server.status()
        assert status.source.applier_running and status.has_disarmed_channel
        await server.disarm_channel()
        assert (await server.status()).source is None

        await server.attach(cluster.upstream("db3", "db1"), acknowledge=False, start_applier=True)
        wait_for("the row", lambda: access.sql(lab, "db3", "SELECT * FROM app.ledger"))
        status = await server.status()
        assert (status.source.receiver, status.has_disarmed_channel) == ("running", False)
        server.close()


async def test_awkward_password_logs_in_and_replicates(lab, settings, servers):
    password = "a'b\"c\\d%e/f!g;ü€"
    access.sql(lab, "db1", f"CREATE USER odd IDENTIFIED BY {quote(password)}", "GRANT REPLICATION SLAVE ON *.* TO odd")
    (await Connection.open(Login(Address(lab.nodes["db1"].address, 3306), "odd", password), 30)).close()
    upstream = replace(settings.upstream("db2", "db1"), user="odd", password=password)
    await servers["db2"].attach(upstream, acknowledge=True, start_applier=True)
    attached = await until(servers["db2"], lambda now: now.source.receiver == "running" or now.source.receiver_error)
    assert attached.source.receiver_error == ""


async def test_idle_connections_outlive_wait_timeout_and_a_kill(lab, servers):
    access.sql(lab, "db2", "SET GLOBAL wait_timeout = 1")
    await servers["db2"].claim()
    [held] = access.sql(lab, "db2", "SELECT IS_USED_LOCK('tillerman.change') AS id")
    with access.as_admin(lab, "db2") as idle:
        listed = "SELECT ID FROM information_schema.PROCESSLIST WHERE ID = {}".format
        wait_for("an idle client to be dropped", lambda: not access.sql(lab, "db2", listed(idle.thread_id())))
    access.sql(lab, "db2", f"KILL {held['id']}")
    wait_for("the kill", lambda: not access.sql(lab, "db2", listed(held["id"])))
    await servers["db2"].status()
    assert (await servers["db2"].stop_receiver()).source.receiver == "stopped"


async def test_applier_error_shows_no_password(lab, servers):
    access.sql(lab, "db2", "SET GLOBAL read_only = 0", "SET sql_log_bin = 0", "CREATE USER twice")
    access.sql(lab, "db1", "CREATE USER twice IDENTIFIED BY 'hunter2'")
    error = (await until(servers["db2"], lambda now: now.source.applier_error)).source.applier_error
    assert "(1396)" in error
    assert "IDENTIFIED" not in error


async def test_transaction_at_the_end_of_a_long_binlog_is_found_without_decoding_the_rest(lab, servers, monkeypatch):
    stop(lab, "db1", "heartbeat")
    # Packets of each size: many to a buffer, longer than 64 KiB, and longer than a buffer.
    large = [f"INSERT INTO app.large VALUES (REPEAT('x', {size}))" for size in (70_000, 3_000_000)]
    access.sql(lab, "db1", "CREATE TABLE app.large (text LONGBLOB)", *[INSERT] * 300, *large, *[INSERT] * 300)
    known = (await servers["db1"].status()).executed
    await until(servers["db3"], lambda now: known <= now.executed)
    write_on_replica(lab, "db3", *large)
    errant = (await servers["db3"].status()).executed - known

    decoded, decode = [], binlog_events.decode
    monkeypatch.setattr(binlog_events, "decode", lambda *given: decoded.append(given) or decode(*given))
    extract = await servers["db3"].read_transactions(errant, known, "meta.heartbeat")
    assert ([one.tables for one in extract.transactions], bool(extract.gone)) == ([("app.large",)] * 2, False)
    assert len(decoded) < 20


async def test_second_read_of_a_binlog_skips_only_what_it_does_not_want(lab, servers, monkeypatch, tmp_path):
    async def write_errant():
        """After 100 of the primary's. Returns the errant set, and all that came before it."""
        access.sql(lab, "db1", *[INSERT] * 100)
        written = (await servers["db1"].status()).executed
        await until(servers["db3"], lambda now: now.has_applied(written))
        known = (await servers["db3"].status()).executed
        write_on_replica(lab, "db3", "FLUSH PRIVILEGES")
        return (await servers["db3"].status()).executed - known, known

    async def read(gtids, known, save_to=None):
        """How many it finds, and how many hundreds it goes through."""
        seen.clear()
        extract = await servers["db3"].read_transactions(gtids, known, "meta.heartbeat", save_to)
        assert not extract.gone
        return extract.count, len(seen) // 100

    stop(lab, "db1", "heartbeat")
    access.sql(lab, "db3", "FLUSH LOCAL BINARY LOGS")
    seen, gtid_of = [], binlog_events.gtid_of
    monkeypatch.setattr(binlog_events, "gtid_of", lambda raw: seen.append(raw) or gtid_of(raw))
    monkeypatch.setattr(binlog, "_WORTH_A_BOOKMARK", 0)
    (first, before_first), (second, before_second) = await write_errant(), await write_errant()
    assert [await read(second, before_second) for _ in range(2)] == [(1, 2), (1, 0)]
    assert await read(second, before_second, tmp_path / "saved.binlog") == (1, 2)
    # The last read has passed over the first of these two.
    assert [await read(first | second, before_first) for _ in range(2)] == [(2, 2), (2, 1)]

    # As if the file had been replaced: there is another transaction at that place, or none.
    for mark in binlog._bookmarks.values():
        mark.last_passed = mark.last_passed[:13] + seen[-1][13:17] + mark.last_passed[17:]
    assert await read(first, before_first) == (1, 1)
    monkeypatch.setattr(binlog_events, "offset_of", lambda _: 1 << 30)
    assert await read(first, before_first) == (1, 1)


@pytest.mark.one_database
async def test_errant_repair_leaves_a_restored_replica_at_its_position(lab, servers):
    access.sql(lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 0)")
    written = (await servers["db1"].status()).executed
    await until(servers["db3"], lambda now: now.has_applied(written))
    [before] = access.sql(lab, "db3", "STOP SLAVE", "RESET MASTER", "FLUSH PRIVILEGES", "SELECT @@gtid_slave_pos")
    errant = (await servers["db3"].status()).executed
    await servers["db3"].replace_binlog_state(errant, (await servers["db1"].status()).executed, detached=True)
    assert access.sql(lab, "db3", "SELECT @@gtid_slave_pos") == [before]
