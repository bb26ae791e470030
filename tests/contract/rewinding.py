"""What the tests of rewinding share: a former primary, and a reading of its data that owes nothing to the product."""

from collections import Counter

from tests.contract.lone_server import HEARTBEAT
from tillerman_mysql.connection import identifier
from tillerman_mysql.server import Server


class FormerPrimary:
    """Whatever is written after `mark` is what the new primary lacks."""

    def __init__(self, lone):
        self.lone, self.sql, self.is_mysql = lone, lone.sql, lone.is_mysql
        self.server = Server("lab", lone.login, watch_timeout=10)
        self.known = self.data_at_mark = None

    def mark(self):
        self.known, self.data_at_mark = self.lone.executed(), self.data()

    def data(self):
        """The bytes of each value in each table. MariaDB's CHECKSUM TABLE wavers if a table has a virtual column."""
        columns = {}
        for table, column, data_type in self.sql(
            "SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE FROM information_schema.COLUMNS"
            " WHERE TABLE_SCHEMA = 'app' ORDER BY ORDINAL_POSITION"
        ):
            # A point holds a floating-point number's own bits, where text would round it.
            form = "ST_AsBinary(POINT({}, 0))" if data_type in ("float", "double") else "CAST({} AS BINARY)"
            columns.setdefault(identifier(table), []).append(form.format(identifier(column)))
        return {
            table: Counter(self.sql(f"SELECT {', '.join(values)} FROM app.{table}"))
            for table, values in columns.items()
        }

    def unlogged(self, *statements):
        self.sql("SET sql_log_bin = 0", *statements, "SET sql_log_bin = 1")

    def replicated(self, *statements):
        """Commit one transaction as if it had come from server 2, which is the new primary. It is to be kept."""
        before = self.lone.executed()
        if self.is_mysql:
            gtid = f"22222222-2222-2222-2222-222222222222:{before.size()}"
            self.sql(f"SET gtid_next = '{gtid}'", *statements, "SET gtid_next = AUTOMATIC")
        else:
            self.sql("SET SESSION server_id = 2", *statements, "SET SESSION server_id = 1")
        self.known |= self.lone.executed() - before

    async def plan(self):
        return await self.server.plan_rewind(self.lone.executed() - self.known, self.known, HEARTBEAT)

    async def rewind(self):
        plan = await self.plan()
        await self.server.undo_transactions(plan)
        await self.server.rewind_gtid_state(plan)
        return plan

    def assert_rewound(self):
        assert self.data() == self.data_at_mark
        assert self.lone.executed() == self.known

    def allow_root_to_write(self):
        if self.is_mysql:
            self.sql("SET GLOBAL super_read_only = 0")
