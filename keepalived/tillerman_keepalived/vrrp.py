"""VRRP as the agent sees it: whether keepalived speaks it here, and whether another host claims the address."""

import asyncio
import socket
import struct
from pathlib import Path

from tillerman_core.settings.agent import KeepalivedSettings

_VRRP = 112
_GROUPS = {socket.AF_INET: "224.0.0.18", socket.AF_INET6: "ff02::12"}


def unread_by_keepalived(ipv6: bool, own_inode: int = 0) -> int | None:
    """The bytes that wait in keepalived's sockets, or None if it has none. That needs no pidfile."""
    rows = [line.split() for line in Path(f"/proc/net/raw{'6' * ipv6}").read_text().splitlines()[1:]]
    queues = [int(row[4].split(":")[1], 16) for row in rows if _is_vrrp(row[1]) and int(row[9]) != own_inode]
    return max(queues, default=None)


def _is_vrrp(local_address: str) -> bool:
    """Whether a socket in /proc/net/raw is for VRRP. The protocol number stands where a port would."""
    return int(local_address.split(":")[1], 16) == _VRRP


class Adverts:
    """Listens for the other hosts. It needs CAP_NET_RAW."""

    def __init__(self, settings: KeepalivedSettings) -> None:
        family = socket.AF_INET6 if settings.is_ipv6 else socket.AF_INET
        self._settings = settings
        self._socket = socket.socket(family, socket.SOCK_RAW, _VRRP)
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, settings.interface.encode())
            group, index = socket.inet_pton(family, _GROUPS[family]), socket.if_nametoindex(settings.interface)
            if settings.is_ipv6:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, struct.pack("16sI", group, index))
            else:
                membership = struct.pack("4s4si", group, bytes(4), index)
                self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        except OSError:
            self._socket.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    async def next_claim(self) -> None:
        """Return when another host says that it holds our address."""
        while True:
            packet = await asyncio.get_running_loop().sock_recv(self._socket, 2048)
            # Only an IPv4 raw socket includes the IP header.
            advert = packet if self._settings.is_ipv6 else packet[(packet[0] & 0x0F) * 4 :]
            # Priority 0 gives the address up.
            if len(advert) >= 8 and advert[1] == self._settings.router_id and advert[2] > 0:
                return

    def close(self) -> None:
        self._socket.close()
