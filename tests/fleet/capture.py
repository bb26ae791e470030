"""Records what crosses a lab's network, and says which of it can be read."""

import re
import subprocess
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address

from tillerman_lab.network import inside

_FILE_HEADER, _PACKET_HEADER, _ETHERNET = 24, 16, 14
_CLIENT_HELLO = re.compile(rb"\x16\x03[\x00-\x04]..\x01", re.DOTALL)


@contextmanager
def capturing(lab, folder):
    """Yields a dict that is filled at the end: by client, server and port, what each connection has sent there."""
    sent = {}
    with ExitStack() as stack:
        for name, node in lab.nodes.items():
            command = [
                "tcpdump",
                "-i",
                "eth0",
                "-Z",
                "root",
                "-U",
                "--immediate-mode",
                "-w",
                "-",
                f"tcp and src {node.address}",
            ]
            with inside(node.netns):
                file = stack.enter_context((folder / f"{name}.pcap").open("wb"))
                process = stack.enter_context(subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE))
            stack.callback(process.terminate)
            assert b"listening on" in process.stderr.readline()
        yield sent
    names = {node.address: name for name, node in lab.nodes.items()}
    for name in lab.nodes:
        for (_, target, port), data in _connections((folder / f"{name}.pcap").read_bytes()).items():
            sent.setdefault((name, names.get(target, target), port), []).append(bytes(data))


def _connections(capture):
    """By own port, the other side's address, and its port. Only those that this host has opened meanwhile."""
    streams, opened, at = defaultdict(bytearray), set(), _FILE_HEADER
    while at + _PACKET_HEADER <= len(capture):
        length = int.from_bytes(capture[at + 8 : at + 12], "little")
        ip, at = capture[at + _PACKET_HEADER + _ETHERNET : at + _PACKET_HEADER + length], at + _PACKET_HEADER + length
        tcp = ip[(ip[0] & 15) * 4 :]
        key = int.from_bytes(tcp[:2]), str(IPv4Address(ip[16:20])), int.from_bytes(tcp[2:4])
        opened |= {key} if tcp[13] == 2 else set()
        streams[key] += tcp[(tcp[12] >> 4) * 4 :]
    return {key: data for key, data in streams.items() if key in opened and data}


def has_tls(data):
    """From its first byte, or as MySQL has it, after a request of 36 bytes."""
    return bool(_CLIENT_HELLO.match(data) or _CLIENT_HELLO.match(data, 36)) or len(data) == 36


def readable(folder, secrets):
    everything = b"".join(path.read_bytes() for path in folder.glob("*.pcap"))
    return {name for name, secret in secrets.items() if secret.encode() in everything}
