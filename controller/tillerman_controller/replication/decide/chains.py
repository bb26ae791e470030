"""Chained replicas: each replicates from the replica that its settings name, or from the primary if that is unfit."""

from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ServerStatus


def wanted_source(situation: Situation, name: str) -> str | None:
    return detour(situation, name) or _usual_source(situation, name)


def detour(situation: Situation, name: str) -> str | None:
    """The replica from which a server fetches what the primary has purged, so that it needs no copy."""
    status, primary = situation.status(name), situation.primary
    if status is None or primary is None or not (situation.compares_gtids and situation.settings.managed):
        return None
    if status.has_applied(primary.purged) or situation.is_quarantined(name):
        return None
    present = situation.source_of(status)
    is_on_its_way = present in situation.others and not situation.follows_its_own_source(name, status)
    if not (is_on_its_way or situation.lacks_binlogs(name)):
        return None
    able = [
        other
        for other, above in situation.replicas()
        if other != name
        and not (other == present and status.source and status.source.receiver_gave_up)
        and not (situation.is_quarantined(other) or situation.is_away(other) or situation.errant(other))
        and above.logs_updates
        and not (above.source and above.source.filtered)
        and above.has_applied(primary.purged)
        and situation.can_follow(name, status, above)
    ]
    return present if present in able else next(iter(able), None)


def _usual_source(situation: Situation, name: str) -> str | None:
    middle, status = situation.settings.servers[name].source, situation.status(name)
    if (
        middle is None
        or middle not in situation.others
        or status is None
        or situation.is_quarantined(middle)
        or situation.is_away(middle)
    ):
        return situation.state.primary
    if situation.source_of(status) == middle:
        return situation.state.primary if _has_failed(situation, middle, name, status) else middle
    return middle if _can_take_on(situation, middle, status) else situation.state.primary


def is_chained(situation: Situation, name: str) -> bool:
    return wanted_source(situation, name) != situation.state.primary


def is_in_place(situation: Situation, name: str, status: ServerStatus) -> bool:
    return situation.state.primary is not None and situation.source_of(status) == wanted_source(situation, name)


def _has_failed(situation: Situation, middle: str, name: str, status: ServerStatus) -> bool:
    assert status.source is not None
    if status.source.receiver_gave_up or middle in situation.state.channels.stranded or situation.lacks_binlogs(middle):
        return True
    if above := situation.status(middle):
        return above.source is None or bool(above.source.applier_error)
    # An intermediate source that only the controller cannot reach keeps its replicas.
    quiet = situation.quiet_for(name) >= situation.settings.failure_timeout
    return situation.is_down(middle) and (quiet or status.source.receiver != "running")


def _can_take_on(situation: Situation, middle: str, replica: ServerStatus) -> bool:
    above = situation.status(middle)
    if above is None or above.source is None or situation.errant(middle) or not above.logs_updates:
        return False
    source, lag = above.source, situation.lag_seconds(middle)
    replicates = source.receiver == "running" and source.applier_running and is_in_place(situation, middle, above)
    keeps_up = lag is not None and lag <= situation.settings.max_lag and not situation.is_stuck(middle)
    has_binlogs = not situation.compares_gtids or replica.has_received(above.purged)
    return replicates and keeps_up and has_binlogs and not source.filtered
