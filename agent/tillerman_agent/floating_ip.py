"""Keeps keepalived told how fit this host is, and notices when the address comes or goes."""

import contextlib
from collections.abc import Callable

import structlog

from tillerman_agent.policy.fitness import Claim, Condition, next_claim
from tillerman_core.settings.agent import KeepalivedSettings
from tillerman_keepalived import track
from tillerman_keepalived.address import AddressWatch

log = structlog.get_logger()


class FloatingIp:
    def __init__(self, name: str, settings: KeepalivedSettings, on_change: Callable[[], None]) -> None:
        self.ip = settings.ip
        self.holds = False
        self._preferred = settings.preferred_holder == name
        self._track = track.TrackFile(settings.run_dir)
        self._on_change = on_change
        self._claim: Claim | None = None
        self._looked = False
        self._written: tuple[int, float] | None = None

    async def watch(self) -> None:
        with contextlib.closing(AddressWatch(self.ip)) as address:
            while True:
                holds, self._looked = await address.holds(), True
                if holds != self.holds:
                    log.info("this host holds the address" if holds else "the address has left", address=self.ip)
                    self.holds = holds
                self._on_change()
                await address.changed()

    def claim(self, condition: Condition) -> None:
        if not self._looked:
            return  # Without the holder's bonus, a restart of the agent could move the address.
        claim = next_claim(condition, self._claim)
        if self._claim is None or claim.fitness is not self._claim.fitness:
            log.info(f"fitness for the address: {claim.fitness.value}")
        self._claim = claim
        value = track.offset(claim.fitness, holds=self.holds, preferred=self._preferred)
        if self._written is None or self._written[0] != value or condition.now - self._written[1] >= 0.5:
            self._track.write(value)
            self._written = (value, condition.now)
