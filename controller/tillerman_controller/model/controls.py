"""What is stored about operators' instructions, and about what has been announced to them."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from tillerman_controller.model.operation import Record
from tillerman_core.settings.controller import LimitSettings


@dataclass(frozen=True, kw_only=True)
class Hold(Record):
    """A person's word to leave something alone."""

    by: str
    reason: str
    until: datetime

    def describe(self) -> str:
        return f"until {self.until:%Y-%m-%d %H:%M:%S} UTC" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, kw_only=True)
class Silence(Hold):
    pages: bool = False


@dataclass(frozen=True, kw_only=True)
class Controls:
    pause: Hold | None = None
    silence: Silence | None = None
    # The limits that were changed at run time, by reader group.
    limits: dict[str, LimitSettings] = field(default_factory=dict)
    # The failover cooldown starts at this time.
    last_failover_at: datetime | None = None
    # Moves away from a sick primary have a cooldown of their own. The list has when the recent ones were undone.
    last_move_at: datetime | None = None
    moves_undone_at: list[datetime] = field(default_factory=list)

    def without_cooldowns(self) -> Self:
        return replace(self, last_failover_at=None, last_move_at=None, moves_undone_at=[])


@dataclass(frozen=True, kw_only=True)
class Announced:
    # The keys of the conditions that have been announced and still hold.
    conditions: list[str] = field(default_factory=list)
    not_ready_since: datetime | None = None
    # For each floating IP, the agent that was last seen as its only holder.
    vip_holders: dict[str, str] = field(default_factory=dict)
    # The controllers by their URLs, each with the time since which it has been missing.
    controllers: dict[str, datetime | None] = field(default_factory=dict)
