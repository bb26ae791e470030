"""The threads of SHOW PROCESSLIST, and what their states say about commits."""

from collections.abc import Iterable
from dataclasses import dataclass

SERVERS_OWN = "system user"
DISK_FULL, DISK_SLOW = "space on its disk, which is full", "its disk, which may be full or hung"
GLOBAL_LOCK = "a global read lock, such as a backup takes"
# What a commit waits for, by a substring of its thread's state. The most specific come first.
_COMMIT_OBSTACLES = {
    "disk space": DISK_FULL,
    "free space": DISK_FULL,
    "semi-sync": "a replica's acknowledgement",
    "global read lock": GLOBAL_LOCK,
    "commit lock": GLOBAL_LOCK,
    "backup lock": GLOBAL_LOCK,
    "commit": DISK_SLOW,
    "query end": DISK_SLOW,
}


@dataclass(frozen=True)
class Thread:
    id: int
    user: str
    host: str
    command: str
    state: str
    statement: str

    @property
    def is_committing(self) -> bool:
        return self.command == "Query" and any(part in self.state.lower() for part in ("commit", "semi-sync"))


def commit_obstacle_among(threads: Iterable[Thread]) -> str:
    states = "\n".join(thread.state.lower() for thread in threads if thread.command in ("Query", "Execute", "Killed"))
    return next((cause for part, cause in _COMMIT_OBSTACLES.items() if part in states), "")
