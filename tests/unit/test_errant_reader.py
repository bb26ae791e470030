"""When a failure to read errant transactions is told."""

import asyncio

import pytest

from tests.unit.clusters import C, cluster
from tillerman_controller.model.changes import Inspect
from tillerman_controller.observe.errant import ErrantReader
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerError
from tillerman_core.transactions import Extract


@pytest.mark.parametrize(("failures", "error"), [(2, None), (3, "They could not be read: no answer")])
async def test_read_that_fails_is_tried_again_before_it_is_told(tmp_path, failures, error):
    class Server:
        reads = 0

        async def read_transactions(self, *_):
            self.reads += 1
            if self.reads <= failures:
                raise ServerError("timeout", "no answer")
            return Extract()

    ended = asyncio.Event()
    settings = cluster().settings.model_copy(update={"failure_timeout": 0.001})
    reader = ErrantReader("main", settings, {"db3": Server()}, tmp_path, ended.set)
    while not reader.findings:
        ended.clear()
        reader.start([Inspect("db3", GtidSet.parse(f"{C}:1"), EMPTY, EMPTY, save=True)])
        await ended.wait()
    assert reader.findings["db3"].error == error
