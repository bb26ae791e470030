"""A server that is added to a proxy at run time is reached as the others are."""

import asyncio
import socket
from contextlib import closing

import pytest

from tests.contract import proxies
from tests.contract.proxies import READERS, routing, until_seen
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import Reader
from tillerman_core.route import RouteServer
from tillerman_haproxy.configuration import connection_options
from tillerman_lab import certificates

FILES = """
defaults plain
defaults secured # server-side TLS
    default-server ssl verify required ca-file "/etc/ca.pem" inter 2s
listen inherits
    server db1 10.0.0.1:3306 disabled id 4 send-proxy-v2
    server db2 10.0.0.2:3306 disabled
backend chooses from plain
    server ssl 10.0.0.1:3306 weight 3
backend empty from plain
    default-server send-proxy
backend odd from plain
    server db1 10.0.0.1:3306 crt "${CERTIFICATE};shutdown"
"""


class WithProxyProtocol(proxies.Haproxy):
    default_server = "send-proxy"


def with_server(route, place):
    return route.model_copy(update={"servers": route.servers | {"db4": place}})


def test_options_are_those_of_the_backends_first_server():
    assert [" ".join(connection_options(FILES, backend)) for backend in ("inherits", "chooses", "empty")] == [
        "ssl verify required ca-file /etc/ca.pem send-proxy-v2",
        "",
        "send-proxy",
    ]
    for backend, complaint in (("odd", "cannot be given at run time"), ("absent", "do not have that backend")):
        with pytest.raises(ProxyError, match=complaint):
            connection_options(FILES, backend)


async def test_haproxy_sends_a_new_server_the_proxy_header(tmp_path):
    heard = asyncio.Queue()

    async def listen(reader, writer):
        with closing(writer):
            heard.put_nowait(await reader.readline())

    async with (
        proxies.started(WithProxyProtocol, tmp_path) as (program, driver, route),
        await asyncio.start_server(listen, "127.0.0.1", 0) as server,
    ):
        place = RouteServer(host="127.0.0.1", port=server.sockets[0].getsockname()[1])
        await driver.apply(with_server(route, place), routing("db4", **READERS))
        with socket.create_connection(("127.0.0.1", program.ports["write_port"])) as client:
            client.sendall(b"from the client\n")
            assert (await asyncio.wait_for(heard.get(), 30)).startswith(b"PROXY TCP4 127.0.0.1")


async def test_haproxy_gets_no_server_whose_options_cannot_be_known(tmp_path):
    async with proxies.started(proxies.Haproxy, tmp_path) as (program, driver, route):
        (tmp_path / "haproxy.cfg").unlink()
        route = with_server(route, program.new_server(4))
        await driver.apply(route, routing("db2", db3=Reader(), db4=Reader()))
        await until_seen(driver, route, ("db2",), ("db3",))
        problems = (await driver.check([route], may_change=False))["main"]
        assert ["cannot read" in one and "add `server db4" in one for one in problems] == [True, True]
        with pytest.raises(ProxyError, match="backend w lacks db4"):
            await driver.apply(route, routing("db4", db3=Reader()))


async def test_maxscale_gives_a_new_server_the_tls_and_the_proxy_protocol_of_the_others(tmp_path):
    async with proxies.started(proxies.Maxscale, tmp_path) as (program, driver, route):
        certificates.write(tmp_path, {})
        secured = {"ssl": True, "ssl_ca": str(tmp_path / "ca.pem"), "ssl_verify_peer_certificate": True}
        secured["proxy_protocol"] = True
        await program.by_hand("PATCH", "servers/db3", {"data": {"attributes": {"parameters": secured}}})
        await driver.apply(with_server(route, program.new_server(4)), routing("db1", **READERS))
        assert secured.items() <= (await program.by_hand("GET", "servers/db4"))["attributes"]["parameters"].items()
