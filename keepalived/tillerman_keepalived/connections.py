"""The clients that are connected through the floating IP, and telling them that it has moved."""

import contextlib
import socket
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

_ESTABLISHED = "01"
_ACK, _HOPS = 0x10, 64

Ip = IPv4Address | IPv6Address


@dataclass(frozen=True)
class Connection:
    own_ip: Ip
    own_port: int
    client_ip: Ip
    client_port: int


def established(ips: Sequence[str]) -> list[Connection]:
    """List the established TCP connections on these addresses. This reads the kernel's whole table, and is slow."""
    wanted, found = set(map(ip_address, ips)), []
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        with table.open() as lines:
            for _, own, client, state, *_ in map(str.split, lines):
                if state == _ESTABLISHED and (end := _read_end(own))[0] in wanted:
                    found.append(Connection(*end, *_read_end(client)))
    # While the table changes, the kernel may list a row twice.
    return list(dict.fromkeys(found))


def _read_end(text: str) -> tuple[Ip, int]:
    words, port = text.split(":")
    ip = ip_address(b"".join(int(words[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(words), 8)))
    return (isinstance(ip, IPv6Address) and ip.ipv4_mapped) or ip, int(port, 16)


def prompt(connections: Sequence[Connection]) -> None:
    """Send each client a stray TCP ACK, so that it learns that its connection is gone.

    A client that awaits an answer sends nothing, so it would never reach the new holder. An ACK that is out of sequence
    makes its kernel send a correct one, which the new holder answers with a reset.
    """
    for version, family in ((4, socket.AF_INET), (6, socket.AF_INET6)):
        if own := [connection for connection in connections if connection.own_ip.version == version]:
            with socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
                raw.settimeout(0.01)
                for one in own:
                    # One client that has no route must not keep the others waiting.
                    with contextlib.suppress(OSError):
                        raw.sendto(_stray_acknowledgement(one), (str(one.client_ip), 0))


def _stray_acknowledgement(connection: Connection) -> bytes:
    ends = connection.own_ip.packed + connection.client_ip.packed
    segment = struct.pack("!HHIIBBHHH", connection.own_port, connection.client_port, 0, 0, 5 << 4, _ACK, 1024, 0, 0)
    checksum = _checksum(ends + struct.pack("!HH", socket.IPPROTO_TCP, len(segment)) + segment)
    segment = segment[:16] + struct.pack("!H", checksum) + segment[18:]
    if connection.own_ip.version == 6:
        return struct.pack("!IHBB", 6 << 28, len(segment), socket.IPPROTO_TCP, _HOPS) + ends + segment
    # The kernel fills in the length, the id and the header's checksum.
    return struct.pack("!BBHHHBBH", 0x45, 0, 0, 0, 0, _HOPS, socket.IPPROTO_TCP, 0) + ends + segment


def _checksum(data: bytes) -> int:
    return -sum(word for (word,) in struct.iter_unpack("!H", data)) % 0xFFFF
