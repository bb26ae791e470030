"""Matches a proxy's host and port to a server of the route, however the proxy spells the host."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection

from tillerman_core.errors import ProxyError
from tillerman_core.route import Route

_TIMEOUT = 1.0
_PATIENCE = 10.0
_MAX_HOSTS = 4096


class Spellings:
    def __init__(self) -> None:
        self._addresses: dict[str, frozenset[str]] = {}
        self._first_tried: dict[str, float] = {}

    async def learn(self, route: Route, hosts: Collection[str], again: bool = False) -> None:
        """Resolve host names, only if the proxy's spellings differ. Known names are cached, unless `again`."""
        ours = {server.host for server in route.servers.values()}
        if strange := set(hosts) - ours:
            if len(self._first_tried) > _MAX_HOSTS:
                self._addresses, self._first_tried = {}, {}
            await asyncio.gather(
                *(self._look_up(name) for name in strange | ours if again or name not in self._addresses)
            )

            # Fail, or the proxy's servers would be taken for unknown ones and replaced, which cuts their clients off.
            if (unknown := (strange | ours) - self._addresses.keys()) and not ours & set(hosts):
                raise ProxyError(f"the name {min(unknown)} cannot be looked up")

    async def _look_up(self, host: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            async with asyncio.timeout(_TIMEOUT):
                found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
            self._addresses[host] = frozenset(str(entry[4][0]) for entry in found)
        first_tried = self._first_tried.setdefault(host, time.monotonic())
        if time.monotonic() - first_tried > _PATIENCE:
            self._addresses.setdefault(host, frozenset())

    def server_at(self, route: Route, host: str, port: int) -> str | None:
        on_port = {name: server.host for name, server in route.servers.items() if server.port == port}
        alike = [name for name, ours in on_port.items() if ours.lower().rstrip(".") == host.lower().rstrip(".")]
        addresses = self._addresses.get(host, frozenset())
        alike = alike or [name for name, ours in on_port.items() if addresses & self._addresses.get(ours, frozenset())]
        # A name that resolves to several servers matches none of them.
        return alike[0] if len(alike) == 1 else None
