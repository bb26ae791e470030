"""What the agent decides with no controller to ask."""

from datetime import datetime, timedelta

import pytest

from tests.unit.clusters import cluster
from tillerman_agent.cluster import ClusterAgent
from tillerman_agent.policy import checks, following, troubles
from tillerman_agent.policy.lag import ServerReading
from tillerman_core.fitness import Fitness
from tillerman_core.observation import HeartbeatReading, JournalRow, ServerError
from tillerman_core.proxy import LiveRouting, Reader, Routing
from tillerman_core.settings.agent import AgentClusterSettings

ROUTE = cluster().state.route
NOW, BEAT = 100.0, datetime(2026, 1, 1)
DEAD = ServerReading(error=ServerError("refused", "connection refused"))


def seen(writable, journal=(1, "db1"), behind=0, read_at=NOW, waiting_since=None):
    waits = "rpl_semi_sync_source_enabled" if waiting_since else ""
    beats = {1: BEAT - timedelta(seconds=behind)}
    reading = HeartbeatReading(writable, beats, journal=JournalRow(*journal), commits_wait_under=waits)
    return ServerReading(reading, None, {1: read_at}, read_at, waiting_since)


def writer(db1, db2, followed=None, pinned=None, cut_off=False, **changes):
    route, contacts = ROUTE.model_copy(update=changes), {"db1": db1, "db2": db2}
    row = following.row_to_follow(route, "db1", followed, contacts)
    result = following.in_force(route, "db1", row, pinned, cut_off, contacts)
    assert result.writer not in result.readers or result.hold
    return "held" if result.hold else result.writer


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (writer(DEAD, seen(True, (2, "db2"))), "db2"),
        (writer(seen(True), seen(True, (2, "db2"))), "db2"),
        # Not open yet; made writable by hand; and the row of another server.
        (writer(DEAD, seen(False, (2, "db2"))), "db1"),
        (writer(DEAD, seen(True)), "db1"),
        (writer(DEAD, seen(True, (2, "db3"))), "db1"),
        (writer(seen(False, (3, "db3")), seen(True, (2, "db2"))), "db1"),
        (writer(seen(True), DEAD, followed=JournalRow(2, "db2")), "db2"),
        (writer(seen(True, (3, "db1")), DEAD, followed=JournalRow(2, "db2"), epoch=3), "db1"),
        (writer(DEAD, seen(True, (2, "db2")), epoch=2, writer=None), "db2"),
        (writer(seen(False), seen(True, (2, "db2")), epoch=2, hold=True), "db2"),
        (writer(DEAD, seen(True, (2, "db2")), mode="follow"), "db1"),
        (writer(seen(True), seen(False), hold=True), "held"),
        (writer(seen(True), seen(False), hold=True, cut_off=True), "db1"),
        (writer(seen(False), seen(False), hold=True, cut_off=True), "held"),
        (writer(seen(True), seen(False), writer=None), None),
        (writer(seen(True), seen(False), writer=None, cut_off=True), "db1"),
        (writer(seen(True), seen(False, (2, "db2")), writer=None, cut_off=True), None),
        (writer(seen(True), seen(False), hold=True, pinned="db2"), "db2"),
        (writer(seen(True), seen(False), pinned="gone"), "db1"),
    ],
)
def test_writer_in_force(chosen, expected):
    assert chosen == expected


def look(db1, db2=None):
    return troubles.Look(NOW, ROUTE, "db1", 0, {"db1": db1, "db2": db2 or seen(False), "db3": seen(False)})


@pytest.mark.parametrize(
    ("db1", "closed_for", "advice"),
    [
        (seen(True), 0, None),
        (seen(True, waiting_since=NOW - 1), 0, None),
        (seen(True, waiting_since=NOW - 4), 0, "SET GLOBAL rpl_semi_sync_source_enabled = 0 on db1"),
        (DEAD, 1, None),
        (DEAD, 4, "is unreachable, and no controller answers"),
        (seen(False), 4, "tillerman agent pin-writer main SERVER"),
        (ServerReading(error=ServerError("denied", "wrong password")), 4, None),
    ],
)
def test_pages_name_the_way_out(db1, closed_for, advice):
    pages = list(troubles.without_controller(look(db1), closed_for).values())
    assert [advice in page for page in pages] == ([True] if advice else [])


def check(path, db1=None, db2=None, fitness=Fitness.FIT, hold=False, behind=False, **query):
    routing = Routing("db1", hold, {"default": {"db2": Reader(), "db3": Reader(draining=True)}})
    known = checks.Knowledge(look(db1 or seen(True), db2), routing, behind)
    return checks.answer(path.split("/"), query, fitness, {"main": known, "new": None})[0]


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (check("host"), 200),
        (check("host", fitness=Fitness.NO_WRITER), 200),
        (check("host/writer", fitness=Fitness.NO_WRITER), 503),
        (check("host", fitness=Fitness.DRAINED), 503),
        (check("host", fitness=None), 503),
        (check("clusters/main/servers/db1/writer"), 200),
        (check("clusters/main/servers/db2/writer", db2=seen(True)), 503),
        (check("clusters/main/servers/db1/writer", hold=True), 503),
        (check("clusters/main/servers/db1/writer", behind=True), 503),
        (check("clusters/main/servers/db1/writer", db1=seen(False)), 503),
        (check("clusters/main/servers/db1/writer", db1=seen(True, read_at=NOW - 2)), 503),
        (check("clusters/main/servers/db2/reader"), 200),
        (check("clusters/main/servers/db3/reader"), 503),
        (check("clusters/main/servers/db2/reader", db2=DEAD), 503),
        (check("clusters/main/lag"), 200),
        (check("clusters/main/lag", db2=seen(False, behind=2)), 503),
        (check("clusters/main/lag", db2=seen(False, behind=2), max="3s"), 200),
        (check("clusters/main/lag", db2=seen(False, read_at=NOW - 2)), 503),
        (check("clusters/main/lag", db1=seen(True, read_at=NOW - 2)), 503),
        (check("clusters/new/lag"), 503),
        (check("clusters/main/lag", max="soon"), 400),
        (check("clusters/main/lag", limit="1s"), 400),
        (check("clusters/main/lag", group="nope"), 404),
        (check("clusters/main/servers/db9/reader"), 404),
        (check("clusters/nope/lag"), 404),
        (check(""), 404),
    ],
)
def test_http_checks(status, expected):
    assert status == expected


async def test_restart_does_not_bring_a_drained_reader_back():
    class Proxy:
        async def read(self, route):
            return LiveRouting(("db1",), {"default": ("db2",)})

        async def apply(self, route, routing):
            applied.append(routing.readers["default"]["db3"].draining)
            return []

    agent, applied = ClusterAgent("main", AgentClusterSettings(user="u", password="p"), lambda: None), []
    agent.offer(ROUTE, "boot")
    await agent.reconcile(None)
    await agent.reconcile(Proxy())
    assert applied == [True]
