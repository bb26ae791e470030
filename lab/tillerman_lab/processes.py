"""Starts a lab's processes, and finds and ends them again."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from tillerman_core.errors import TillermanError
from tillerman_lab.model import Node
from tillerman_lab.network import NETNS_FOLDER, inside

Found = TypeVar("Found")


class GaveUp(TillermanError):
    """A wait ran out of time."""


def wait_for(what: str, look: Callable[[], Found | None], seconds: float = 60, pause: float = 0.05) -> Found:
    """Wait until `look` returns something true. An error from it counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        last = ""
        try:
            if found := look():
                return found
        except TillermanError as error:
            last = f": {error}"
        if time.monotonic() > deadline:
            raise GaveUp(f"gave up after {seconds:g} s waiting for {what}{last}")
        time.sleep(pause)


def spawn(pidfile: Path, command: Sequence[str | Path]) -> None:
    """Start a process that outlives its caller. Its log lies beside its pidfile."""
    with pidfile.with_suffix(".log").open("ab") as log:
        child = subprocess.Popen(
            command, cwd=pidfile.parent, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    pidfile.write_text(f"{child.pid}\n")
    # Reaped at once, a killed process does not linger as a zombie while the caller lives.
    threading.Thread(target=child.wait, daemon=True).start()


def start(node: Node, process: str, command: Sequence[str | Path]) -> None:
    wait_for(f"the last {process} to free its ports", lambda: not _is_dying(node.pidfiles[process]))
    with inside(node.netns):
        spawn(node.pidfiles[process], command)


def _is_dying(pidfile: Path) -> bool:
    """Its first thread has ended, and the others still hold its files."""
    try:
        folder = Path("/proc", str(int(pidfile.read_text())))
        return not (folder / "ns" / "net").exists() and len(list((folder / "task").iterdir())) > 1
    except (OSError, ValueError):
        return False


def pid_of(node: Node, process: str) -> int | None:
    """The pid, if that process runs. A pid that has gone to a process outside the node does not count."""
    try:
        pid = int(node.pidfiles[process].read_text())
        return pid if Path(f"/proc/{pid}/ns/net").samefile(NETNS_FOLDER / node.netns) else None
    except (OSError, ValueError):
        return None


def log_tail(node: Node, process: str, lines: int = 8) -> str:
    path = node.pidfiles[process].with_suffix(".log")
    return "\n".join(path.read_text(errors="replace").splitlines()[-lines:]) if path.exists() else ""


def pids_in(namespaces: Iterable[Path]) -> list[int]:
    wanted = {(stat.st_dev, stat.st_ino) for stat in map(Path.stat, namespaces)}
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            stat = (entry / "ns" / "net").stat()
            if (stat.st_dev, stat.st_ino) in wanted and int(entry.name) != os.getpid():
                pids.append(int(entry.name))
    return pids


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_all_in(namespaces: Sequence[Path]) -> None:
    def none_left() -> bool:
        pids = pids_in(namespaces)
        send(pids, signal.SIGKILL)
        return not pids

    wait_for("the lab's processes to end", none_left)
