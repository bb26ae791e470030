"""The route that the agents should have."""

from tillerman_controller.decide.situation import Situation
from tillerman_core.route import LagLimits, Route, RouteServer


def publish(s: Situation, writer: str | None, hold: bool = False) -> Situation:
    """Store a route to `writer`, under a new revision if anything in it has changed."""
    old, settings = s.state.route, s.settings
    route = Route(
        cluster=s.name,
        epoch=s.state.epoch,
        revision=old.revision if old else 0,
        mode=settings.mode,
        servers={
            name: RouteServer(host=server.host, port=server.port, server_id=s.state.server_ids.get(name))
            for name, server in settings.servers.items()
        },
        writer=writer,
        hold=hold,
        readers={name: weight for name in s.others if (weight := _reader_weight(s, name)) is not None},
        limits=LagLimits(
            max_lag=settings.max_lag,
            hard_max_lag=settings.hard_max_lag,
            min_readers=settings.min_readers,
            read_from_primary=settings.read_from_primary,
        ),
        heartbeat_table=settings.heartbeat_table,
        failure_timeout=settings.failure_timeout,
    )
    if route == old:
        return s
    return s.storing(route=route.model_copy(update={"revision": route.revision + 1}))


def review(s: Situation) -> Situation:
    """A primary becomes the writer once it takes writes. Until then the route's writer stays."""
    old = s.state.route
    if s.state.primary is None:
        return s
    if s.primary and s.primary_is_open and not s.primary.read_only:
        return publish(s, s.state.primary)
    if old is None:
        return s
    return publish(s, old.writer if old.writer in s.settings.servers else None, old.hold)


def _reader_weight(s: Situation, name: str) -> int | None:
    """None cuts the server's readers off; 0 lets them finish."""
    before = s.state.route.readers.get(name) if s.state.route else None
    status = s.status(name)
    if s.is_quarantined(name) or s.is_down(name):
        return None
    if s.is_away(name) or s.lacks_binlogs(name):
        return None if before is None else 0
    if status is None or name in s.state.interrupted or name in s.snapshot.changing:
        was_writer = s.state.route is not None and s.state.route.writer == name
        return 0 if before is None and was_writer else before
    source = status.source
    if source is None or s.source_of(status) is None:
        return None if before is None else 0
    unfit = not source.applier_running or source.delay or source.filtered
    if unfit or (s.errant(name) and s.settings.errant_readers == "drain"):
        return 0
    return s.settings.servers[name].weight
