"""Keeps track of whether each server has what it would need as the primary."""

import asyncio
import math
from collections.abc import Callable, Mapping

from tillerman_controller.model.state import ClusterState
from tillerman_controller.observe.servers import Observer
from tillerman_core.database import Database
from tillerman_core.observation import ServerError
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.topology import Preparedness
from tillerman_service.tasks import now

# In units of failure_timeout.
_EVERY, _HOLDS_FOR = 10, 30


class Examiner:
    def __init__(
        self, settings: Callable[[], ClusterSettings], databases: Mapping[str, Database], observer: Observer
    ) -> None:
        self._settings = settings
        self._databases = databases
        self._observer = observer
        self._found: dict[str, tuple[float, Preparedness]] = {}
        self._examined_at = -math.inf
        self._turn = asyncio.Lock()

    def findings(self) -> dict[str, Preparedness]:
        oldest = now() - _HOLDS_FOR * self._settings().failure_timeout
        return {name: found for name, (at, found) in self._found.items() if at >= oldest}

    async def run(self, state: Callable[[], ClusterState]) -> None:
        """Examine them now and then, but never while writes wait for an operation."""
        while True:
            await asyncio.sleep(self._settings().failure_timeout)
            found = self.findings().values()
            # A warning should end soon after its cause.
            is_amiss = any(each.account_faults for each in found) or len({each.runs_heartbeat for each in found}) > 1
            is_due = is_amiss or now() - self._examined_at >= _EVERY * self._settings().failure_timeout
            if is_due and state().operation is None:
                await self.refresh(state().primary)

    async def refresh(self, primary: str | None) -> None:
        """Read the primary last, so that a change which has reached a replica is seen on the primary too."""
        if not self._settings().manages_replication:
            return
        async with self._turn:
            replicas = [name for name in self._databases if name != primary]
            found = dict(zip(replicas, await asyncio.gather(*map(self._examine, replicas)), strict=True))
            found |= {primary: await self._examine(primary)} if primary else {}
            self._examined_at = now()
            kept = {name: known for name, known in self._found.items() if name in self._databases}
            self._found = kept | {name: (self._examined_at, answer) for name, answer in found.items() if answer}

    async def _examine(self, name: str) -> Preparedness | None:
        settings, track = self._settings(), self._observer.tracks.get(name)
        if track is None or track.status is None:
            return None
        followers = [settings.upstream(other, name) for other in settings.servers if other != name]
        try:
            return await self._databases[name].preparedness(followers, settings.heartbeat_table) if followers else None
        except ServerError:
            return None  # What the watcher finds wrong with the server is reported by the watcher.
