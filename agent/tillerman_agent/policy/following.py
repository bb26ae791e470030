"""The route in force: the controller's, unless the servers or a person on this host know better."""

from collections.abc import Iterator, Mapping

from tillerman_agent.policy.lag import ServerReading
from tillerman_core.observation import JournalRow
from tillerman_core.route import Route

Readings = Mapping[str, ServerReading]


def row_to_follow(
    route: Route, last_writer: str | None, followed: JournalRow | None, seen: Readings
) -> JournalRow | None:
    """The journal row of a promotion that the route has missed, or None.

    A row counts once its server is writable, and is still followed if that server then fails.
    """
    opened = [row for name, row in _rows(seen) if row.primary == name and seen[name].writable]
    newest = max(opened, key=lambda row: row.epoch, default=None)
    outdated = newest is None or any(row.epoch > newest.epoch for _, row in _rows(seen))
    candidates = [
        row for row in (followed, None if outdated else newest) if row and _is_news(route, last_writer, row, seen)
    ]
    return max(candidates, key=lambda row: row.epoch, default=None)


def _is_news(route: Route, last_writer: str | None, row: JournalRow, seen: Readings) -> bool:
    if route.mode not in ("manual", "auto") or row.primary not in route.servers:
        return False
    # Between the commit point and the opening, a route has the new epoch and not yet the new writer.
    unfinished = route.hold or not seen.get(route.writer or "", ServerReading()).writable
    return row.epoch > route.epoch or (row.epoch == route.epoch and row.primary != last_writer and unfinished)


def is_behind(route: Route, primary: str | None, seen: Readings) -> bool:
    """Whether some server's journal names another primary, in the route's epoch or a later one."""
    return route.mode in ("manual", "auto") and any(
        row.epoch >= route.epoch and row.primary != primary for _, row in _rows(seen)
    )


def _rows(seen: Readings) -> Iterator[tuple[str, JournalRow]]:
    return (
        (name, reading.reading.journal) for name, reading in seen.items() if reading.reading and reading.reading.journal
    )


def in_force(
    route: Route,
    last_writer: str | None,
    followed: JournalRow | None,
    pinned: str | None,
    cut_off: bool,
    seen: Readings,
) -> Route:
    if followed:
        # Revision 0 yields to whatever the controller publishes in that epoch.
        version = {"epoch": followed.epoch, "revision": 0} if followed.epoch > route.epoch else {}
        route = _writing_to(route, followed.primary).model_copy(update=version)
    elif cut_off and last_writer is not None and _may_lapse(route, last_writer, seen):
        route = _writing_to(route, last_writer)
    return _writing_to(route, pinned) if pinned is not None and pinned in route.servers else route


def _may_lapse(route: Route, last_writer: str, seen: Readings) -> bool:
    """Whether writes may go back to the last writer when no controller is left to end the wait.

    This puts no write at risk, because routing is not what fences a replaced primary.
    """
    waiting = route.hold or route.writer is None
    return waiting and seen.get(last_writer, ServerReading()).writable and not is_behind(route, last_writer, seen)


def _writing_to(route: Route, writer: str) -> Route:
    readers = {name: weight for name, weight in route.readers.items() if name != writer}
    return route.model_copy(update={"writer": writer, "hold": False, "cut": False, "readers": readers})
