"""The route that the agents should have."""

from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_controller.routing import hosts
from tillerman_core.route import Route, RouteServer


def publish(situation: Situation, writer: str | None, hold: bool = False, cut: bool = False) -> Situation:
    """Store a route to `writer`, under a new revision if anything in it has changed."""
    state = situation.state
    old, settings = state.route, situation.settings
    weights = {name: situation.topology.assess(situation, name).reads(writer).weight for name in settings.servers}
    route = Route(
        cluster=situation.name,
        epoch=state.epoch,
        revision=old.revision if old else 0,
        mode=settings.mode,
        servers={name: _server(situation, name) for name in settings.servers},
        writer=writer,
        hold=hold,
        cut=cut,
        readers={name: weight for name, weight in weights.items() if weight is not None},
        groups=settings.groups(),
        ramp=settings.ramp,
        reader_grace=settings.reader_grace,
        heartbeat_table=settings.heartbeat_table,
        failure_timeout=settings.failure_timeout,
        topology=settings.topology,
    )
    if route == old:
        return situation
    return situation.with_state(replace(state, route=route.model_copy(update={"revision": route.revision + 1})))


def _server(situation: Situation, name: str) -> RouteServer:
    place, status = situation.settings.servers[name], situation.status(name)
    known = situation.state.route.servers.get(name) if situation.state.route else None
    flavor, series = (
        (status.flavor, status.version[:2]) if status else (known.flavor, known.series) if known else (None, ())
    )
    return RouteServer(
        host=place.host,
        port=place.port,
        server_id=situation.state.members.server_ids.get(name),
        flavor=flavor,
        series=series,
        site=place.site,
        channel=place.channel,
    )


def is_drained(situation: Situation, name: str) -> bool:
    """Whether the server is not an acker and no proxy sends it reads. A restarting agent's proxy counts too."""
    if name in situation.state.protection.ackers or (situation.state.route and situation.state.route.readers.get(name)):
        return False
    for host in hosts.heard_lately(situation).values():
        report = host.clusters[situation.name]
        has_not_looked_yet = host.proxy_healthy and report.writer is None and not report.readers
        if has_not_looked_yet or any(name in names for names in (*report.readers.values(), report.draining)):
            return False
    return True
