"""Errant transactions: those that a server has and that did not come through the primary."""

from dataclasses import dataclass

from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import PrimaryRecord
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus

MAX_EMPTY_TRANSACTIONS = 10_000


@dataclass(frozen=True)
class ErrantVerdict:
    """The check's answer for one server's exact set. No promotion happens without one."""

    server: str
    checked: GtidSet
    errant: GtidSet


def against_live_primary(replica: GtidSet, primary: ServerStatus) -> GtidSet:
    """`replica` must have been read before `primary`."""
    return replica - (primary.executed | primary.in_flight)


def against_dead_primary(replica: GtidSet, record: PrimaryRecord) -> GtidSet:
    return (replica - GtidSet.parse(record.gtids)).without_origins(record.origins)


def check_without_primary(s: Situation, server: str, status: ServerStatus) -> ErrantVerdict:
    """The verdict when the primary cannot be asked. A stored verdict stands."""
    record = s.state.primary_record
    found = against_dead_primary(status.executed, record) if record else EMPTY
    return ErrantVerdict(server, status.executed, found | s.errant(server))


def record_of(s: Situation, primary: ServerStatus) -> PrimaryRecord:
    outside = primary.source is not None and s.source_of(primary) is None
    feeds = [primary.source.origin] if primary.source and outside else []
    return PrimaryRecord(origins=[primary.origin, *feeds], gtids=str(primary.executed))


def with_verdicts(s: Situation, verdicts: dict[str, GtidSet]) -> Situation:
    errant = s.state.errant | {name: str(gtids) for name, gtids in verdicts.items()}
    errant = {name: gtids for name, gtids in errant.items() if gtids and name in s.others}
    return s.storing(errant=errant, quarantined=[name for name in s.state.quarantined if name in errant])


def review(s: Situation) -> Situation:
    """Bring the stored verdicts up to date. Only a live primary can clear one."""
    primary = s.primary if s.primary_is_open else None
    if primary:
        s = _keep_record_current(s, primary)
    verdicts = {}
    quarantined = list(s.state.quarantined)
    for name in s.others:
        if (status := read_before_primary(s, name) if primary else s.status(name)) is None:
            continue
        follows = s.follows_primary(status) and name not in quarantined
        # The relay log of a server that follows another holds what that one sent.
        held = status.executed if follows else status.received
        if primary:
            verdicts[name] = against_live_primary(held, primary)
        elif record := s.state.primary_record:
            verdicts[name] = against_dead_primary(held, record) | s.errant(name)
        if (
            name in verdicts
            and not follows
            and name not in quarantined
            and _has_diverged(s, name, status, verdicts[name])
        ):
            quarantined.append(name)
    return with_verdicts(s.storing(quarantined=quarantined), verdicts)


def _has_diverged(s: Situation, name: str, status: ServerStatus, errant: GtidSet) -> bool:
    """A replica's own slips are no bar to replicating. A history that the cluster has left behind is."""
    new = errant - s.errant(name)
    return s.settings.managed and bool(new.without_origins([status.origin]) if s.source_of(status) else new)


def read_before_primary(s: Situation, server: str) -> ServerStatus | None:
    """The server's newest answer from before the primary's latest was asked for."""
    primary = s.snapshot.servers[s.state.primary or ""].last
    track = s.snapshot.servers[server]
    if primary is None or track.status is None:
        return None
    for sample in (track.last, track.previous):
        if sample and sample.answered_at <= primary.asked_at and sample.status.boot == track.status.boot:
            return sample.status
    return None


def _keep_record_current(s: Situation, primary: ServerStatus) -> Situation:
    """Store the primary's set whenever the part that the check relies on has changed."""
    old, new = s.state.primary_record, record_of(s, primary)
    if old and old.origins == new.origins and not against_dead_primary(primary.executed, old):
        return s
    return s.storing(primary_record=new)


def check_repair(s: Situation, server: str, gtids: GtidSet) -> None:
    """Refuse unless `gtids` is exactly what is errant on `server` now."""
    errant = s.errant(server)
    if not s.primary_is_open:
        raise Refused("primary_unavailable", "a repair needs a working primary to compare with")
    if s.status(server) is None:
        raise Refused("server_unreachable", f"{server} does not answer")
    if not errant:
        raise Refused("nothing_to_repair", f"{server} has no errant transactions")
    if gtids != errant:
        message = f"the errant set of {server} is {errant}; a repair must name exactly that set"
        raise Refused("errant_set_differs", message, server=server, errant=str(errant))
    if errant.flavor == "mysql" and errant.size() > MAX_EMPTY_TRANSACTIONS:
        message = f"a repair covers at most {MAX_EMPTY_TRANSACTIONS:,} transactions; rebuild {server} instead"
        raise Refused("errant_set_too_large", message)


def repair_command(s: Situation, server: str) -> str:
    return f"tillerman errant repair {s.name} {server} --gtids '{s.errant(server)}'"
