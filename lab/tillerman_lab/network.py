"""A lab's private network. The bridge is in a namespace too, so the host's network is left alone."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_lab.model import CLIENT_ADDRESS, SITES, Lab, both_families, netns_prefix
from tillerman_lab.programs import run

NETNS_FOLDER = Path("/run/netns")
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def switch_netns(lab: Lab) -> str:
    return f"{netns_prefix(lab.folder)}switch"


def bridge_of(lab: Lab, name: str) -> str:
    return "bridge1" if name in lab.nodes and lab.nodes[name].site == SITES[1] else "bridge0"


def namespaces(folder: Path) -> list[Path]:
    return sorted(NETNS_FOLDER.glob(f"{netns_prefix(folder)}*"))


def create(lab: Lab) -> None:
    ip, switch = lab.programs["ip"], switch_netns(lab)
    hosts = {name: (node.netns, node.address) for name, node in lab.nodes.items()}
    hosts["client"] = (lab.client_netns, CLIENT_ADDRESS)
    try:
        run(ip, "-batch", "-", stdin="".join(f"netns add {netns}\n" for netns, _ in [(switch, ""), *hosts.values()]))
    except TillermanError as error:
        raise TillermanError(f"{error}. In a container, the lab needs --privileged") from None
    ports = "".join(
        f"link add {name} type veth peer name eth0 netns {netns}\nlink set {name} master {bridge_of(lab, name)} up\n"
        for name, (netns, _) in hosts.items()
    )
    bridges = "".join(
        f"link add {bridge} up type bridge\n" for bridge in sorted({bridge_of(lab, name) for name in hosts})
    )
    run(ip, "-n", switch, "-batch", "-", stdin=bridges + ports)
    for netns, address in hosts.values():
        four, six = both_families(address)
        addresses = f"addr add {four}/24 dev eth0\n" + (
            f"addr add {six}/64 dev eth0 nodad\n" if lab.options.ipv6 else ""
        )
        run(ip, "-n", netns, "-batch", "-", stdin=f"link set lo up\n{addresses}link set eth0 up\n")


def holders(lab: Lab, ip: str | None = None) -> list[str]:
    """The proxy hosts that have the floating IP on their interface."""
    shown = {name: run(lab.programs["ip"], "-n", lab.nodes[name].netns, "addr") for name in lab.names("proxy")}
    return [name for name, addresses in shown.items() if f" {ip or lab.vip}/" in addresses]


def join(descriptor: int) -> None:
    """Move the calling thread into a network namespace."""
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise TillermanError(f"cannot enter the lab's network: {os.strerror(ctypes.get_errno())}; run as root")


@contextlib.contextmanager
def inside(netns: str) -> Iterator[None]:
    """Sockets, threads and processes that this thread starts meanwhile belong to `netns`, and stay there."""
    path = NETNS_FOLDER / netns
    if not path.exists():
        raise TillermanError("the lab's network is gone; run `tillerman lab down`, then `tillerman lab up`")
    with Path("/proc/thread-self/ns/net").open("rb") as home, path.open("rb") as target:
        join(target.fileno())
        try:
            yield
        finally:
            join(home.fileno())
