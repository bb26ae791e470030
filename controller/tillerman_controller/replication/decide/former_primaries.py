"""Whether any client can know of the commits that only a former primary has. If none can, they may be undone.

They waited for an acknowledgement that never came. So no client was told OK, unless semi-sync was off, something
released them, or the server was shut down. A server that is fenced while it runs shows the first two in its counters.
For one that has crashed, its binlog has to show it.
"""

from dataclasses import replace

from tillerman_controller.model.errant import FormerPrimary
from tillerman_controller.model.situation import Situation
from tillerman_controller.rules import consumers
from tillerman_core.observation import ServerStatus


def after_promotion(situation: Situation, successor: str, nothing_is_lost: bool) -> dict[str, FormerPrimary]:
    """The records once the primary has been replaced. A promotion with no proof casts doubt on the earlier ones too."""
    state, old = situation.state, situation.primary_name
    readers = consumers.last_seen_on(situation, old)
    files = [
        status.source.read_to[0]
        for _, status in situation.replicas()
        if status.source and situation.follows_primary(status)
    ]
    record = FormerPrimary(
        binlog=max(files, key=lambda file: (len(file), file), default=""),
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


def review(situation: Situation) -> Situation:
    former = {}
    for name, known in situation.state.errant.former.items():
        status = situation.settled(name)
        has_rejoined = (
            status and situation.source_of(status) and not (situation.errant(name) or situation.work_on(name))
        )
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
