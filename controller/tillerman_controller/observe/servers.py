"""One watcher per server, so that a silent server delays no other."""

import asyncio
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tillerman_controller.model.snapshot import Sample, Track
from tillerman_controller.observe.pace import FailureElsewhere, Pace
from tillerman_controller.store.interface import Deposed
from tillerman_core.database import WatchedServer
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import WakeUp, first_of, now


class Observer:
    def __init__(
        self,
        settings: ClusterSettings,
        databases: Mapping[str, WatchedServer],
        on_change: Callable[[], None],
        cluster: str,
        failure_elsewhere: FailureElsewhere,
    ) -> None:
        self._phase = zlib.crc32(cluster.encode()) / 2**32
        self._failure_elsewhere = failure_elsewhere
        self._settings = settings
        self._databases = databases
        self._on_change = on_change
        self._wake_ups: dict[str, WakeUp] = {}
        self._members_changed = WakeUp()
        self._updated = asyncio.Event()
        self._pace = Pace(settings)
        self._has_stopped = False
        self.tracks: dict[str, Track] = {}
        # By server: the transactions that it has applied, but that its GTID set does not list.
        self.inherited: dict[str, GtidSet] = {}

    def take_in_members(self) -> None:
        """Update the watchers. Call this whenever `databases` has changed."""
        self.tracks = {name: self.tracks.get(name, Track()) for name in self._databases}
        self._wake_ups = {name: self._wake_ups.get(name, WakeUp()) for name in self._databases}
        self._members_changed.wake()

    def expect_relay_log(self, name: str, marks: Iterable[str]) -> None:
        """Set the relay log marks that an earlier controller stored, unless the server has already answered."""
        if name in self.tracks and self.tracks[name].last is None:
            self.tracks[name] = replace(self.tracks[name], relay_log_marks=frozenset(marks))

    def completed(self, name: str, status: ServerStatus) -> ServerStatus:
        inherited = self.inherited.get(name)
        return (
            status
            if inherited is None or inherited <= status.executed
            else replace(status, executed=status.executed | inherited)
        )

    async def run(self) -> None:
        # Drop any earlier wake-up, which would abort the first logins. Servers count aborted logins against this host.
        self._members_changed = WakeUp()
        try:
            while True:
                await first_of(self._members_changed.wait(), *(self._watch(name) for name in self._databases))
        finally:
            self._has_stopped = True
            self._updated.set()

    def look_again(self, name: str) -> None:
        if name in self._wake_ups:
            self._wake_ups[name].wake()

    def look_often(self, seconds: float) -> None:
        self._pace.quicken(seconds)
        if not self._pace.put_off_for:
            for wake_up in self._wake_ups.values():
                wake_up.wake()

    def put_off_routine_looks(self, seconds: float) -> None:
        self._pace.put_off(seconds, self.tracks.values())

    async def refresh(self, names: Iterable[str | None]) -> None:
        """Wait for a new poll of each of these servers, except those that are known to be silent."""
        since = now()
        wanted = [name for name in names if name in self.tracks]
        for name in wanted:
            self.look_again(name)
        while not all(_is_fresh_or_silent(self.tracks[name], since) for name in wanted):
            if self._has_stopped:
                raise Deposed("this controller has stopped leading the cluster; try again")
            await self._updated.wait()

    def report(self, name: str, asked_at: float, outcome: ServerStatus | ServerError) -> None:
        """Take in an answer, or a failure, from a watcher or from an operation's own connection."""
        track = self.tracks.get(name)
        if track is None or (track.asked_at is not None and asked_at < track.asked_at):
            return
        if isinstance(outcome, ServerError):
            self.tracks[name] = track.failed(asked_at, outcome, now())
        else:
            sample = Sample(asked_at, now(), self.completed(name, outcome))
            self.tracks[name] = track.answered(sample, longest_gap=self._settings.failure_timeout / 2)
        self._updated.set()
        self._updated = asyncio.Event()
        # The loop runs as often as a server is polled, so a routine answer need not wake it.
        if self._pace.is_quick or _summary(track) != _summary(self.tracks[name]):
            self._on_change()

    def forget_lost_ground(self, name: str) -> None:
        self.tracks[name] = replace(self.tracks[name], lost_ground_at=None)

    async def _watch(self, name: str) -> None:
        # Each cluster starts at its own offset in the interval, so that the polls of many clusters do not come at once.
        share = self._phase
        while database := self._databases.get(name):
            asked_at, was_failing, wake_up = now(), self.tracks[name].failure is not None, self._wake_ups[name]
            try:
                self.report(name, asked_at, await database.status())
            except ServerError as error:
                self.report(name, asked_at, error)
                if not was_failing:
                    self.look_often(self._settings.failure_timeout)
                    self._failure_elsewhere.note()
            await self._until_the_next_look(name, database, wake_up, share)
            share = 1.0

    async def _until_the_next_look(self, name: str, database: WatchedServer, wake_up: WakeUp, share: float) -> None:
        """Wait until the next poll is due. A wake-up or a closed connection ends the wait early."""

        async def is_woken_within(seconds: float) -> bool:
            return await first_of(wake_up.wait(), database.idle(), timeout=seconds)

        if await is_woken_within(self._pace.pause_after(self.tracks.get(name, Track())) * share):
            return
        # Opening the new primary may wait for this receiver to be seen connected, so its poll is not postponed.
        is_put_off = self._pace.put_off_for and self.tracks.get(name, Track()).receiver != "connecting"
        if is_put_off and await is_woken_within(self._pace.put_off_for):
            return
        is_calm = not (self._pace.is_quick or self.tracks.get(name, Track()).is_being_timed)
        if is_calm and self._failure_elsewhere.is_recent():
            await is_woken_within(self._settings.calm_interval)


def _summary(track: Track) -> object:
    return track.status.setup if track.status else track.failure and track.failure.kind


def _is_fresh_or_silent(track: Track, since: float) -> bool:
    silent = track.failure is not None and track.failure.kind == "silent"
    return silent or (track.asked_at is not None and track.asked_at >= since)
