"""Who may be promoted, and who is best."""

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Request
from tillerman_controller.replication.decide import chains, healing
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus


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
    if name in s.state.other_history:
        return "does not share the primary's history"
    if s.is_quarantined(name):
        return "is quarantined"
    if status.binlog_closed:
        return "has stopped writing its binlog; restart it"
    if not accepts(request, name, s.errant(name)):
        return f"has errant transactions: {s.errant(name)}"
    if not status.logs_updates:
        return "keeps no binlog of what it replicates; set log_bin and log_slave_updates"
    source = status.source
    if name in s.state.stranded:
        return "waits for its feed to be moved"
    if source is None and status.read_only and not s.primary_is_open:
        # A former primary that has not been attached yet.
        return "has not been fenced yet" if name in s.state.unfenced else None
    if chains.is_chained(s, name) and not s.follows_primary(status):
        return f"is chained to {s.settings.servers[name].source}"
    if source is None or not s.in_replica_role(name, status):
        return f"does not replicate from {s.state.primary}"
    if source.delay:
        return f"is delayed by {source.delay} s on purpose"
    if source.filtered:
        return "has a replication filter"
    if not source.uses_gtids:
        return "does not replicate by GTID"
    if not source.applier_running and status.has_backlog:
        return f"has a backlog and a stopped applier ({source.applier_error or how_to_start_applier(status)})"
    return None


def how_to_start_applier(status: ServerStatus) -> str:
    if status.flavor == "mariadb" and status.source and status.source.receiver == "stopped":
        return "START REPLICA would discard its relay log; start it as the manual's Operations page says"
    # An alert is read long after it was written.
    caution = ", while its receiver is not stopped" * (status.flavor == "mariadb")
    return f"start it{caution}: {status.on_own_channel('START REPLICA SQL_THREAD')}"


def cannot_lead(s: Situation, name: str, request: Request) -> str | None:
    if obstacle := cannot_pass_on(s, name, request):
        return obstacle
    if obstacle := s.snapshot.obstacles_to_leading.get(name):
        return obstacle
    status = s.status(name)
    lacks_plugins = s.lossless and status is not None and not status.semi_sync.installed
    return ruled_out(s, name, request) or ("lacks the semi-sync plugins" if lacks_plugins else None)


def ruled_out(s: Situation, name: str, request: Request) -> str | None:
    """By a person, or by the settings."""
    server = s.settings.servers[name]
    if maintenance := s.state.maintenance.get(name):
        return f"is in maintenance ({maintenance.reason})"
    if server.priority == "never":
        return "has priority never"
    if request.is_automatic and not (is_at_primarys_site(s, name) or server.site in s.settings.failover_sites):
        return f"is in site {server.site}, which is not in failover_sites"
    return None


def is_at_primarys_site(s: Situation, name: str) -> bool:
    primary = s.settings.servers.get(s.state.primary or "")
    return primary is None or primary.site == s.settings.servers[name].site


def site_change(s: Situation, name: str) -> list[str]:
    """The line for the plan."""
    old, new = (s.settings.servers[one].site for one in (s.state.primary or name, name))
    return [f"the primary role moves from site {old} to {new}"] * (old != new)


def far_failover(s: Situation, request: Request) -> str | None:
    """What a person may do, and an automatic failover may not."""
    able = [name for name in s.others if not cannot_lead(s, name, request.but(to=name))]
    best = next(iter(best_first(s, able, by_received=True)), None)
    return f"tillerman failover {s.name} --to {best}" if best and s.primary is None else None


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
            is_at_primarys_site(s, name),
            status.version[:2] <= oldest,
            (status.executed - s.errant(name)).size(),
        )

    return sorted(names, key=rank, reverse=True)


def _is_applying(s: Situation, name: str) -> bool:
    status = s.status(name)
    return bool(status and status.source and status.source.applier_running and not s.is_stuck(name))


def errant_failover(s: Situation) -> str | None:
    """With the primary gone nothing can be repaired or rebuilt, so this is the one way on."""
    overrides = {
        name: Request(by="", to=name, accept_errant=str(s.errant(name))) for name in s.others if s.errant(name)
    }
    able = [name for name, request in overrides.items() if s.primary is None and not cannot_lead(s, name, request)]
    best = next(iter(best_first(s, able, by_received=True)), None)
    return best and f"tillerman failover {s.name} --to {best} --accept-errant '{s.errant(best)}'"


def choose(s: Situation, request: Request, by_received: bool) -> tuple[str, list[str]]:
    """The server to promote, and why each other one was passed over."""
    obstacles = {name: cannot_lead(s, name, request) for name in s.others}
    eligible = best_first(s, [name for name, obstacle in obstacles.items() if not obstacle], by_received)
    if request.to is not None and request.to not in eligible:
        obstacle = obstacles.get(request.to, "is the primary already")
        raise Refused("target_not_eligible", f"{request.to} {obstacle}", server=request.to)
    if not eligible:
        listed = "; ".join(f"{name} {obstacle}" for name, obstacle in obstacles.items())
        command = far_failover(s, request) or errant_failover(s)
        way_on = f". To go on regardless, run `{command}`" if command else ""
        raise Refused("no_candidate", f"no replica can be promoted: {listed or 'there is none'}{way_on}")
    chosen = request.to or eligible[0]
    reasons = [f"{chosen} was asked for" if request.to else f"{chosen} is the best eligible replica"]
    for name, obstacle in obstacles.items():
        if name != chosen and (obstacle or not request.to):
            reasons.append(f"{name} was passed over: it {obstacle or _why_second(s, name, chosen, by_received)}")
    return chosen, reasons + site_change(s, chosen)


def _why_second(s: Situation, name: str, chosen: str, by_received: bool) -> str:
    status, winner = s.status(name), s.status(chosen)
    assert status is not None and winner is not None
    if by_received and (behind := received(s, chosen).size() - received(s, name).size()) > 0:
        return f"has received {behind} transaction(s) fewer"
    if not _is_applying(s, name):
        return "is not applying what it receives"
    if s.settings.servers[name].priority != s.settings.servers[chosen].priority:
        return "has a lower priority"
    if is_at_primarys_site(s, chosen) and not is_at_primarys_site(s, name):
        return "is in another site"
    if status.version[:2] > winner.version[:2]:
        return "has a newer version than a server that would follow it"
    return f"is as good, but has applied no more than {chosen}"
