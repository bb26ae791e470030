"""MySQL 8.0, 8.4 and 9."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator

from tillerman_core.database import Upstream
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import LOCK_WAIT_TIMEOUT, ServerError, ServerStatus, Source
from tillerman_core.topology import Channel, ForeignKind
from tillerman_mysql import groups, journal
from tillerman_mysql.channel_tls import read_tls, tls_options
from tillerman_mysql.connection import Row, quote
from tillerman_mysql.dialect import (
    NO_TIMEOUT,
    OUR_COUNTERS,
    AnotherSession,
    Dialect,
    disk_syncs,
    is_full,
    is_on,
    replicated_temporary_tables,
)
from tillerman_mysql.replica_status import (
    APPLIER_ERRORS_THAT_PASS,
    NOT_FROM_THE_SOURCE,
    WRONG_PASSWORD,
    describe_error,
    is_filtered,
    read_receiver,
    source_may_yet_send,
)
from tillerman_mysql.threads import SERVERS_OWN, commit_obstacle_among

_SOURCE_CANNOT_SEND = {1236, 13114}
_AN_EARLIER_WORKER_FAILED = 3030
_CLOSE_ROUNDS = 50
# A gtid_purged of more than this many characters is cached for this many seconds.
_LARGE_SET, _LARGE_PURGED_SET_HOLDS = 10_000, 5.0
# The clone succeeded, and the server stops because it has no supervisor.
_NOBODY_RESTARTS_IT = 3707
# No such account exists, so a channel with this user fetches nothing, whoever starts it.
_DISARMED = "tillerman: source forgotten"
_LOCKED_FOR_BACKUP, _BACKUP_PAUSE = 3857, 0.5


class Mysql(Dialect):
    holders_of_global_lock = (
        "SELECT PROCESSLIST_ID AS id FROM performance_schema.metadata_locks"
        " JOIN performance_schema.threads ON THREAD_ID = OWNER_THREAD_ID"
        " WHERE OBJECT_TYPE IN ('GLOBAL', 'COMMIT') AND LOCK_TYPE = 'SHARED' AND LOCK_STATUS = 'GRANTED'"
    )
    _lists_a_channel = True
    _purged, _purged_holds_until = EMPTY, 0.0

    @property
    def _wait_count(self) -> str:
        return f"{self.source}_wait_for_{self.replica.rsplit('_', 1)[1]}_count"

    async def read_status(self) -> ServerStatus:
        # The server needs 13 ms to print a GTID set of 100,000 intervals, so ask for each only once, and if needed.
        executed = "NULL" if self._lists_a_channel else "@@global.gtid_executed"
        wants_purged = self.reads_purged and time.monotonic() >= self._purged_holds_until
        purged = "@@global.gtid_purged" if wants_purged else "NULL"
        # A transaction moves from owned to executed, so in this order none is missed.
        [owned], channels, heartbeats, [variables], semi_sync, followers, members = await self.connection.batch(
            "SELECT @@global.gtid_owned AS gtids",
            "SHOW REPLICA STATUS",
            "SELECT HEARTBEAT_INTERVAL AS period, COUNT_RECEIVED_HEARTBEATS AS count"
            " FROM performance_schema.replication_connection_configuration"
            " JOIN performance_schema.replication_connection_status USING (CHANNEL_NAME)"
            f" WHERE CHANNEL_NAME = {quote(self.channel)}",
            f"SELECT {executed} AS executed, @@server_uuid AS uuid, @@server_id AS server_id,"
            f" {purged} AS purged, @@max_connections AS max_connections, @@gtid_mode AS gtid_mode,"
            f" @@offline_mode AS offline, @@read_only AS read_only, {self.stop_lock_column},"
            " @@global.transaction_read_only AS begins_read_only,"
            " @@log_bin AS has_binlog, @@log_bin AND @@log_replica_updates AS logs_updates,"
            f" {self.semi_sync_columns('@@' + self._wait_count)}",
            # SHOW GLOBAL STATUS takes twice as long.
            "SELECT VARIABLE_NAME AS Variable_name, VARIABLE_VALUE AS Value FROM performance_schema.global_status"
            f" WHERE {OUR_COUNTERS}",
            "SHOW REPLICAS",
            groups.MEMBERS,
        )
        self._lists_a_channel = bool(channels)
        if not channels and variables["executed"] is None:
            return await self.read_status()
        if variables["purged"] is not None:
            self._purged = GtidSet.parse(variables["purged"], "mysql")
            is_large = len(variables["purged"]) > _LARGE_SET
            self._purged_holds_until = time.monotonic() + _LARGE_PURGED_SET_HOLDS if is_large else 0.0
        default = [row for row in channels if row["Channel_Name"].lower() == self.channel.lower()]
        others = [row for row in channels if row not in default and row["Channel_Name"] not in groups.OWN_CHANNELS]
        is_disarmed = bool(default) and default[0]["Source_User"] == _DISARMED
        if default and default[0]["Last_SQL_Errno"] and not is_disarmed:
            default[0].update(await self._first_workers_error())
        # A restart starts a disarmed channel's applier again, and half a transaction would then look in flight.
        is_at_rest = is_disarmed and default[0]["Replica_SQL_Running"] == "No"
        return ServerStatus(
            flavor="mysql",
            version=self.facts.version,
            origin=variables["uuid"],
            server_id=variables["server_id"],
            boot=self.facts.boot,
            encrypted=self.connection.is_encrypted,
            read_only=is_on(variables["read_only"]),
            executed=GtidSet.parse(channels[-1]["Executed_Gtid_Set"] if channels else variables["executed"], "mysql"),
            in_flight=read_owned(owned["gtids"]),
            source=_read_source(default[0], heartbeats[0]) if default and heartbeats and not is_at_rest else None,
            has_disarmed_channel=is_disarmed,
            semi_sync=self.read_semi_sync(variables, semi_sync),
            journal_epoch=self.facts.journal.epoch,
            journal_primary=self.facts.journal.primary,
            channel=self.channel,
            other_channels=tuple(map(_read_channel, others)),
            has_gtids=variables["gtid_mode"] == "ON",
            group=groups.member_of(members, variables["uuid"]),
            has_binlog=is_on(variables["has_binlog"]),
            logs_updates=is_on(variables["logs_updates"]),
            followers=tuple(row["Server_Id"] for row in followers),
            purged=self._purged,
            disk_syncs=disk_syncs(semi_sync),
            sessions_begin_read_only=is_on(variables["begins_read_only"]),
            connections_full=is_full(variables, semi_sync),
            stop_lock_holder=variables["stop_lock_holder"],
            offline=is_on(variables["offline"]),
            replicated_temporary_tables=replicated_temporary_tables(semi_sync),
        )

    async def _first_workers_error(self) -> Row:
        """SHOW REPLICA STATUS has only the last worker's number, which may just have stopped for an earlier one."""
        rows = await self.connection.query(
            "SELECT LAST_ERROR_NUMBER AS Last_SQL_Errno, LAST_ERROR_MESSAGE AS Last_SQL_Error"
            f" FROM performance_schema.replication_applier_status_by_worker WHERE CHANNEL_NAME = {quote(self.channel)}"
            f" AND LAST_ERROR_NUMBER NOT IN (0, {_AN_EARLIER_WORKER_FAILED}) ORDER BY LAST_ERROR_TIMESTAMP LIMIT 1"
        )
        return rows[0] if rows else {}

    async def shell_topology(self) -> ForeignKind | None:
        return await groups.shell_topology(self.connection)

    async def executed(self) -> GtidSet:
        return GtidSet.parse(await self.connection.value("SELECT @@global.gtid_executed"), "mysql")

    async def stop_receiver(self, may_be_silent: bool = True) -> None:
        await self.on_own_channel("STOP REPLICA IO_THREAD")

    async def stop_replication(self, *then: str) -> None:
        # With half a transaction in the relay log, STOP REPLICA waits a minute for the rest.
        # Killing the coordinator rolls that half back at once.
        idle = [
            thread.id
            for thread in await self.threads()
            if thread.user == SERVERS_OWN and "read all relay log" in thread.state
        ]
        if idle and (await self._auto_positions()).keys() - {self.channel.lower()}:
            own = await self.connection.value(
                "SELECT PROCESSLIST_ID FROM performance_schema.replication_applier_status_by_coordinator"
                f" JOIN performance_schema.threads USING (THREAD_ID) WHERE CHANNEL_NAME = {quote(self.channel)}"
            )
            idle = [thread_id for thread_id in idle if thread_id == own]
        for coordinator in idle:
            await self.kill(coordinator)
        await self.on_own_channel("STOP REPLICA", *then)

    async def disarm_channel(self) -> None:
        await self.stop_receiver()
        # While the applier runs, this keeps the relay log.
        await self.on_own_channel(f"CHANGE REPLICATION SOURCE TO SOURCE_USER = {quote(_DISARMED)}")
        await self.stop_replication()

    async def _auto_positions(self) -> dict[str, bool]:
        """For each channel that has a source: whether it replicates by GTID."""
        rows = await self.connection.query(
            "SELECT CHANNEL_NAME AS name, AUTO_POSITION AS by_gtid"
            f" FROM performance_schema.replication_connection_configuration WHERE USER != {quote(_DISARMED)}"
        )
        return {row["name"].lower(): is_on(row["by_gtid"]) for row in rows}

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> None:
        await self.connection.query(f"SELECT WAIT_FOR_EXECUTED_GTID_SET({quote(str(gtids))}, {seconds:.3f})")

    async def attach(
        self, upstream: Upstream, acknowledge: bool, start_applier: bool, history: GtidSet, was_reset: bool
    ) -> None:
        by_gtid = (await self._auto_positions()).get(self.channel.lower())
        options = (
            f"SOURCE_HOST = {quote(upstream.host)}, SOURCE_PORT = {upstream.port:d},"
            f" SOURCE_USER = {quote(upstream.user)}, SOURCE_PASSWORD = {quote(upstream.password)},"
            f" SOURCE_HEARTBEAT_PERIOD = {upstream.heartbeat_period}, GET_SOURCE_PUBLIC_KEY = 1,"
            " SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 2592000"
        )
        options += tls_options("SOURCE", upstream)
        if by_gtid:
            # With the applier left running this is quick, and the relay log is kept.
            await self.stop_receiver()
        else:
            await self.stop_replication()
            options += ", SOURCE_AUTO_POSITION = 1"
        await self.set_acknowledging(acknowledge)
        await self.run_with_password(f"CHANGE REPLICATION SOURCE TO {options} {self.own}", upstream)
        await self.on_own_channel("START REPLICA" if start_applier else "START REPLICA IO_THREAD")
        if by_gtid is None:
            # An interrupted fence leaves offline_mode on.
            await self.connection.query("SET GLOBAL offline_mode = 0")

    async def turn_semi_sync_on(self, acks: int) -> None:
        await self.connection.batch(
            f"SET GLOBAL {self.source}_timeout = {NO_TIMEOUT}",
            f"SET GLOBAL {self.source}_wait_point = {self.wait_point}",
            f"SET GLOBAL {self.source}_wait_no_{self.replica.rsplit('_', 1)[1]} = 1",
            f"SET GLOBAL {self._wait_count} = {acks:d}",
            f"SET GLOBAL {self.source}_enabled = 1",
        )

    @contextlib.asynccontextmanager
    async def holding_commits(self) -> AsyncIterator[None]:
        # A flush that waits for a long query holds up all who use that query's tables, even after it gives up.
        rows = await self.connection.query("SHOW PROCESSLIST")
        for row in rows:
            if row["Command"] in ("Query", "Execute") and row["User"] != SERVERS_OWN and row["Time"] > 1:
                raise ServerError("error", f"writes cannot be held while the statement of connection {row['Id']} runs")
        await self.connection.query("FLUSH TABLES WITH READ LOCK")
        try:
            yield
        finally:
            if not self.connection.closed:
                await self.connection.query("UNLOCK TABLES")

    async def obstacle_to_leading(self) -> str:
        # Both statements are harmless. Each asks for its lock before it fails on the missing channel or read_only.
        trials = {
            "STOP REPLICA SQL_THREAD FOR CHANNEL 'tillerman: trial'": (_LOCKED_FOR_BACKUP, "is locked for a backup"),
            "SELECT 1 FROM tillerman.journal WHERE FALSE FOR UPDATE": (LOCK_WAIT_TIMEOUT, journal.LOCKED),
        }
        for statement, (number, obstacle) in trials.items():
            try:
                await self.connection.query(statement)
            except ServerError as error:
                if error.number == number:
                    return obstacle
                if not error.answered:
                    raise
        return ""

    async def drop_relay_log(self) -> None:
        # With both threads stopped, any CHANGE REPLICATION SOURCE discards the relay log.
        await self.on_own_channel("STOP REPLICA")
        await self.on_own_channel("CHANGE REPLICATION SOURCE TO SOURCE_CONNECT_RETRY = 1")

    async def start_of(self, binlog: str) -> GtidSet:
        return GtidSet.parse(await self.first_event(binlog, "Previous_gtids"), "mysql")

    async def hosts_of(self, account: str) -> list[str]:
        rows = await self.connection.query(
            f"SELECT HOST AS host FROM information_schema.USER_ATTRIBUTES WHERE USER = {quote(account)}"
        )
        return [row["host"] for row in rows]

    async def allow_own_writes(self) -> list[str]:
        if not is_on(await self.connection.value("SELECT @@super_read_only")):
            return []
        await self.connection.query("SET GLOBAL super_read_only = 0")
        return ["SET GLOBAL super_read_only = 1"]

    async def make_writable(self) -> None:
        await self.connection.batch("SET GLOBAL offline_mode = 0", "SET GLOBAL read_only = 0")

    async def make_read_only(self) -> None:
        await self.connection.query("SET GLOBAL super_read_only = 1")

    async def fence(self, another_session: AnotherSession) -> None:
        if await self._may_have_commits_under_way():
            await self.connection.query("SET GLOBAL offline_mode = 1")
            await self.close_clients()
        # No client is left to be told that the waiting commits succeeded.
        await self.stop_waiting_for_acks()
        await self.connection.batch("SET GLOBAL super_read_only = 1", "SET GLOBAL offline_mode = 0")

    async def _may_have_commits_under_way(self) -> bool:
        """Whether commits may be under way. super_read_only reads as ON even while its SET still waits for them."""
        if not is_on(await self.connection.value("SELECT @@super_read_only")):
            return True
        return bool(commit_obstacle_among(await self.clients()) or (await self.status()).semi_sync.waiting_commits)

    async def commit_empty_transactions(self, gtids: GtidSet) -> None:
        for gtid in gtids.each_mysql_gtid():
            await self.connection.batch(f"SET gtid_next = {quote(gtid)}", "BEGIN", "COMMIT")

    async def clone_from(self, donor: Upstream, seconds: float, rate: int) -> None:
        # A backup of this server, or a long read on it, is waited out.
        gives_up_at = time.monotonic() + seconds
        while await self.obstacle_to_leading() and time.monotonic() < gives_up_at:
            await asyncio.sleep(_BACKUP_PAUSE)
        await self.stop_replication()
        await self.connection.query(f"SET SESSION lock_wait_timeout = {max(1, int(seconds))}")
        await self.connection.query(f"SET GLOBAL clone_valid_donor_list = {quote(f'{donor.host}:{donor.port}')}")
        await self.connection.query(f"SET GLOBAL clone_max_data_bandwidth = {rate:d}")
        if donor.ca:
            await self.connection.query(f"SET GLOBAL clone_ssl_ca = {quote(donor.ca)}")
        await self.allow_own_writes()
        try:
            await self.run_with_password(
                f"CLONE INSTANCE FROM {quote(donor.user)}@{quote(donor.host)}:{donor.port:d}"
                f" IDENTIFIED BY {quote(donor.password)}{' REQUIRE SSL' * bool(donor.ca)}",
                donor,
                seconds,
            )
        except ServerError as error:
            if error.number != _NOBODY_RESTARTS_IT:
                raise

    async def clone_progress(self) -> str:
        [row] = await self.connection.query(
            "SELECT SUM(DATA) AS copied, SUM(ESTIMATE) AS total FROM performance_schema.clone_progress"
        )
        return f"{int(row['copied']) >> 20} of {int(row['total']) >> 20} MiB" if row["total"] else ""

    async def close_clients(self) -> None:
        for _ in range(_CLOSE_ROUNDS):
            clients = await self.others_clients()
            for client in clients:
                await self.kill(client.id)
            # Under offline_mode, only a privileged client can have connected since. Repeat until there is none.
            if not clients or not is_on(await self.connection.value("SELECT @@offline_mode")):
                return
        raise ServerError("error", "privileged clients keep connecting, so semi-sync stays on")


def read_owned(text: str) -> GtidSet:
    """Parse `gtid_owned`, which has a thread id after each number, and no separator before the next UUID."""
    apart = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-", r",\g<0>", text)
    return GtidSet.parse(re.sub(r"#\d+", "", apart), "mysql")


def _read_channel(row: Row) -> Channel:
    return Channel(
        name=row["Channel_Name"],
        host=row["Source_Host"],
        port=row["Source_Port"],
        origin=row["Source_UUID"],
        running=(row["Replica_IO_Running"], row["Replica_SQL_Running"]) != ("No", "No"),
        fetched=GtidSet.parse(row["Retrieved_Gtid_Set"], "mysql"),
    )


def _read_source(row: Row, heartbeat: Row) -> Source:
    fetched = GtidSet.parse(row["Retrieved_Gtid_Set"], "mysql")
    return Source(
        host=row["Source_Host"],
        port=row["Source_Port"],
        user=row["Source_User"],
        origin=row["Source_UUID"],
        tls=read_tls(row, "Source"),
        receiver=read_receiver(row["Replica_IO_Running"]),
        applier_running=row["Replica_SQL_Running"] == "Yes",
        receiver_error=describe_error(row["Last_IO_Errno"], row["Last_IO_Error"]),
        receiver_gave_up=row["Last_IO_Errno"] in _SOURCE_CANNOT_SEND and not source_may_yet_send(row),
        applier_error_may_pass=row["Last_SQL_Errno"] in APPLIER_ERRORS_THAT_PASS,
        applier_error=describe_error(row["Last_SQL_Errno"], row["Last_SQL_Error"]),
        applier_state=row["Replica_SQL_Running_State"],
        fetched=fetched,
        read_to=(row["Source_Log_File"], row["Read_Source_Log_Pos"]),
        applied_to=(row["Relay_Source_Log_File"], row["Exec_Source_Log_Pos"]),
        applying_at=(row["Relay_Log_File"], row["Relay_Log_Pos"]),
        relay_log_bytes=row["Relay_Log_Space"],
        # Retrieved_Gtid_Set outlasts the applied relay log files, and begins anew when the relay log is discarded.
        relay_log_marks=fetched.first_of_each_stream(),
        password_refused=row["Last_IO_Errno"] == WRONG_PASSWORD,
        source_answered=row["Last_IO_Errno"] not in NOT_FROM_THE_SOURCE,
        progress=f"{row['Source_Log_File']}:{row['Read_Source_Log_Pos']}:{heartbeat['count']}",
        heartbeat_period=float(heartbeat["period"]),
        uses_gtids=bool(row["Auto_Position"]),
        delay=row["SQL_Delay"],
        filtered=is_filtered(row),
        lag_seconds=row["Seconds_Behind_Source"],
    )
