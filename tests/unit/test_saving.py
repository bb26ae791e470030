import asyncio
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from tests.unit.clusters import cluster
from tillerman_controller.operations.cluster import Cluster, Dependencies
from tillerman_controller.store.interface import StoreError


async def test_save_that_fails_after_its_caller_was_cancelled_is_logged():
    begun, fail = asyncio.Event(), asyncio.Event()

    class Store:
        async def save(self, *_):
            begun.set()
            await fail.wait()
            raise StoreError("no quorum")

    led = Cluster("main", cluster().settings, cluster().topology, Dependencies(Store(), None, None, Path()))
    caller = asyncio.create_task(led.save(cluster().state))
    await begun.wait()
    caller.cancel()
    await asyncio.sleep(0)
    fail.set()
    with capture_logs() as logged, pytest.raises(asyncio.CancelledError):
        await caller
    assert [one["event"] for one in logged] == ["the last change was not stored: no quorum"]
