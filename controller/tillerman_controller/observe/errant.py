"""Reads errant transactions in the background, and saves those of a quarantined server."""

import asyncio
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from tillerman_controller.model.changes import Inspect
from tillerman_controller.model.errant import Finding
from tillerman_core.database import ErrantServer
from tillerman_core.observation import ServerError
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.transactions import Extract, summarise
from tillerman_service.tasks import BackgroundJobs

MOST_SAVED_FILES = 1000
# In units of failure_timeout.
_RETRY_AFTER, _RETRY_UNTOLD_AFTER = 5, 0.25
# A former primary often comes and goes. A read that fails while it does so is no reason to page.
_FAILURES_UNTOLD = 2


class ErrantReader:
    def __init__(
        self,
        cluster: str,
        settings: ClusterSettings,
        databases: Mapping[str, ErrantServer],
        folder: Path,
        on_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._databases = databases
        self._folder = folder / "saved" / cluster
        self._saving: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.jobs = BackgroundJobs(on_change)
        self.findings: dict[str, Finding] = {}
        self._failures: Counter[str] = Counter()

    def start(self, inspections: list[Inspect]) -> None:
        for name in {*self.findings, *self._failures} - {inspection.server for inspection in inspections}:
            self.findings.pop(name, None)  # The finding is stored by now, or is out of date.
            del self._failures[name]
        for inspection in inspections:
            self.jobs.start(inspection.server, self._keep(inspection))

    async def read(self, inspection: Inspect) -> tuple[Extract, Finding]:
        if not inspection.save:
            return await self._read(inspection, None)
        # A rebuild and the background job may save at the same time, and both would choose the same file.
        async with self._saving[inspection.server]:
            return await self._read(inspection, self._new_file(inspection))

    async def _read(self, inspection: Inspect, path: Path | None) -> tuple[Extract, Finding]:
        database = self._databases[inspection.server]
        extract = await database.read_transactions(
            inspection.gtids, inspection.known, self._settings.heartbeat_table, path
        )
        return extract, Finding(
            gtids=str(inspection.gtids),
            effect=extract.effect,
            summary=summarise(extract),
            incomplete=bool(extract.gone),
            unapplied=str(inspection.unapplied),
            saved_to=str(path) if path else None,
        )

    async def _keep(self, inspection: Inspect) -> None:
        name = inspection.server
        if name not in self._databases:
            return
        try:
            _, self.findings[name] = await self.read(inspection)
        except ServerError as error:
            self._failures[name] += 1
            if is_told := self._failures[name] > _FAILURES_UNTOLD:
                self.findings[name] = Finding(gtids=str(inspection.gtids), error=f"They could not be read: {error}")
            await asyncio.sleep((_RETRY_AFTER if is_told else _RETRY_UNTOLD_AFTER) * self._settings.failure_timeout)

    def _new_file(self, inspection: Inspect) -> Path:
        """Return an unused file name. A saved file may be the only copy of a write, so none is replaced or deleted."""
        taken = {path.name for path in self._folder.glob("*.binlog")}
        if len(taken) >= MOST_SAVED_FILES:
            raise ServerError("error", f"{self._folder} holds {MOST_SAVED_FILES} files; move some away")
        stem = f"{inspection.server}-{hashlib.sha256(str(inspection.gtids).encode()).hexdigest()[:8]}"
        names = (f"{stem}-{number}.binlog" for number in range(1, MOST_SAVED_FILES + 1))
        return self._folder / next(name for name in names if name not in taken)
