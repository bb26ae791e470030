import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from tests.unit.clusters import cluster
from tillerman_controller.operations.cluster import Cluster, Dependencies
from tillerman_controller.store.interface import StoreError
from tillerman_core.observation import ServerError
from tillerman_mysql import binlog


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


def test_saved_transactions_leave_room_on_the_disk_for_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10_000, free=1500))
    with binlog._file(tmp_path / "small.binlog") as save:
        save(bytes(400))
    with pytest.raises(ServerError, match="nearly full"), binlog._file(tmp_path / "large.binlog") as save:
        save(bytes(600))
    assert [path.name for path in tmp_path.iterdir()] == ["small.binlog"]
