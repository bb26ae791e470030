"""A request that nobody waits for any longer leaves no error in the log."""

import asyncio
import contextlib
import logging

import pytest

from tests.support import free_port
from tillerman_controller.api.context import Context
from tillerman_controller.daemon import Controller
from tillerman_core.settings.controller import ControllerSettings

TOKEN = "s3cret-s3cret-s3cret"
HEADERS = f"HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"


@pytest.fixture
async def controller(tmp_path):
    port, nobody = free_port(), {"host": "127.0.0.1", "port": free_port()}
    settings = ControllerSettings(
        api={"listen": f"127.0.0.1:{port}", "tokens": [{"name": "dba", "role": "operator", "token": TOKEN}]},
        store={"path": tmp_path / "store.db"},
        clusters={"main": {"user": "tillerman", "password": "", "servers": {"db1": nobody}}},
    )
    running = asyncio.create_task(Controller(settings).run())
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                _, caller = await asyncio.open_connection("127.0.0.1", port)
                break
            await asyncio.sleep(0.01)
    yield running, caller
    caller.close()
    running.cancel()
    await asyncio.wait([running])


async def request_under_way():
    async with asyncio.timeout(30):
        while not (found := [task for task in asyncio.all_tasks() if "run_asgi" in repr(task.get_coro())]):
            await asyncio.sleep(0.01)
    return found[0]


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


async def test_caller_hangs_up_before_its_body_is_read(controller, caplog):
    _, caller = controller
    caller.write(f"POST /v1/clusters/main/pause {HEADERS}Content-Length: 2\r\n\r\n".encode())
    request = await request_under_way()
    caller.close()
    await request
    assert errors(caplog) == []


async def test_controller_stops_under_a_slow_request(controller, caplog, monkeypatch):
    running, caller = controller
    monkeypatch.setattr(Context, "find_leader", lambda *_: asyncio.Event().wait())
    caller.write(f"GET /v1/clusters/main {HEADERS}\r\n".encode())
    request = await request_under_way()
    running.cancel()
    await asyncio.wait([running])
    assert request.done() and errors(caplog) == []
