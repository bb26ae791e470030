"""The floating IP on this host's interface: whether it is here, and taking it off."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

import psutil

from tillerman_core.errors import TillermanError

_ADDRESS_CHANGES = 0x10 | 0x100  # RTMGRP_IPV4_IFADDR and RTMGRP_IPV6_IFADDR


class AddressWatch:
    def __init__(self, ips: Sequence[str]) -> None:
        self._ips = set(ips)
        self._changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._changes.bind((0, _ADDRESS_CHANGES))
        self._changes.setblocking(False)

    def holds(self) -> bool:
        present = (
            address.address.split("%")[0] for addresses in psutil.net_if_addrs().values() for address in addresses
        )
        return not self._ips.isdisjoint(present)

    async def changed(self) -> None:
        """Return when any address of this host has been added or removed."""
        # A buffer overflow also means that something has changed.
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_recv(self._changes, 65536)

    def close(self) -> None:
        self._changes.close()


async def remove(addresses: Sequence[str], interface: str) -> None:
    """Remove the addresses, each given with its prefix length. An address that is already gone is no error."""
    for address in addresses:
        await _run("ip", "address", "delete", address, "dev", interface)


async def close_sockets(ips: Sequence[str]) -> None:
    """Close the connections on these addresses, or the proxy would keep its lost clients' transactions open."""
    for ip in ips:
        await _run("ss", "--kill", "--tcp", "--numeric", "state", "established", "src", f"[{ip}]" if ":" in ip else ip)


async def _run(*command: str) -> None:
    try:
        async with asyncio.timeout(5):
            process = await asyncio.create_subprocess_exec(
                *command, stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
            )
            complaint = (await process.communicate())[1].decode(errors="replace").strip()
    except OSError as error:
        raise TillermanError(f"cannot run {command[0]}: {error}") from None
    if "not permitted" in complaint:
        raise TillermanError("the agent lacks CAP_NET_ADMIN")
