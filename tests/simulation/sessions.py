"""The product's own dialects on a modelled server, so that its fences and its ousting of a former leader run here."""

import asyncio
import itertools
import re

from tillerman_core.observation import JournalRow, ServerError
from tillerman_mysql.dialect import Facts
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.mysql import Mysql
from tillerman_service.tasks import now

IDS = itertools.count(1000)


class Connection:
    """It knows the statements of a fence, and no others."""

    closed = False

    def __init__(self, wire):
        self.wire, self.server, self.boot, self.id = wire, wire.server, wire.server.boot, next(IDS)
        self.guard = lambda: None

    async def reach(self, to_change=False):
        await (self.wire.send if to_change else self.wire.arrive)(now() + self.wire.world.watch_timeout)
        if self.server.boot != self.boot:
            raise ServerError("closed", "the connection was closed")

    async def value(self, statement):
        await self.reach()
        shown = {"SELECT @@super_read_only": self.server.shows_read_only, "SELECT @@offline_mode": self.server.offline}
        return int(shown[statement])

    async def batch(self, *statements):
        for statement in statements:
            await self.query(statement)

    async def query(self, statement):
        await self.reach(to_change=True)
        name, _, value = statement.rpartition("SET GLOBAL ")[2].partition(" = ")
        if name == "offline_mode":
            self.server.offline = value == "1"
        elif name == "init_connect":
            self.server.offline = value.startswith("CONCAT")
        elif (name, value) == ("rpl_semi_sync_source_enabled", "0"):
            self.server.stop_waiting_for_acks()
        else:
            assert name.endswith("read_only") and value == "1", statement
            await self._close(int(seconds[1]) if (seconds := re.search(r"timeout = (\d+)", statement)) else 1)

    async def _close(self, seconds):
        until = now() + seconds
        self.server.begin_closing(self.id, until)
        while not self.server.read_only:
            if now() > until:
                raise ServerError("error", "Lock wait timeout exceeded", 1205)
            await asyncio.sleep(0.02)
            await self.reach()

    def close(self):
        pass


class Modelled:
    async def read_status(self):
        await self.connection.reach()
        return self.connection.server.status()

    async def own_user(self):
        return "tillerman"

    async def threads(self, whole_statements=False):
        await self.connection.reach()
        return self.connection.server.threads(but_for_term=self.connection.wire.term.number)

    async def kill(self, connection_id):
        await self.connection.reach(to_change=connection_id > 0)
        self.connection.server.kill(connection_id)


class ModelledMysql(Modelled, Mysql):
    pass


class ModelledMariadb(Modelled, Mariadb):
    pass


def session_on(wire):
    facts = Facts((8, 4, 2), wire.server.boot, JournalRow(0, ""), ("source", "replica"), None)
    return (ModelledMysql if wire.server.flavor == "mysql" else ModelledMariadb)(Connection(wire), facts)
