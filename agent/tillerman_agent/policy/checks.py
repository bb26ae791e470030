"""The answers to the HTTP checks."""

from collections.abc import Mapping
from dataclasses import dataclass

from tillerman_agent.policy import lag
from tillerman_agent.policy.troubles import Look
from tillerman_core.fitness import Fitness
from tillerman_core.proxy import Routing
from tillerman_core.route import DEFAULT_GROUP
from tillerman_core.settings.values import parse_duration

Answer = tuple[int, str]
_PATHS = "/metrics, /host, /host/writer, /clusters/C/lag, and /clusters/C/servers/S/ with writer, reader or synced"
# The query parameters of the `clustercheck` script, with its defaults.
_CLUSTERCHECK = {"available_when_donor": "0", "available_when_readonly": "1"}


@dataclass(frozen=True)
class Knowledge:
    """What the agent knows about one cluster."""

    look: Look
    routing: Routing
    # The writer may have been replaced.
    behind: bool


def answer(
    path: list[str], query: Mapping[str, str], fitness: Fitness | None, clusters: Mapping[str, Knowledge | None]
) -> Answer:
    match path:
        case ["host"] | ["host", "writer"]:
            good = (Fitness.FIT,) if len(path) == 2 else (Fitness.FIT, Fitness.NO_WRITER)
            return 200 if fitness in good else 503, fitness.value if fitness else "no route is in force"
        case ["clusters", name, *_] if name not in clusters:
            return 404, f"this agent serves {', '.join(clusters)}"
        case ["clusters", name, "lag"] | ["clusters", name, "servers", _, "writer" | "reader"]:
            known = clusters[name]
            return _of_cluster(known, path[2:], query) if known else (503, "there is no route yet")
        case ["clusters", name, "servers", server, "synced"]:
            known = clusters[name]
            return _of_member(known.look, server, query) if known else (503, "there is no route yet")
    return 404, f"the checks are {_PATHS}"


def _of_cluster(known: Knowledge, path: list[str], query: Mapping[str, str]) -> Answer:
    route, group = known.look.route, query.get("group", DEFAULT_GROUP)
    if unknown := query.keys() - {"group", "max"}:
        return 400, f"{min(unknown)} is no parameter; there are group and max"
    if group not in route.groups:
        return 404, f"the reader groups are {', '.join(route.groups)}"
    if path == ["lag"]:
        try:
            return _of_lag(
                known, group, parse_duration(query["max"]) if "max" in query else route.groups[group].max_lag
            )
        except ValueError as error:
            return 400, f"max {error}"
    _, server, role = path
    if server not in route.servers:
        return 404, f"the servers are {', '.join(route.servers)}"
    if not _is_fresh(known.look, server):
        return 503, f"{server} does not answer"
    if role == "writer":
        open_ = known.routing.writer == server and not known.routing.hold and not known.behind
        return _verdict(open_ and known.look.seen[server].writable, f"{server} is", "the writer")
    reader = known.routing.readers.get(group, {}).get(server)
    return _verdict(reader is not None and not reader.draining, f"{server} is", "a reader")


def _of_member(look: Look, server: str, query: Mapping[str, str]) -> Answer:
    if look.route.topology != "galera" or server not in look.route.servers:
        return 404, f"this check is for the members of Galera; the servers are {', '.join(look.route.servers)}"
    if wrong := [key for key, value in query.items() if key not in _CLUSTERCHECK or value not in ("0", "1")]:
        return 400, f"{wrong[0]} is wrong; there are {' and '.join(_CLUSTERCHECK)}, each 0 or 1"
    allowed = {key for key, value in (_CLUSTERCHECK | dict(query)).items() if value == "1"}
    reading = look.seen[server].reading if _is_fresh(look, server) else None
    states = ("synced", "donor", "desynced") if "available_when_donor" in allowed else ("synced",)
    if reading is None or reading.galera not in states:
        return 503, "Galera Cluster Node is not synced."
    if not (reading.writable or "available_when_readonly" in allowed):
        return 503, "Galera Cluster Node is read-only."
    return 200, "Galera Cluster Node is synced."


def _of_lag(known: Knowledge, group: str, limit: float) -> Answer:
    """Check the worst lag among the group's replicas in service, including those drained for their lag."""
    look = known.look
    age = lag.heartbeat_age(look.route, look.primary, look.seen, look.now)
    if lag.is_stale(look.route, age) or not _is_fresh(look, look.primary):
        return 503, "the heartbeat is stale"
    measured = lag.measure(look.route, look.primary, look.seen, look.now)
    lags = {}
    for name in (name for name, weight in look.route.members(group).items() if weight):
        if (seconds := measured.get(name)) is None or not _is_fresh(look, name):
            return 503, f"the lag of {name} is not known"
        lags[name] = seconds
    worst = max(lags.values(), default=0.0)
    return 200 if worst <= limit else 503, f"{worst:.3f} s, and the limit is {limit:g} s"


def _is_fresh(look: Look, server: str | None) -> bool:
    last_reading = look.seen.get(server or "")
    return (
        last_reading is not None
        and last_reading.reachable
        and look.now - last_reading.read_at <= look.route.failure_timeout
    )


def _verdict(holds: bool, subject: str, role: str) -> Answer:
    return (200, f"{subject} {role}") if holds else (503, f"{subject} not {role}")
