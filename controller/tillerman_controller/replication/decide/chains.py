"""Chained replicas: each follows the replica that its settings name, and the primary while that is unfit."""

from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ServerStatus


def wanted_source(s: Situation, name: str) -> str | None:
    middle, status = s.settings.servers[name].source, s.status(name)
    if middle is None or middle not in s.others or status is None or s.is_quarantined(middle) or s.is_away(middle):
        return s.state.primary
    if s.source_of(status) == middle:
        return s.state.primary if _has_failed(s, middle, name, status) else middle
    return middle if _can_take_on(s, middle, status) else s.state.primary


def is_chained(s: Situation, name: str) -> bool:
    return wanted_source(s, name) != s.state.primary


def is_in_place(s: Situation, name: str, status: ServerStatus) -> bool:
    return s.state.primary is not None and s.source_of(status) == wanted_source(s, name)


def _has_failed(s: Situation, middle: str, name: str, status: ServerStatus) -> bool:
    assert status.source is not None
    if status.source.receiver_gave_up or middle in s.state.channels.stranded or s.lacks_binlogs(middle):
        return True
    if above := s.status(middle):
        return above.source is None or bool(above.source.applier_error)
    # One that only the controller cannot reach goes on serving.
    quiet = s.snapshot.now - s.snapshot.servers[name].quiet_since >= s.settings.failure_timeout
    return s.is_down(middle) and (quiet or status.source.receiver != "running")


def _can_take_on(s: Situation, middle: str, replica: ServerStatus) -> bool:
    above = s.status(middle)
    if above is None or above.source is None or s.errant(middle) or not above.logs_updates:
        return False
    source, lag = above.source, s.lag_seconds(middle)
    replicates = source.receiver == "running" and source.applier_running and is_in_place(s, middle, above)
    keeps_up = lag is not None and lag <= s.settings.max_lag and not s.is_stuck(middle)
    has_binlogs = not s.compares_gtids or replica.has_received(above.purged)
    return replicates and keeps_up and has_binlogs and not source.filtered
