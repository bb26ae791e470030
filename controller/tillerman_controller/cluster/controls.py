"""An operator's controls: a pause, a silence, the cooldown, and acknowledged errant sets."""

from dataclasses import replace
from datetime import datetime, timedelta

from tillerman_controller.model.controls import Hold, Silence
from tillerman_controller.model.events import Event, notice
from tillerman_controller.model.situation import Situation
from tillerman_core.gtid import GtidSet
from tillerman_core.refusals import Refusal

Outcome = tuple[Situation, Event]
# In units of failure_timeout.
_UNDONE_MOVES_COUNT_FOR = 60


def hold_for(situation: Situation, by: str, reason: str, seconds: float) -> Hold:
    return Hold(by=by, reason=reason, until=situation.snapshot.wall + timedelta(seconds=seconds))


def pause(situation: Situation, by: str, reason: str, seconds: float) -> Outcome:
    hold = hold_for(situation, by, reason, seconds)
    event = notice("paused", f"{by} has paused failover and repair {hold.describe()}")
    return situation.with_parts(replace(situation.state.controls, pause=hold)), event


def resume(situation: Situation, by: str) -> Outcome:
    situation = situation.with_parts(
        replace(situation.state.controls, pause=None), replace(situation.state.tenure, cancelled_by=None)
    )
    return situation, notice("resumed", f"{by} has resumed failover and repair")


def silence(situation: Situation, by: str, reason: str, seconds: float, pages: bool) -> Outcome:
    entry = Silence(**vars(hold_for(situation, by, reason, seconds)), pages=pages)
    what = "every alert" if pages else "the alerts, except pages,"
    event = notice("silenced", f"{by} has silenced {what} {entry.describe()}")
    return situation.with_parts(replace(situation.state.controls, silence=entry)), event


def end_silence(situation: Situation, by: str) -> Outcome:
    event = notice("silence_ended", f"{by} has ended the silence")
    return situation.with_parts(replace(situation.state.controls, silence=None)), event


def clear_cooldown(situation: Situation, by: str) -> Outcome:
    event = notice("cooldown_cleared", f"{by} has cleared the failover cooldown")
    return situation.with_parts(situation.state.controls.without_cooldowns()), event


def silence_errant(situation: Situation, by: str, gtids: GtidSet) -> Outcome:
    errant = situation.state.errant
    # On MariaDB the set must name the latest errant GTID of its stream. An earlier one would silence nothing.
    exact = [
        name
        for name in errant.sets
        if gtids.flavor != "mariadb" or situation.errant(name).in_streams_of(gtids) <= gtids
    ]
    holders = [name for name in exact if gtids and gtids <= situation.errant(name)]
    if not holders:
        found = "; ".join(f"{name} has {held}" for name, held in errant.sets.items()) or "there is none"
        raise Refusal.NO_SUCH_ERRANT_SET(gtids=gtids, found=found)
    message = f"{by} has acknowledged {gtids} on {', '.join(holders)}: no more alerts, and still no promotion"
    silenced = GtidSet.parse(errant.silenced) | gtids
    return situation.with_parts(replace(errant, silenced=str(silenced))), notice("errant_acknowledged", message)


def review(situation: Situation) -> tuple[Situation, list[Event]]:
    """End a pause, a silence or a cooldown that has expired, so that a clock which steps back revives none."""
    events = []
    if situation.state.controls.pause and situation.seconds_since(situation.state.controls.pause.until) >= 0:
        situation = situation.with_parts(replace(situation.state.controls, pause=None))
        events.append(notice("resumed", "the pause has run out, so failover and repair are back on"))
    if situation.state.controls.silence and situation.seconds_since(situation.state.controls.silence.until) >= 0:
        situation = situation.with_parts(replace(situation.state.controls, silence=None))
        events.append(notice("silence_ended", "the silence has run out"))
    return _with_running_cooldowns(situation), events


def _with_running_cooldowns(situation: Situation) -> Situation:
    def running(since: datetime | None, seconds: float) -> datetime | None:
        return min(since, situation.snapshot.wall) if since and situation.seconds_since(since) < seconds else None

    stored, cooldown = situation.state.controls, situation.settings.failover_cooldown
    # Even with no cooldown, moves that keep failing have to stop for long enough that something else is tried.
    remembered = max(cooldown, _UNDONE_MOVES_COUNT_FOR * situation.settings.failure_timeout)
    controls = replace(
        stored,
        last_failover_at=running(stored.last_failover_at, cooldown),
        last_move_at=running(stored.last_move_at, cooldown),
        moves_undone_at=[since for at in stored.moves_undone_at if (since := running(at, remembered))],
    )
    return situation.with_parts(controls)
