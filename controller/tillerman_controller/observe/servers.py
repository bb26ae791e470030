"""One watcher per server, so that a silent server delays no other."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tillerman_controller.decide.snapshot import Sample, Track
from tillerman_core.database import Database
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import Bell, first_of, now

HURRIED_INTERVAL = 0.02


class Observer:
    def __init__(
        self, settings: ClusterSettings, databases: Mapping[str, Database], on_change: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._databases = databases
        self._on_change = on_change
        self._bells: dict[str, Bell] = {}
        self._members_changed = Bell()
        self._updated = asyncio.Event()
        self._hurry_until = 0.0
        self.tracks: dict[str, Track] = {}

    def take_in_members(self) -> None:
        """To be called whenever `databases` has changed."""
        self.tracks = {name: self.tracks.get(name, Track()) for name in self._databases}
        self._bells = {name: self._bells.get(name, Bell()) for name in self._databases}
        self._members_changed.ring()

    async def run(self) -> None:
        while True:
            await first_of(self._members_changed.wait(), *(self._watch(name) for name in self._databases))

    def look_again(self, name: str) -> None:
        if name in self._bells:
            self._bells[name].ring()

    def hurry(self, seconds: float) -> None:
        """Look often for a while: something is happening."""
        self._hurry_until = max(self._hurry_until, now() + seconds)
        for bell in self._bells.values():
            bell.ring()

    async def refresh(self, names: Iterable[str | None]) -> None:
        """Wait for a new look at each of these. One that is known to be silent is not waited for."""
        since = now()
        wanted = [name for name in names if name in self.tracks]
        for name in wanted:
            self.look_again(name)
        while not all(_is_fresh_or_silent(self.tracks[name], since) for name in wanted):
            await self._updated.wait()

    def report(self, name: str, asked_at: float, outcome: ServerStatus | ServerError) -> None:
        """Take in an answer, or a failure, from a watcher or from an operation's own connection."""
        track = self.tracks.get(name)
        if track is None or (track.asked_at is not None and asked_at < track.asked_at):
            return
        if isinstance(outcome, ServerError):
            self.tracks[name] = track.failed(asked_at, outcome, now())
        else:
            sample = Sample(asked_at, now(), outcome)
            self.tracks[name] = track.answered(sample, longest_gap=self._settings.failure_timeout / 2)
        self._updated.set()
        self._updated = asyncio.Event()
        self._on_change()

    def forget_lost_ground(self, name: str) -> None:
        self.tracks[name] = replace(self.tracks[name], lost_ground_at=None)

    async def _watch(self, name: str) -> None:
        while database := self._databases.get(name):
            asked_at, was_failing, bell = now(), self.tracks[name].failure is not None, self._bells[name]
            try:
                self.report(name, asked_at, await database.status())
            except ServerError as error:
                self.report(name, asked_at, error)
                if not was_failing:
                    self.hurry(self._settings.failure_timeout)
            await first_of(bell.wait(), database.idle(), timeout=self._pause(name))

    def _pause(self, name: str) -> float:
        failure = self.tracks.get(name, Track()).failure
        if failure and failure.kind == "denied":
            return self._settings.failure_timeout
        return HURRIED_INTERVAL if now() < self._hurry_until else self._settings.poll_interval


def _is_fresh_or_silent(track: Track, since: float) -> bool:
    silent = track.failure is not None and track.failure.kind == "silent"
    return silent or (track.asked_at is not None and track.asked_at >= since)
