"""The line between a lab's two sites."""

import sys

from tillerman_core.errors import UsageError
from tillerman_lab import network, processes
from tillerman_lab.model import Lab
from tillerman_lab.programs import run

ROUND_TRIP_MS = 40
_ENDS = {"line0": "bridge0", "line1": "bridge1"}


def connect(lab: Lab) -> None:
    _ip(lab, "".join(f"tuntap add mode tap name {end}\nlink set {end} up txqueuelen 10000\n" for end in _ENDS))
    (lab.folder / "line").mkdir()
    command = [sys.executable, "-m", "tillerman_lab.line", *_ENDS, str(ROUND_TRIP_MS / 2 / 1000)]
    with network.inside(network.switch_netns(lab)):
        processes.spawn(lab.folder / "line" / "line.pid", command)
    mend(lab)


def mend(lab: Lab) -> None:
    _ip(lab, "".join(f"link set {end} master {bridge}\n" for end, bridge in _ENDS.items()))


def split(lab: Lab) -> None:
    if lab.options.topology != "two-sites":
        raise UsageError("this lab has one site; start one with --topology two-sites")
    _ip(lab, "link set line0 nomaster\n")


def _ip(lab: Lab, commands: str) -> None:
    run(lab.programs["ip"], "-n", network.switch_netns(lab), "-batch", "-", stdin=commands)
