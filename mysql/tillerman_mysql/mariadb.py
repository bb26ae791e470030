"""MariaDB 10.11."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tillerman_core.database import Upstream
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import LOCK_WAIT_TIMEOUT, ServerError, ServerStatus, Source
from tillerman_core.topology import Channel
from tillerman_mysql import journal, mariadb_commits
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

_SOURCE_CANNOT_SEND = 1236
_MOST_EMPTY_BINLOGS = 100


class Mariadb(Dialect):
    holders_of_global_lock = (
        "SELECT THREAD_ID AS id FROM information_schema.METADATA_LOCK_INFO"
        " WHERE LOCK_MODE REGEXP '^MDL_BACKUP_(FTWRL|WAIT_)'"
    )
    is_mariadb = True

    async def read_status(self) -> ServerStatus:
        access_mode = "transaction_read_only" if self.facts.version >= (11, 1) else "tx_read_only"
        channels, [applied], [variables], semi_sync, followers = await self.connection.batch(
            "SHOW ALL SLAVES STATUS",
            # Not the column Gtid_Slave_Pos: in spite of its name, a local write moves that.
            "SELECT @@gtid_slave_pos AS gtids",
            "SELECT @@gtid_binlog_state AS executed, @@server_id AS server_id, @@read_only AS read_only,"
            " @@max_connections AS max_connections, @@global.gtid_domain_id AS domain, @@log_bin AS has_binlog,"
            f" @@log_bin AND @@log_slave_updates AS logs_updates, {self.stop_lock_column},"
            f" @@global.{access_mode} AS begins_read_only,"
            f" {mariadb_commits.IS_OFFLINE} AS offline, {self.semi_sync_columns('1')}",
            f"SHOW GLOBAL STATUS WHERE {OUR_COUNTERS}",
            "SHOW SLAVE HOSTS",
        )
        default = [row for row in channels if row["Connection_name"].lower() == self.channel.lower()]
        position = GtidSet.parse(applied["gtids"], "mariadb")
        return ServerStatus(
            flavor="mariadb",
            version=self.facts.version,
            origin=str(variables["server_id"]),
            server_id=variables["server_id"],
            boot=self.facts.boot,
            encrypted=self.connection.is_encrypted,
            read_only=is_on(variables["read_only"]),
            offline=is_on(variables["offline"]),
            executed=GtidSet.parse(variables["executed"], "mariadb"),
            source=_read_source(default[0], position) if default else None,
            restored_at=EMPTY if default or variables["executed"] else position,
            semi_sync=self.read_semi_sync(variables, semi_sync),
            journal_epoch=self.facts.journal.epoch,
            journal_primary=self.facts.journal.primary,
            domain=str(variables["domain"]),
            channel=self.channel,
            other_channels=tuple(_read_channel(row) for row in channels if row not in default),
            has_binlog=is_on(variables["has_binlog"]),
            logs_updates=is_on(variables["logs_updates"]),
            followers=tuple(row["Server_id"] for row in followers),
            disk_syncs=disk_syncs(semi_sync),
            sessions_begin_read_only=is_on(variables["begins_read_only"]),
            connections_full=is_full(variables, semi_sync),
            stop_lock_holder=variables["stop_lock_holder"],
            replicated_temporary_tables=replicated_temporary_tables(semi_sync),
        )

    async def executed(self) -> GtidSet:
        return GtidSet.parse(await self.connection.value("SELECT @@gtid_binlog_state"), "mariadb")

    async def stop_receiver(self, may_be_silent: bool = True) -> None:
        if may_be_silent:
            await self._hang_up_on_source()
        await self.on_own_channel("STOP SLAVE IO_THREAD")

    async def _hang_up_on_source(self) -> None:
        """Kill the idle receiver. STOP SLAVE first contacts the source, which takes 2 s if the source is silent."""
        waiting = ("Slave_IO", "Waiting for master to send event")
        receivers = [thread for thread in await self.threads() if (thread.command, thread.state) == waiting]
        # The process list does not show which channel a thread belongs to.
        if len(receivers) == 1 and await self._has_no_other_receiver():
            await self.kill(receivers[0].id)
            await asyncio.sleep(0.02)

    async def _has_no_other_receiver(self) -> bool:
        rows = await self.connection.query("SHOW ALL SLAVES STATUS")
        return all(
            row["Slave_IO_Running"] == "No" for row in rows if row["Connection_name"].lower() != self.channel.lower()
        )

    async def stop_replication(self, *then: str) -> None:
        await self._hang_up_on_source()
        await self.on_own_channel("STOP SLAVE IO_THREAD", "STOP SLAVE", *then)

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> None:
        # The set is in order of number, so each domain ends up with its last entry.
        position = {gtid.split("-")[0]: gtid for gtid in str(gtids).split(",")}
        await self.connection.query(f"SELECT MASTER_GTID_WAIT({quote(','.join(position.values()))}, {seconds:.3f})")

    async def attach(
        self, upstream: Upstream, acknowledge: bool, start_applier: bool, history: GtidSet, was_reset: bool
    ) -> None:
        channels = await self.connection.query("SHOW ALL SLAVES STATUS")
        if own := [row for row in channels if row["Connection_name"].lower() == self.channel.lower()]:
            await (self.on_own_channel("STOP SLAVE") if own[0]["Slave_IO_Running"] == "No" else self.stop_replication())
        elif (status := await self.status()).restored_at and not status.executed:
            # Record the restored history, or as a primary it would take that for errant, and let a replica skip a gap.
            past = history.reached_by(status.restored_at) | status.restored_at
            await self.connection.query(f"SET GLOBAL gtid_binlog_state = {quote(str(past))}")
        elif was_reset:
            # RESET MASTER has left its old position as a replica, and the new history has used those numbers again.
            await self.connection.query("SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos")
        else:
            await self._go_on_from_its_last_write(status)
        await self.set_acknowledging(acknowledge)
        await self.run_with_password(
            f"CHANGE MASTER TO MASTER_HOST = {quote(upstream.host)}, MASTER_PORT = {upstream.port:d},"
            f" MASTER_USER = {quote(upstream.user)}, MASTER_PASSWORD = {quote(upstream.password)},"
            f" MASTER_HEARTBEAT_PERIOD = {upstream.heartbeat_period}, MASTER_CONNECT_RETRY = 1,"
            f" MASTER_USE_GTID = slave_pos{tls_options('MASTER', upstream)} {self.own}",
            upstream,
        )
        await self.on_own_channel("START SLAVE" if start_applier else "START SLAVE IO_THREAD")

    async def _go_on_from_its_last_write(self, status: ServerStatus) -> None:
        """Set gtid_slave_pos to gtid_current_pos, which includes domains that were applied but never logged."""
        [row] = await self.connection.query("SELECT @@gtid_binlog_pos AS logged, @@gtid_current_pos AS current")
        logged, current = (GtidSet.parse(row[key], "mariadb") for key in ("logged", "current"))
        if status.logs_updates and not logged.of_origins([status.origin]) <= current:
            raise ServerError(
                "error",
                f"its gtid_slave_pos is ahead of its own last write, {logged}, as after RESET MASTER. "
                "It would skip transactions, so rebuild it",
            )
        await self.connection.query("SET GLOBAL gtid_slave_pos = @@gtid_current_pos")

    async def turn_semi_sync_on(self, acks: int) -> None:
        if acks != 1:
            raise ServerError("error", "MariaDB can wait for one replica only; set acks = 1")
        await self.connection.batch(
            f"SET GLOBAL {self.source}_timeout = {NO_TIMEOUT}",
            f"SET GLOBAL {self.source}_wait_point = {self.wait_point}",
            f"SET GLOBAL {self.source}_wait_no_slave = 1",
            f"SET GLOBAL {self.source}_enabled = 1",
        )

    @contextlib.asynccontextmanager
    async def holding_commits(self) -> AsyncIterator[None]:
        await self.connection.query("BACKUP STAGE START")
        try:
            await self.connection.query("BACKUP STAGE BLOCK_COMMIT")
            yield
        finally:
            if not self.connection.closed:
                await self.connection.query("BACKUP STAGE END")

    async def obstacle_to_leading(self) -> str:
        if await self.is_binlog_closed():
            return "has stopped writing its binlog; restart it"
        try:
            # No server has the id 0.
            await self.run_unlogged(
                "SET lock_wait_timeout = 0",
                "BEGIN",
                "REPLACE INTO tillerman.barrier VALUES (0, 0, UTC_TIMESTAMP(6))",
                "DELETE FROM tillerman.barrier WHERE server_id = 0 AND slot = 0",
                "COMMIT",
                afterwards=["SET lock_wait_timeout = 1"],
            )
        except ServerError as error:
            if not error.answered:
                raise
            if error.number not in journal.NO_SUCH_TABLE:
                return journal.LOCKED if error.number == LOCK_WAIT_TIMEOUT else f"takes no write: {error}"
        return ""

    async def purged(self) -> GtidSet:
        """The GTIDs that are in no binlog here, including those from a backup, which the first binlog omits."""
        files = [row["Log_name"] for row in await self.connection.query("SHOW BINARY LOGS")]
        if listed := await self.start_of(files[0]):
            return listed
        replicated = await self.connection.value("SELECT @@gtid_slave_pos")
        for file in files[:_MOST_EMPTY_BINLOGS] if replicated else ():
            if first := await self.first_event(file, "Gtid", within=6):
                domain, server, number = next(word for word in first.split() if word.count("-") == 2).split("-")
                return GtidSet.parse(f"{domain}-{server}-{int(number) - 1}", "mariadb")
        return GtidSet.parse(replicated, "mariadb")

    async def replication_threads(self) -> frozenset[str]:
        """The ids of the replication threads. Discarding the relay log needs both stopped, so it changes them."""
        own = [thread for thread in await self.threads() if thread.command in ("Slave_IO", "Slave_SQL")]
        return frozenset(f"thread {thread.id}" for thread in own)

    async def drop_relay_log(self) -> None:
        await self.stop_replication()
        # Only RESET SLAVE also rewinds Gtid_IO_Pos. It clears the delay, so that is set again.
        if source := (await self.status()).source:
            await self.connection.batch(
                f"RESET SLAVE {self.own}", f"CHANGE MASTER TO MASTER_DELAY = {source.delay:d} {self.own}"
            )

    async def start_of(self, binlog: str) -> GtidSet:
        return GtidSet.parse((await self.first_event(binlog, "Gtid_list")).strip("[]"), "mariadb")

    async def hosts_of(self, account: str) -> list[str]:
        rows = await self.connection.query(f"SELECT Host AS host FROM mysql.user WHERE User = {quote(account)}")
        return [row["host"] for row in rows]

    async def allow_own_writes(self) -> list[str]:
        return []  # READ_ONLY ADMIN already writes through `read_only`.

    async def make_writable(self) -> None:
        await self.connection.batch(mariadb_commits.GO_ONLINE, "SET GLOBAL read_only = 0")

    async def make_read_only(self) -> None:
        # MariaDB has no super_read_only, so close the clients that could write in spite of read_only.
        _, rows, [own] = await self.connection.batch(
            "SET GLOBAL read_only = 1",
            "SELECT GRANTEE AS account FROM information_schema.USER_PRIVILEGES"
            " WHERE PRIVILEGE_TYPE = 'READ_ONLY ADMIN'",
            "SELECT SUBSTRING_INDEX(USER(), '@', 1) AS user",
        )
        privileged = {row["account"].rsplit("@", 1)[0][1:-1] for row in rows} - {own["user"]}
        await mariadb_commits.close_in_order(self, lambda client: client.user in privileged)

    async def fence(self, another_session: AnotherSession) -> None:
        status = await self.status()
        if status.read_only and not status.semi_sync.waiting_commits:
            await self.stop_waiting_for_acks()
        else:
            async with another_session() as killer:
                await mariadb_commits.fence(self, killer)
        await self.connection.query(mariadb_commits.GO_ONLINE)

    async def close_clients(self) -> None:
        doomed = {client.id for client in await self.others_clients()}
        await mariadb_commits.close_in_order(self, lambda client: client.id in doomed)

    async def replace_binlog_state(self, gtids: GtidSet, primary: GtidSet, detached: bool, was_reset: bool) -> None:
        await self.stop_replication()
        executed = await self.executed()
        if not executed.in_streams_of(gtids) <= gtids | primary:
            raise ServerError("error", f"the errant set has changed to {executed - primary}")
        # A server that was restored from a backup has applied more than it has logged, and must not apply that again.
        # The position of one that was reset as the primary is from a history that has ended.
        has_position = (await self.status()).source or not (executed - gtids or was_reset)
        applied = GtidSet.parse(
            await self.connection.value("SELECT @@gtid_slave_pos") if has_position else "", "mariadb"
        )
        kept = ((executed | applied) - gtids) | primary.in_streams_of(gtids)
        await self.connection.batch("RESET MASTER", f"SET GLOBAL gtid_binlog_state = {quote(str(kept))}")
        if detached:
            await self.connection.query("SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos")
        else:
            await self.on_own_channel("START SLAVE")


def _read_channel(row: Row) -> Channel:
    return Channel(
        name=row["Connection_name"],
        host=row["Master_Host"],
        port=row["Master_Port"],
        origin=str(row["Master_Server_Id"] or ""),
        running=(row["Slave_IO_Running"], row["Slave_SQL_Running"]) != ("No", "No"),
        fetched=GtidSet.parse(row["Gtid_IO_Pos"], "mariadb"),
    )


def _read_source(row: Row, applied: GtidSet) -> Source:
    return Source(
        host=row["Master_Host"],
        port=row["Master_Port"],
        user=row["Master_User"],
        origin=str(row["Master_Server_Id"]),
        tls=read_tls(row, "Master"),
        receiver=read_receiver(row["Slave_IO_Running"]),
        applier_running=row["Slave_SQL_Running"] == "Yes",
        receiver_error=describe_error(row["Last_IO_Errno"], row["Last_IO_Error"]),
        receiver_gave_up=row["Last_IO_Errno"] == _SOURCE_CANNOT_SEND and not source_may_yet_send(row),
        applier_error_may_pass=row["Last_SQL_Errno"] in APPLIER_ERRORS_THAT_PASS,
        applier_error=describe_error(row["Last_SQL_Errno"], row["Last_SQL_Error"]),
        applier_state=row["Slave_SQL_Running_State"] or "",
        fetched=GtidSet.parse(row["Gtid_IO_Pos"], "mariadb") | applied,
        progress=f"{row['Master_Log_File']}:{row['Read_Master_Log_Pos']}:{row['Slave_received_heartbeats']}",
        applied=applied,
        read_to=(row["Master_Log_File"], row["Read_Master_Log_Pos"]),
        applied_to=(row["Relay_Master_Log_File"], row["Exec_Master_Log_Pos"]),
        applying_at=(row["Relay_Log_File"], row["Relay_Log_Pos"]),
        relay_log_bytes=row["Relay_Log_Space"],
        password_refused=row["Last_IO_Errno"] == WRONG_PASSWORD,
        source_answered=row["Last_IO_Errno"] not in NOT_FROM_THE_SOURCE,
        heartbeat_period=float(row["Slave_heartbeat_period"]),
        uses_gtids=row["Using_Gtid"] == "Slave_Pos",
        by_file_position=row["Using_Gtid"] == "No",
        delay=row["SQL_Delay"],
        filtered=is_filtered(row),
        lag_seconds=row["Seconds_Behind_Master"],
    )
