"""Things that go wrong. The product is never told of them."""

import contextlib
import signal
from collections.abc import Iterator, Sequence

from tillerman_core.errors import UsageError
from tillerman_lab import access, network, processes, sites
from tillerman_lab.model import CLIENT_ADDRESS, Lab, both_families
from tillerman_lab.programs import run

_TABLE = "table inet tillerman_lab"


def kill(lab: Lab, name: str, process: str | None = None) -> None:
    """SIGKILL one process: by default the node's main one."""
    processes.send([_pid(lab, name, process)], signal.SIGKILL)


def kill_together(lab: Lab, names: Sequence[str]) -> None:
    processes.send([_pid(lab, name, None) for name in names], signal.SIGKILL)


def shut_down(lab: Lab, name: str, process: str | None = None) -> None:
    """SIGTERM, as a service manager sends. Returns when the process has ended."""
    pid = _pid(lab, name, process)
    processes.send([pid], signal.SIGTERM)
    processes.wait_for(
        f"a process of {name} to end",
        lambda: pid not in processes.pids_in([network.NETNS_FOLDER / lab.nodes[name].netns]),
    )


def freeze(lab: Lab, name: str, process: str | None = None) -> None:
    processes.send([_pid(lab, name, process)], signal.SIGSTOP)


def thaw(lab: Lab, name: str, process: str | None = None) -> None:
    processes.send([_pid(lab, name, process)], signal.SIGCONT)


def _pid(lab: Lab, name: str, process: str | None) -> int:
    node = lab.node(name)
    process = process or next(iter(node.pidfiles))
    if process not in node.pidfiles:
        raise UsageError(f"{name} has no process {process!r}; it has {', '.join(node.pidfiles)}")
    pid = processes.pid_of(node, process)
    if pid is None:
        raise UsageError(f"the {process} of {name} is not running; start it with `tillerman lab start`")
    return pid


def cut(lab: Lab, name: str, peers: Sequence[str] = ()) -> None:
    """Drop every packet between a node and `peers`, or everyone. No connection is closed."""
    node = lab.node(name)
    others = [
        (lab.client_netns, CLIENT_ADDRESS) if peer == "client" else (lab.node(peer).netns, lab.node(peer).address)
        for peer in peers
    ]
    if not peers:
        # At the bridge, so that ARP stops too, as when a cable is pulled at the far end.
        run(lab.programs["ip"], "-n", network.switch_netns(lab), "link", "set", name, "nomaster")
        return
    # Each side drops what arrives. A drop on the way out would show the sender an error.
    _drop_from(lab, node.netns, [address for _, address in others])
    for netns, _ in others:
        _drop_from(lab, netns, [node.address])


def _drop_from(lab: Lab, netns: str, addresses: list[str]) -> None:
    four, six = (", ".join(family) for family in zip(*map(both_families, addresses), strict=True))
    drops = f"ip saddr {{ {four} }} drop; ip6 saddr {{ {six} }} drop;"
    _nft(lab, netns, f"{_TABLE} {{ chain inbound {{ type filter hook input priority 0; {drops} }}; }}")


def heal(lab: Lab) -> None:
    """Mend every link and thaw every process. What was killed stays dead until `lab start`."""
    links = "".join(f"link set {name} master {network.bridge_of(lab, name)}\n" for name in lab.nodes)
    run(lab.programs["ip"], "-n", network.switch_netns(lab), "-batch", "-", stdin=links)
    if lab.options.topology == "two-sites":
        sites.mend(lab)
    for netns in [lab.client_netns, *(node.netns for node in lab.nodes.values())]:
        _nft(lab, netns, f"add {_TABLE}\ndelete {_TABLE}")
    processes.send(processes.pids_in(network.namespaces(lab.folder)), signal.SIGCONT)


def _nft(lab: Lab, netns: str, rules: str) -> None:
    with network.inside(netns):
        run(lab.programs["nft"], "-f", "-", stdin=rules + "\n")


@contextlib.contextmanager
def lagging(lab: Lab, name: str, seconds: float = access.TIMEOUT) -> Iterator[None]:
    """Hold the applier up behind a lock, as a backup would. Both replication threads keep running."""
    with access.as_admin(lab, name, seconds) as connection:
        access.execute(connection, "FLUSH TABLES WITH READ LOCK")
        yield


def plant_errant(lab: Lab, name: str) -> None:
    """What configuration management does: it changes no data, and takes a GTID even when read-only."""
    access.sql(lab, name, "FLUSH PRIVILEGES")
