"""What a replica has yet to apply, how long that will take, and when it does so with its syncing relaxed."""

from dataclasses import replace

from tillerman_controller.model.changes import AnyChange, RestoreSyncing
from tillerman_controller.model.members import without
from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ServerStatus

# With fewer transactions left, relaxing costs about as much as it saves.
_WORTH_RELAXING = 20
# How much faster commits are without their syncs. That depends on the disk, and is usually between 1.5 and 5.
_RELAXED_SPEED = 2.5
# What a failover takes apart from the backlog.
_PROMOTION_SECONDS = 0.15


def transactions_left(situation: Situation, name: str, status: ServerStatus) -> int:
    if not status.has_backlog:
        return 0
    return max(1, situation.clean_received(name, status).size() - (status.executed - situation.errant(name)).size())


def seconds_left(situation: Situation, name: str) -> float:
    """How long a failover would wait for this replica's applier, once nothing blocks that."""
    status, speed = situation.status(name), situation.snapshot.servers[name].speed
    if status is None or status.source is None or not (left := transactions_left(situation, name, status)):
        return 0.0
    gain = 1 if name in situation.state.channels.relaxed else _RELAXED_SPEED
    rows = speed.seconds_for_rows(left, status.source.unapplied_bytes)
    return speed.seconds_for_commits(left) / gain + max(rows / 4, rows - speed.at_work_for)


def expected_outage(situation: Situation, candidate: str) -> float:
    """If the primary is killed now. Any acker may turn out to be the only one that has the last write."""
    awaited = {candidate, *situation.state.protection.ackers} & set(situation.others)
    return _PROMOTION_SECONDS + max(seconds_left(situation, name) for name in awaited)


def is_worth_relaxing(situation: Situation, name: str, before: ServerStatus, status: ServerStatus) -> bool:
    """An applier that is blocked gains nothing, and might stay relaxed for long."""
    return status.executed != before.executed and transactions_left(situation, name, status) >= _WORTH_RELAXING


def review(situation: Situation) -> Situation:
    """Forget each relaxing that is over. A server that restarted meanwhile may have lost what it had not synced."""
    relaxed = situation.state.channels.relaxed
    why = "it restarted while a failover had its syncing relaxed, so its data and its binlog may differ"
    ended = relaxed.keys() - (situation.settings.servers.keys() - situation.snapshot.syncing_restored)
    restarted = {
        name: why
        for name in relaxed.keys() - ended
        if (status := situation.status(name)) and status.boot != relaxed[name].boot
    }
    if not (ended or restarted):
        return situation
    return situation.with_parts(
        replace(situation.state.channels, relaxed=without(relaxed, *ended, *restarted)),
        situation.state.history.setting_aside(without(restarted, situation.primary_name)),
    )


def restorations(situation: Situation) -> list[AnyChange]:
    """What a failover that broke off has left to do. That is done during a pause too, and with no primary."""
    return [
        RestoreSyncing(name, relaxed)
        for name, relaxed in situation.state.channels.relaxed.items()
        if situation.settled(name)
    ]
