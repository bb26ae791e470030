"""Whether this host holds the floating IP, read from the interface itself."""

import asyncio
import contextlib
import socket

from pyroute2 import IPRoute

_ADDRESS_CHANGES = 0x10 | 0x100  # RTMGRP_IPV4_IFADDR and RTMGRP_IPV6_IFADDR
_TIMEOUT = 10.0


class AddressWatch:
    def __init__(self, ip: str) -> None:
        self._ip = ip
        self._changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._changes.bind((0, _ADDRESS_CHANGES))
        self._changes.setblocking(False)

    async def holds(self) -> bool:
        async with asyncio.timeout(_TIMEOUT):
            # pyroute2 cannot run on uvloop, so it gets a thread.
            return self._ip in await asyncio.to_thread(_addresses)

    async def changed(self) -> None:
        """Return when any address of this host has been added or removed."""
        # An overflow of notices is a notice too.
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_recv(self._changes, 65536)

    def close(self) -> None:
        self._changes.close()


def _addresses() -> list[str]:
    with IPRoute(groups=0) as netlink:
        return [address.get("address") for address in netlink.get_addr()]
