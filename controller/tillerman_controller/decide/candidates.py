"""Who may be promoted, and who is best."""

from tillerman_controller.decide import healing
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import Request
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet


def accepts(request: Request, server: str, errant: GtidSet) -> bool:
    """An override names the server and its exact set."""
    return not errant or (request.to == server and GtidSet.parse(request.accept_errant or "") == errant)


def errant_refusal(s: Situation, server: str) -> Refused:
    errant = s.errant(server)
    return Refused(
        "errant_transactions",
        f"{server} has errant transactions: {errant}. {healing.advice(s, server)}. "
        f"To promote it regardless, name it and add `--accept-errant '{errant}'`",
        server=server,
        errant=str(errant),
    )


def check_target(s: Situation, request: Request) -> None:
    """The target is checked before anything else."""
    if request.to is None:
        return
    if request.to not in s.settings.servers:
        servers = ", ".join(s.settings.servers)
        raise Refused("unknown_server", f"{s.name} has no server {request.to!r}; its servers are {servers}")
    if not accepts(request, request.to, s.errant(request.to)):
        raise errant_refusal(s, request.to)


def cannot_pass_on(s: Situation, name: str, request: Request) -> str | None:
    """Why this server's data can be neither promoted nor copied from."""
    status = s.status(name)
    if status is None:
        return f"is unreachable ({s.snapshot.servers[name].failure or 'not yet asked'})"
    if name in s.state.rebuilds:
        return "is being rebuilt"
    if s.is_quarantined(name):
        return "is quarantined"
    if not accepts(request, name, s.errant(name)):
        return f"has errant transactions: {s.errant(name)}"
    if not status.logs_updates:
        return "keeps no binlog of what it replicates; set log_bin and log_slave_updates"
    source = status.source
    if source is None and status.read_only and not s.primary_is_open:
        return None  # A former primary that has not been attached yet.
    if source is None or not s.in_replica_role(name, status):
        return f"does not replicate from {s.state.primary}"
    if source.delay:
        return f"is delayed by {source.delay} s on purpose"
    if source.filtered:
        return "has a replication filter"
    if not source.uses_gtids:
        return "does not replicate by GTID"
    if not source.applier_running and status.has_backlog:
        rescue = (
            "to keep its relay log, start it as the manual says"
            if status.flavor == "mariadb" and source.receiver == "stopped"
            else "start it: START REPLICA SQL_THREAD"
        )
        return f"has a backlog and a stopped applier ({source.applier_error or rescue})"
    return None


def cannot_lead(s: Situation, name: str, request: Request) -> str | None:
    if obstacle := cannot_pass_on(s, name, request):
        return obstacle
    if maintenance := s.state.maintenance.get(name):
        return f"is in maintenance ({maintenance.reason})"
    if s.settings.servers[name].priority == "never":
        return "has priority never"
    status = s.status(name)
    if s.lossless and status and not status.semi_sync.installed:
        return "lacks the semi-sync plugins"
    return None


def received(s: Situation, name: str) -> GtidSet:
    status = s.status(name)
    assert status is not None
    return s.clean_received(name, status)


def best_first(s: Situation, names: list[str], by_received: bool) -> list[str]:
    """With a live primary every replica will get everything, so what each has received is no guide."""
    oldest = min((status.version[:2] for _, status in s.replicas()), default=())

    def rank(name: str) -> tuple[int, ...]:
        status, priority = s.status(name), s.settings.servers[name].priority
        assert status is not None
        return (
            received(s, name).size() if by_received else 0,
            _is_applying(s, name),
            priority if isinstance(priority, int) else -1,
            status.version[:2] <= oldest,
            (status.executed - s.errant(name)).size(),
        )

    return sorted(names, key=rank, reverse=True)


def _is_applying(s: Situation, name: str) -> bool:
    status = s.status(name)
    return bool(status and status.source and status.source.applier_running and not s.is_stuck(name))


def choose(s: Situation, request: Request, by_received: bool) -> tuple[str, list[str]]:
    """The server to promote, and why each other one was passed over."""
    obstacles = {name: cannot_lead(s, name, request) for name in s.others}
    eligible = best_first(s, [name for name, obstacle in obstacles.items() if not obstacle], by_received)
    if request.to is not None and request.to not in eligible:
        obstacle = obstacles.get(request.to, "is the primary already")
        raise Refused("target_not_eligible", f"{request.to} {obstacle}", server=request.to)
    if not eligible:
        listed = "; ".join(f"{name} {obstacle}" for name, obstacle in obstacles.items())
        raise Refused("no_candidate", f"no replica can be promoted: {listed or 'there is none'}")
    chosen = request.to or eligible[0]
    reasons = [f"{chosen} was asked for" if request.to else f"{chosen} is the best eligible replica"]
    for name, obstacle in obstacles.items():
        if name != chosen and (obstacle or not request.to):
            reasons.append(f"{name} was passed over: it {obstacle or _why_second(s, name, chosen, by_received)}")
    return chosen, reasons


def _why_second(s: Situation, name: str, chosen: str, by_received: bool) -> str:
    status, winner = s.status(name), s.status(chosen)
    assert status is not None and winner is not None
    if by_received and (behind := received(s, chosen).size() - received(s, name).size()) > 0:
        return f"has received {behind} transaction(s) fewer"
    if not _is_applying(s, name):
        return "is not applying what it receives"
    if s.settings.servers[name].priority != s.settings.servers[chosen].priority:
        return "has a lower priority"
    if status.version[:2] > winner.version[:2]:
        return "has a newer version than a server that would follow it"
    return f"is as good, but has applied no more than {chosen}"
