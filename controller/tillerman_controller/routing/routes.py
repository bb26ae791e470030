"""The route that the agents should have."""

from tillerman_controller.galera.decide import view
from tillerman_controller.galera.decide.writer import can_commit, evidence_of_loss
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import healing
from tillerman_core.route import Route, RouteServer


def publish(s: Situation, writer: str | None, hold: bool = False, cut: bool = False) -> Situation:
    """Store a route to `writer`, under a new revision if anything in it has changed."""
    old, settings = s.state.route, s.settings
    route = Route(
        cluster=s.name,
        epoch=s.state.epoch,
        revision=old.revision if old else 0,
        mode=settings.mode,
        servers={name: _server(s, name) for name in settings.servers},
        writer=writer,
        hold=hold,
        cut=cut,
        readers={name: weight for name in settings.servers if (weight := _reader_weight(s, name, writer)) is not None},
        groups=settings.groups(),
        ramp=settings.ramp,
        reader_grace=settings.reader_grace,
        heartbeat_table=settings.heartbeat_table,
        failure_timeout=settings.failure_timeout,
        topology=settings.topology,
    )
    if route == old:
        return s
    return s.storing(route=route.model_copy(update={"revision": route.revision + 1}))


def review(s: Situation) -> Situation:
    """A primary becomes the writer once it takes writes. Until then the route's writer stays."""
    old = s.state.route
    if s.state.primary is None:
        return s
    if s.is_galera:
        # One that only the controller cannot reach keeps its clients.
        is_lost = s.primary is not None or evidence_of_loss(s) is not None or (old is not None and old.writer is None)
        return publish(s, s.state.primary if can_commit(s, s.state.primary) or not is_lost else None)
    if s.primary and s.primary.group and not s.primary.group.has_majority:
        return publish(s, None)
    if s.primary and s.primary_is_open and not s.primary.read_only:
        return publish(s, s.state.primary)
    if old is None:
        return s
    return publish(s, old.writer if old.writer in s.settings.servers else None, old.hold)


def _server(s: Situation, name: str) -> RouteServer:
    place, status = s.settings.servers[name], s.status(name)
    known = s.state.route.servers.get(name) if s.state.route else None
    flavor, series = (
        (status.flavor, status.version[:2]) if status else (known.flavor, known.series) if known else (None, ())
    )
    return RouteServer(
        host=place.host,
        port=place.port,
        server_id=s.state.server_ids.get(name),
        flavor=flavor,
        series=series,
        site=place.site,
        channel=place.channel,
    )


def _reader_weight(s: Situation, name: str, writer: str | None) -> int | None:
    """None cuts the server's readers off; 0 lets them finish."""
    before = s.state.route.readers.get(name) if s.state.route else None
    if s.is_galera and name != writer:
        return _member_weight(s, name, before)
    if name == s.state.primary:
        # Until it opens, a new primary keeps the reads that it had.
        return None if name == writer else before
    status = s.status(name)
    if s.is_quarantined(name) or s.is_down(name):
        return None
    if s.is_away(name) or s.lacks_binlogs(name):
        return None if before is None else 0
    if status is None or name in s.state.interrupted or name in s.snapshot.changing:
        was_writer = s.state.route is not None and s.state.route.writer == name
        return 0 if before is None and was_writer else before
    if status.group:
        return s.settings.servers[name].weight if status.group.serves else None
    source = status.source
    if source is None or s.source_of(status) is None:
        return None if before is None else 0
    unfit = not source.applier_running or source.delay or source.filtered
    return 0 if unfit or _is_too_errant_for_reads(s, name) else s.settings.servers[name].weight


def _is_too_errant_for_reads(s: Situation, name: str) -> bool:
    if not s.errant(name) or s.settings.errant_readers == "keep":
        return False
    return s.settings.errant_readers == "drain" or healing.may_have_changed_data(s, name)


def _member_weight(s: Situation, name: str, before: int | None) -> int | None:
    state = view.state_of(s, name)
    if state is None:
        return None if s.is_down(name) or view.is_outside(s, name) else before
    if state == "synced" and not s.is_away(name):
        return s.settings.servers[name].weight
    return 0 if state in ("synced", "donor", "desynced", "joining") else None
