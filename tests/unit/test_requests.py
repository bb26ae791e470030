"""What a request waits for before it is judged, under virtual time."""

import asyncio
from types import SimpleNamespace

import async_solipsism
import pytest

from tests.unit.clusters import NOW, cluster, failing, primary, replica
from tillerman_controller.operations.cluster import Cluster
from tillerman_core.observation import ServerError

CHANGING = {"changing": frozenset({"db2"})}


def just_failed(kind):
    return replica("db2").failed(NOW, ServerError(kind, kind), NOW)


def looks_taken(*situations):
    """Each look finds the next situation, and then the last one for ever."""
    seen = []

    async def look_afresh():
        seen.append(situations[min(len(seen), len(situations) - 1)])

    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        runner.run(Cluster.look_when_calm(SimpleNamespace(look_afresh=look_afresh, situation=lambda: seen[-1])))
    return len(seen)


def test_server_that_a_repair_stalls_is_waited_for_but_not_for_ever():
    stalled = cluster(db2=just_failed("silent"), snapshot=CHANGING)
    assert looks_taken(*[stalled] * 40, cluster()) == 41
    assert looks_taken(*[stalled] * 500, cluster()) < 500


@pytest.mark.parametrize(
    "s",
    [
        cluster(db2=just_failed("silent")),
        cluster(db2=just_failed("refused"), snapshot=CHANGING),
        cluster(db2=failing(replica("db2"), "silent"), snapshot=CHANGING),
        cluster(db1=failing(primary()), db2=just_failed("silent"), snapshot=CHANGING),
    ],
    ids=["no repair", "dead", "long silent", "the primary is gone"],
)
def test_nothing_else_that_is_down_delays_a_request(s):
    assert looks_taken(s) == 1
