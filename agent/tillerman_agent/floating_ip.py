"""Keeps keepalived told how fit this host is, notices when the address comes or goes, and covers for keepalived."""

import asyncio
import contextlib
import os
from collections.abc import Callable

import structlog

from tillerman_core.errors import TillermanError
from tillerman_core.fitness import Fitness
from tillerman_core.settings.agent import KeepalivedSettings
from tillerman_keepalived import address, connections, track, vrrp
from tillerman_service.tasks import WakeUp, first_of, now

log = structlog.get_logger()

# How long a host bids for the address after someone has asked for that.
CALL_FOR = 10.0
_LOOK_EVERY = 0.25
# A reload closes keepalived's sockets for a moment, and at boot it may start after the agent.
_ALERT_AFTER, _ALERT_AT_START_AFTER = 2.0, 20.0
_FROZEN_AFTER = _SETTLED_AFTER = 1.0
# Pauses before each prompt. The first lets the new holder announce itself; a client's kernel answers once per 0.5 s.
_PROMPT_AFTER = (0.03, 0.55, 1.0)


class FloatingIp:
    def __init__(self, name: str, settings: KeepalivedSettings, on_change: Callable[[], None]) -> None:
        self.ips = settings.ips
        self.preferred = settings.preferred_holder == name
        self._settings = settings
        self._track = track.TrackFile(settings.run_dir)
        self._on_change = on_change
        self._address = address.AddressWatch(self.ips)
        self.holds = self._address.holds()
        self._written: tuple[int, float] | None = None
        self._call = ("", -CALL_FOR)
        self._alert_at = now() + _ALERT_AT_START_AFTER
        self._drained_queue_at = now()
        self._cannot_yield = ""
        self._left = WakeUp()
        self._moved_at = -_SETTLED_AFTER

    async def run(self) -> None:
        with contextlib.closing(self._address):
            await first_of(self._watch_address(), self._watch_keepalived(), self._see_clients_off())

    async def _watch_address(self) -> None:
        while True:
            await self._address.changed()
            if (holds := self._address.holds()) != self.holds:
                log.info("this host holds the address" if holds else "the address has left", address=self.ips[0])
                self.holds, self._moved_at = holds, now()
                self._call = self._call if holds else ("", -CALL_FOR)
                self._on_change()
                if self._written and not holds:
                    self._left.wake()

    async def _see_clients_off(self) -> None:
        await self._left.wait()
        while True:
            # If the address leaves again meanwhile, start over, so that the newly stranded clients do not wait.
            await first_of(self._end_stranded_connections(), self._left.wait())

    async def _end_stranded_connections(self) -> None:
        try:
            await self._close_and_prompt()
        except OSError as error:
            log.warning(f"the clients that the address left behind are not told, so they may hang: {error}")
        await asyncio.Event().wait()

    async def _close_and_prompt(self) -> None:
        """Close the proxy's sockets, then prompt the clients, so no statement runs after its client's error."""
        last_at = now()
        stranded = await asyncio.to_thread(connections.established, self.ips)
        if self.holds or not stranded:
            return
        try:
            await address.close_sockets(self.ips)
            log.info(f"ended {len(stranded)} connection(s) that the address left behind")
        except TillermanError as error:
            log.warning(f"the proxy keeps the connections that the address left behind, and their locks: {error}")
        for pause in _PROMPT_AFTER:
            await asyncio.sleep(pause - (now() - last_at))
            await asyncio.to_thread(connections.prompt, stranded)
            last_at = now()

    async def _watch_keepalived(self) -> None:
        while True:
            if not self._keepalived_works() and self.holds and self._written:
                try:
                    await self._yield_to_a_peer()
                except (OSError, TillermanError) as error:
                    self._cannot_yield = f" The agent cannot remove the address ({error}), so two hosts may hold it."
            await asyncio.sleep(_LOOK_EVERY)

    def _keepalived_works(self, own_inode: int = 0) -> bool:
        unread = vrrp.unread_by_keepalived(self._settings.is_ipv6, own_inode)
        if not unread:
            self._drained_queue_at = now()
        works = unread is not None and now() - self._drained_queue_at < _FROZEN_AFTER
        if works:
            self._alert_at, self._cannot_yield = now() + _ALERT_AFTER, ""
        return works

    async def _yield_to_a_peer(self) -> None:
        """Remove the address that a dead keepalived left, but only once another host has it: all may be dead."""
        with contextlib.closing(vrrp.Adverts(self._settings)) as adverts:
            own_inode = os.fstat(adverts.fileno()).st_ino
            while self.holds and not self._keepalived_works(own_inode):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_EVERY):
                        await adverts.next_claim()
                    if not self._keepalived_works(own_inode):
                        log.warning("keepalived does not work, and another host has the address, so it is removed here")
                        await address.remove(self._settings.address, self._settings.interface)
                        return

    def problems(self) -> dict[str, str]:
        if now() < self._alert_at:
            return {}
        effect = "holds the address until another host takes it" if self.holds else "cannot take the address"
        return {"keepalived_down": f"keepalived is not running, so this host {effect}; restart it.{self._cannot_yield}"}

    def call(self, by: str) -> None:
        self._call = (by, now())

    @property
    def called_by(self) -> str | None:
        return self._call[0] if now() - self._call[1] < CALL_FOR else None

    def claim(self, fitness: Fitness, new_epoch: bool) -> None:
        calling = self.preferred or self.called_by is not None
        # A calling host delays its holder's bonus: a tie with the old holder's last advert would leave no holder.
        is_settled = not calling or fitness is not Fitness.FIT or now() - self._moved_at > _SETTLED_AFTER
        self._write(track.offset(fitness, holds=self.holds and is_settled, calling=calling, new_epoch=new_epoch))

    def keep_last_claim(self) -> None:
        """Write the last claim again in observe mode, or keepalived would conclude that the agent has died."""
        if self._written:
            self._write(self._written[0])

    def _write(self, value: int) -> None:
        if self._written is None or self._written[0] != value or now() - self._written[1] >= 0.5:
            self._track.write(value)
            self._written = (value, now())
