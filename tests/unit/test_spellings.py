import asyncio
import socket

import pytest

from tests.unit.clusters import cluster
from tillerman_core.errors import ProxyError
from tillerman_mysql.spellings import Spellings

ROUTE = cluster().state.route
ADDRESSES = {"db1": "192.0.2.1", "db2": "192.0.2.2", "db3": "192.0.2.3"}


@pytest.fixture
async def names(monkeypatch):
    """What the name service knows. A test may change it."""
    known = ADDRESSES | {address: address for address in ADDRESSES.values()}

    async def look_up(host, *_, **__):
        if host not in known:
            raise socket.gaierror
        return [(0, 0, 0, "", (known[host], 0))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    return known


async def test_failed_look_up_does_not_make_a_stranger_of_a_server(names):
    spellings, address = Spellings(), names.pop("db2")
    with pytest.raises(ProxyError, match="db2 cannot be looked up"):
        await spellings.learn(ROUTE, [address])
    names["db2"] = address
    await spellings.learn(ROUTE, [address])
    names.clear()
    await spellings.learn(ROUTE, [address], again=True)
    assert spellings.server_at(ROUTE, address, 3306) == "db2"


async def test_unknown_name_beside_our_own_spelling_holds_nothing_up(names):
    spellings = Spellings()
    await spellings.learn(ROUTE, ["db1", "retired"])
    assert [spellings.server_at(ROUTE, host, 3306) for host in ("DB1.", "retired")] == ["db1", None]
