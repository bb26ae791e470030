"""Whether any client can know of the commits that only a former primary has. If none can, they may be undone.

They waited for an acknowledgement that never came. So no client was told OK, unless semi-sync was off, something
released them, or the server was shut down. A server that is fenced while it runs shows the first two in its counters.
For one that has crashed, its binlog has to show it.
"""

from dataclasses import replace

from tillerman_controller.model.errant import Errant, FormerPrimary
from tillerman_controller.model.situation import Situation
from tillerman_controller.rules import consumers
from tillerman_core.observation import ServerStatus, furthest_read


def after_promotion(situation: Situation, successor: str, nothing_is_lost: bool) -> dict[str, FormerPrimary]:
    """The records once the primary has been replaced. A promotion with no proof casts doubt on the earlier ones too."""
    state, old = situation.state, situation.primary_name
    readers = consumers.last_seen_on(situation, old)
    sources = [status.source for _, status in situation.replicas() if situation.follows_primary(status)]
    record = FormerPrimary(
        binlog=furthest_read(sources)[0],
        boot=state.tenure.opened_boot or state.tenure.closed_boot,
        unacknowledged_commits=state.protection.unacknowledged_commits,
        fence_begun=state.tenure.fence_begun,
        consumers=sorted({f"{reader.user}@{reader.host}" for reader in readers}),
    )
    former = {name: known for name, known in (state.errant.former | {old: record}).items() if name != successor}
    if not nothing_is_lost:
        return {name: replace(known, doubt="a promotion had no proof against loss") for name, known in former.items()}
    # What follows a planned switchover on the old primary was not waiting for anything.
    is_failover = state.operation is not None and state.operation.kind == "failover"
    return former if is_failover else {name: known for name, known in former.items() if name != old}


def noting_receivers(before: Errant, after: Errant, old: str) -> Errant:
    """Add a record for each replica that this failover found ahead of the new primary, or could not ask."""
    if old not in after.former:
        return after
    new = {*after.missed, *after.quarantined} - {*before.missed, *before.quarantined, *after.former}
    record = FormerPrimary(doubt=after.former[old].doubt, received_from=old)
    return replace(after, former=after.former | dict.fromkeys(sorted(new), record))


def noting_undone(errant: Errant, old: str, gtids: str) -> Errant:
    """No client knows of these commits of `old`, so they may be undone on its replicas too."""
    former = {
        name: replace(known, undone_there=gtids) if known.received_from == old and not known.undone_there else known
        for name, known in errant.former.items()
    }
    return replace(errant, former=former)


def review(situation: Situation) -> Situation:
    former = {}
    for name, known in situation.state.errant.former.items():
        status = situation.settled(name)
        is_clean = not (situation.errant(name) or situation.work_on(name) or name in situation.state.errant.missed)
        has_rejoined = status and situation.source_of(status) and is_clean
        if name in situation.others and not has_rejoined:
            former[name] = _as_it_is_fenced(known, status) if status and status.boot == known.boot else known
    return situation.with_parts(replace(situation.state.errant, former=former))


def _as_it_is_fenced(known: FormerPrimary, status: ServerStatus) -> FormerPrimary:
    """Look at its counters before the fence begins, since the fence itself releases the commits."""
    semi_sync = status.semi_sync
    if not known.fence_begun:
        is_unbroken = semi_sync.source_lossless and semi_sync.unacknowledged_commits == known.unacknowledged_commits
        doubt = "" if is_unbroken else "it released commits with no acknowledgement before it was fenced"
        return replace(known, fence_begun=True, doubt=known.doubt or doubt)
    if known.fenced_with is None and status.read_only and not (semi_sync.source_on or status.in_flight):
        return replace(known, fenced_with=str(status.executed.of_origins([status.origin])))
    return known
