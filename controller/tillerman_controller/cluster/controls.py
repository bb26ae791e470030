"""A person's controls: a pause, a silence, the cooldown, and errant sets that are meant."""

from dataclasses import replace
from datetime import timedelta

from tillerman_controller.model.controls import Hold, Silence
from tillerman_controller.model.events import Event, notice
from tillerman_controller.model.situation import Situation
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet

Outcome = tuple[Situation, Event]


def hold_for(s: Situation, by: str, reason: str, seconds: float) -> Hold:
    return Hold(by=by, reason=reason, until=s.snapshot.wall + timedelta(seconds=seconds))


def pause(s: Situation, by: str, reason: str, seconds: float) -> Outcome:
    hold = hold_for(s, by, reason, seconds)
    return s.storing(replace(s.state.controls, pause=hold)), notice(
        "paused", f"{by} has paused failover and repair {hold.describe()}"
    )


def resume(s: Situation, by: str) -> Outcome:
    s = s.storing(replace(s.state.controls, pause=None), replace(s.state.tenure, cancelled_by=None))
    return s, notice("resumed", f"{by} has resumed failover and repair")


def silence(s: Situation, by: str, reason: str, seconds: float, pages: bool) -> Outcome:
    entry = Silence(**vars(hold_for(s, by, reason, seconds)), pages=pages)
    what = "every alert" if pages else "the alerts, except pages,"
    return s.storing(replace(s.state.controls, silence=entry)), notice(
        "silenced", f"{by} has silenced {what} {entry.describe()}"
    )


def end_silence(s: Situation, by: str) -> Outcome:
    return s.storing(replace(s.state.controls, silence=None)), notice("silence_ended", f"{by} has ended the silence")


def clear_cooldown(s: Situation, by: str) -> Outcome:
    return s.storing(replace(s.state.controls, last_failover_at=None)), notice(
        "cooldown_cleared", f"{by} has cleared the failover cooldown"
    )


def silence_errant(s: Situation, by: str, gtids: GtidSet) -> Outcome:
    # A MariaDB GTID stands for all before it, so an earlier one would silence nothing.
    exact = [
        name
        for name in s.state.errant.sets
        if gtids.flavor != "mariadb" or s.errant(name).in_streams_of(gtids) <= gtids
    ]
    holders = [name for name in exact if gtids and gtids <= s.errant(name)]
    if not holders:
        found = "; ".join(f"{name} has {held}" for name, held in s.state.errant.sets.items()) or "there is none"
        raise Refused("errant_set_differs", f"no server has the errant set '{gtids}': {found}")
    message = f"{by} has acknowledged {gtids} on {', '.join(holders)}: no more alerts, and still no promotion"
    silenced = GtidSet.parse(s.state.errant.silenced) | gtids
    return s.storing(replace(s.state.errant, silenced=str(silenced))), notice("errant_acknowledged", message)


def review(s: Situation) -> tuple[Situation, list[Event]]:
    """End what has run out."""
    events = []
    if s.state.controls.pause and s.seconds_since(s.state.controls.pause.until) >= 0:
        s = s.storing(replace(s.state.controls, pause=None))
        events.append(notice("resumed", "the pause has run out, so failover and repair are back on"))
    if s.state.controls.silence and s.seconds_since(s.state.controls.silence.until) >= 0:
        s = s.storing(replace(s.state.controls, silence=None))
        events.append(notice("silence_ended", "the silence has run out"))
    return s, events
