"""Whether a promotion that someone made by hand can be accepted."""

from tillerman_controller.model.operation import Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import assessment, candidates, commit, errant, feeds
from tillerman_controller.replication.decide.death import grounds_for_failover
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal


def plan_adoption(situation: Situation, request: Request) -> Plan:
    state = situation.state
    name = request.to or ""
    candidates.check_target(situation, request)
    permission.check_may_operate(situation)
    status = situation.status(name)
    if name == state.primary or status is None or status.read_only:
        fault = "is the primary already" if name == state.primary else "is read-only" if status else "does not answer"
        raise Refusal.NOT_PROMOTED_BY_HAND(server=name, fault=fault)
    if not (situation.primary.read_only if situation.primary else grounds_for_failover(situation)):
        raise Refusal.OLD_PRIMARY_IS_WRITABLE(situation)
    commit.check_is_not_being_rebuilt(situation, name)
    verdict = check_adopted(situation, name, status)
    if not assessment.accepts(request, name, verdict.errant):
        raise candidates.errant_refusal(errant.with_verdicts(situation, {name: verdict.errant}), name)
    reasons = [
        f"{request.by} says that {name} was promoted by hand",
        check_nothing_known_is_lost(situation, request, status),
    ]
    # The server is already promoted, so a stranded feed is only reported and needs no permission.
    return Plan(name, [*reasons, *filter(None, [feeds.stranding(situation)])])


def check_adopted(situation: Situation, name: str, status: ServerStatus) -> ErrantVerdict:
    """Run the errant check on the adopted server. Its own writes are not errant, unless they were before."""
    if situation.primary:
        found = errant.against_live_primary(status.executed, situation.primary)
    else:
        found = errant.check_without_primary(situation, name, status).errant
    return ErrantVerdict(name, status.executed, found.without_origins([status.origin]) | situation.errant(name))


def check_nothing_known_is_lost(situation: Situation, request: Request, status: ServerStatus) -> str:
    """Refuse if the server lacks a write that is known to exist, and return the line for the plan.

    This is no proof against loss, because the receivers were not stopped before the promotion.
    """
    missing = []
    if status.has_backlog and (source := status.source):
        # A new primary's channel is reset, which discards its relay log.
        stopped = f"its applier is stopped: {source.applier_error or assessment.how_to_start_applier(status)}"
        way_on = "wait until it is applied" if source.applier_running else stopped
        missing.append(f"{status.received - status.executed}, which waits in its own relay log ({way_on})")
    for other, track in situation.snapshot.servers.items():
        if other == request.to or track.last is None or situation.is_quarantined(other):
            continue
        held = situation.clean_received(other, track.last.status).without_origins([status.origin])
        if not status.has_applied(held):
            missing.append(f"{held - status.executed}, which {other} {'has' if track.status else 'had when last seen'}")
    if not missing:
        return f"no server is known to hold a write that {request.to} lacks"
    lacks = f"{request.to} lacks {'; and '.join(missing)}"
    if not request.accept_data_loss:
        raise Refusal.ADOPTED_LACKS_WRITES(server=request.to, missing="; and ".join(missing))
    return f"{request.by} accepted a loss of data: {lacks}"


def history_before(situation: Situation, name: str) -> GtidSet:
    """Return the GTIDs known from before the promotion. The server wrote any later ones of its own as primary."""
    known = situation.primary_history
    if not known:
        for _, replica in situation.replicas():
            known |= replica.executed
    return known | situation.errant(name)


def skipped_write_refusal(name: str, gtid: str) -> Refused:
    return Refusal.ADOPTED_WROTE_TOO_EARLY(server=name, gtid=gtid)
