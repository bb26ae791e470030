"""What would happen if the primary died now. It asks the rules that would decide."""

from dataclasses import dataclass, replace

from tillerman_controller.cluster import verdict
from tillerman_controller.galera.decide import writer
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Track
from tillerman_controller.model.state import Event
from tillerman_controller.replication.decide import candidates, feeds, foreign, promotion, readiness
from tillerman_controller.routing import hosts
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError


@dataclass(frozen=True)
class Forecast:
    # The situation with the primary dead.
    then: Situation
    # The replica that would be promoted. Without one, `refusal` is the page that would be sent.
    candidate: str | None
    reasons: list[str]
    refusal: Event | None = None


def of(s: Situation) -> Forecast:
    if s.state.primary not in s.settings.servers:
        return Forecast(s, None, ["there is no primary"])
    if unmanaged := foreign.describe(s):
        return Forecast(s, None, [unmanaged])
    if s.is_galera:
        if reasons := readiness.assess(s).reasons:
            return Forecast(s, None, reasons)
        plan = writer.choose(s, promotion.AUTOMATIC)
        return Forecast(s, plan.candidate, ["it would be replaced once Galera has a view without it", *plan.reasons])
    dead = _without_primary(s)
    decided = verdict.Verdict(s.state)
    _, pages = verdict.respond(dead, decided)
    if decided.failover is None:
        refusal = pages[0][1].but(condition=pages[0][0]) if pages else None
        said = refusal.message.partition(". Evidence: ")[0].removeprefix(verdict.NOT_PROMOTED) if refusal else ""
        return Forecast(dead, None, [said or "another server is writable, so nothing is promoted"], refusal)
    # The replicas were read at different moments, so which has received most says nothing yet.
    try:
        candidate, reasons = candidates.choose(s, promotion.AUTOMATIC, by_received=False)
        reasons += feeds.check_may_strand(s, promotion.AUTOMATIC, "failover")
    except Refused:
        candidate, reasons = decided.failover.candidate, decided.failover.reasons[2:]
    stuck = [f"{why}, so it would not follow" for why in hosts.would_not_follow(s).values()]
    return Forecast(dead, candidate, [decided.failover.reasons[1], *reasons, *stuck])


def _without_primary(s: Situation) -> Situation:
    name, now = s.state.primary or "", s.snapshot.now
    tracks = dict(s.snapshot.servers) | {other: _orphaned(s.snapshot.servers[other]) for other, _ in s.replicas()}
    tracks[name] = tracks[name].failed(now, ServerError("refused", "it refuses connections"), now)
    return replace(s, snapshot=replace(s.snapshot, servers=tracks, agents={}))


def _orphaned(track: Track) -> Track:
    assert track.last and track.last.status.source
    source = track.last.status.source
    source = replace(source, receiver="connecting") if source.receiver == "running" else source
    return replace(track, last=replace(track.last, status=replace(track.last.status, source=source)))
