"""One watcher per server, so that a silent server delays no other."""

import asyncio
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tillerman_controller.model.snapshot import Sample, Track
from tillerman_controller.store.interface import Deposed
from tillerman_core.database import Database
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import Receiver, ServerError, ServerStatus
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import Bell, first_of, now

HURRIED_INTERVAL = 0.02
# A large GTID set makes each look costly, and the server needs its time for the promotion.
_REST_PER_LOOK, _LONGEST_REST = 3, 0.1


class RightOfWay:
    """Shared by a controller's clusters. While one may be losing its primary, the calm ones leave out a look."""

    _LASTS = 0.6

    def __init__(self) -> None:
        self._until = 0.0

    def take(self) -> None:
        self._until = now() + self._LASTS

    def is_taken(self) -> bool:
        return now() < self._until


class Observer:
    def __init__(
        self,
        settings: ClusterSettings,
        databases: Mapping[str, Database],
        on_change: Callable[[], None],
        cluster: str,
        right_of_way: RightOfWay,
    ) -> None:
        self._phase = zlib.crc32(cluster.encode()) / 2**32
        self._right_of_way = right_of_way
        self._settings = settings
        self._databases = databases
        self._on_change = on_change
        self._bells: dict[str, Bell] = {}
        self._members_changed = Bell()
        self._updated = asyncio.Event()
        self._hurry_until = self._stand_back_until = 0.0
        self._has_stopped = False
        self.tracks: dict[str, Track] = {}
        # By server: what it has applied, though its GTID set does not list it.
        self.inherited: dict[str, GtidSet] = {}

    def take_in_members(self) -> None:
        """To be called whenever `databases` has changed."""
        self.tracks = {name: self.tracks.get(name, Track()) for name in self._databases}
        self._bells = {name: self._bells.get(name, Bell()) for name in self._databases}
        self._members_changed.ring()

    def expect_relay_log(self, name: str, marks: Iterable[str]) -> None:
        """Before the first look: how an earlier controller last saw it."""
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
        # An earlier ring would cut the first logins short, which servers count against this host.
        self._members_changed = Bell()
        try:
            while True:
                await first_of(self._members_changed.wait(), *(self._watch(name) for name in self._databases))
        finally:
            self._has_stopped = True
            self._updated.set()

    def look_again(self, name: str) -> None:
        if name in self._bells:
            self._bells[name].ring()

    def hurry(self, seconds: float) -> None:
        """Look often for a while: something is happening."""
        self._hurry_until = max(self._hurry_until, now() + seconds)
        if now() >= self._stand_back_until:
            for bell in self._bells.values():
                bell.ring()

    def stand_back(self, seconds: float) -> None:
        """Put off the looks that are due by the clock. A promotion asks for those it needs, and others slow it down."""
        slowest = max(map(hurried_pause, self.tracks.values()), default=HURRIED_INTERVAL)
        # Where looks are slow, so is the promotion. Answers that are too far apart would prove no silence.
        longest = max(seconds, self._settings.failure_timeout / 3)
        self._stand_back_until = now() + min(longest, seconds * slowest / HURRIED_INTERVAL)

    async def refresh(self, names: Iterable[str | None]) -> None:
        """Wait for a new look at each of these. One that is known to be silent is not waited for."""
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
        # The loop comes round as often as a server is asked, so the usual answer need not wake it.
        if now() < self._hurry_until or _summary(track) != _summary(self.tracks[name]):
            self._on_change()

    def forget_lost_ground(self, name: str) -> None:
        self.tracks[name] = replace(self.tracks[name], lost_ground_at=None)

    async def _watch(self, name: str) -> None:
        # Each cluster has its own place in the interval, or a fleet's looks would all come in one burst.
        share = self._phase
        while database := self._databases.get(name):
            asked_at, was_failing, bell = now(), self.tracks[name].failure is not None, self._bells[name]
            try:
                self.report(name, asked_at, await database.status())
            except ServerError as error:
                self.report(name, asked_at, error)
                if not was_failing:
                    self.hurry(self._settings.failure_timeout)
                    self._right_of_way.take()
            woken = await first_of(bell.wait(), database.idle(), timeout=self._pause(name) * share)
            # The opening may wait for a receiver to be seen connected.
            if (
                not woken
                and now() < self._stand_back_until
                and _receiver(self.tracks.get(name, Track())) != "connecting"
            ):
                woken = await first_of(bell.wait(), database.idle(), timeout=self._stand_back_until - now())
            is_calm = now() >= self._hurry_until and not self.tracks.get(name, Track()).is_being_timed
            if not woken and is_calm and self._right_of_way.is_taken():
                await first_of(bell.wait(), database.idle(), timeout=self._settings.calm_interval)
            share = 1.0

    def _pause(self, name: str) -> float:
        track = self.tracks.get(name, Track())
        if track.failure and track.failure.kind == "denied":
            return self._settings.failure_timeout
        pause = hurried_pause(track) if now() < self._hurry_until else self._settings.calm_interval
        # The look that can prove the primary's silence is taken as soon as it can.
        proof_at = track.quiet_since + self._settings.failure_timeout
        is_to_come = _receiver(track) is not None and (track.asked_at or 0.0) < proof_at
        return min(pause, max(0.0, proof_at - now()) + 0.001) if is_to_come else pause


def hurried_pause(track: Track) -> float:
    took = track.last.answered_at - track.last.asked_at if track.last and track.failure is None else 0.0
    return max(HURRIED_INTERVAL, min(_LONGEST_REST, _REST_PER_LOOK * took))


def _receiver(track: Track) -> Receiver | None:
    return track.status.source.receiver if track.status and track.status.source else None


def _summary(track: Track) -> object:
    return track.status.setup if track.status else track.failure and track.failure.kind


def _is_fresh_or_silent(track: Track, since: float) -> bool:
    silent = track.failure is not None and track.failure.kind == "silent"
    return silent or (track.asked_at is not None and track.asked_at >= since)
