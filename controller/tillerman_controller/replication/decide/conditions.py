"""What can be wrong with replication. Each condition is announced when it begins, and shown for as long as it lasts."""

from collections.abc import Iterator

from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import Plan
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    acknowledgements,
    backlog,
    death,
    errant_notes,
    feeds,
    healing,
    history,
    passwords,
    preparedness,
    primary,
    rebuilds,
    repair,
    rewinds,
    scheduled_events,
    sickness,
)
from tillerman_controller.replication.decide.assessment import how_to_start_applier
from tillerman_controller.routing import reach
from tillerman_controller.rules import membership, permission
from tillerman_controller.rules.conditions import of_server
from tillerman_core.conditions import Condition
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus

# In units of failure_timeout: how long the alert about errant transactions waits for each, and at most.
_READING_TAKES, _HEALING_TAKES, _PAGED_AT_LAST = 3, 10, 60
# Likewise: how long a supervisor is given to start a server again.
_RESTART_TAKES = 20


def of(situation: Situation) -> Iterator[Event]:
    yield from _of_cluster(situation)
    if situation.state.primary in situation.settings.servers:
        yield from _of_managed_primary(situation, situation.primary_name) if situation.settings.managed else ()
        yield from _of_writes(situation, situation.primary_name)
    for check in (_of_backlog, _of_errant, _of_channels, _of_work, scheduled_events.conditions):
        yield from check(situation)
    for name in passwords.refused(situation):
        yield situation.report(Condition.PASSWORD_REFUSED, name, account=situation.settings.replication_account(name))
    for name in (name for name in situation.settings.servers if not situation.is_left_alone(name)):
        yield from of_server(situation, name)
        yield from _of_reach(situation, name)
        if name != situation.state.primary and (status := situation.status(name)):
            yield from _of_replica(situation, name, status)


def _of_cluster(situation: Situation) -> Iterator[Event]:
    if situation.mode_overruled and (why := permission.why_unmanaged(situation)):
        yield situation.report(Condition.NOT_MANAGED, why=why)
    if clash := membership.identity_clash(situation):
        yield situation.report(Condition.IDENTITY_CLASH, clash=clash)
    elif situation.state.primary is None and any(map(situation.status, situation.settings.servers)):
        roots = primary.writable_roots(situation)
        found = f"{' and '.join(roots)} are all writable" if roots else "no reachable server is writable"
        found = f"{roots[0]} is writable, but {primary.doubt_about(situation, roots[0])}" if len(roots) == 1 else found
        condition = Condition.NO_PRIMARY if situation.settings.managed else Condition.NO_PRIMARY_TO_WATCH
        yield situation.report(condition, found=found)
    elif situation.primary and situation.primary.group and not situation.primary.group.has_majority:
        yield situation.report(Condition.NO_MAJORITY)


def _of_managed_primary(situation: Situation, name: str) -> Iterator[Event]:
    status, is_barred = situation.primary, history.bars_writes(situation)
    if broken := situation.state.history.broken:
        effect = "Its writes are barred" if is_barred else "The cluster is unprotected"
        how, ways_on = history.describe(broken), ". ".join(history.ways_on(situation, broken))
        yield situation.report(Condition.HISTORY_BROKEN, name, how=how, effect=effect, ways_on=ways_on)
    if (by_hand := primary.promoted_by_hand(situation)) and (status or situation.is_down(name)):
        yield situation.report(Condition.PROMOTED_BY_HAND, by_hand[0], writable=" and ".join(by_hand))
    elif repair.closed_by_hand(situation) and situation.state.operation is None:
        yield situation.report(Condition.MADE_READ_ONLY, name)
    elif status and not (situation.primary_is_open or situation.may_repair or is_barred):
        yield situation.report(Condition.READ_ONLY_DURING_PAUSE, name)
    elif cause := death.will_not_open(situation):
        yield situation.report(Condition.WILL_NOT_OPEN, name, cause=cause)
    for struck in sorted(server for server in situation.struck if acker_set.rests_on(situation, server)):
        yield situation.report(Condition.LAST_ACKER, struck)
    if status and situation.wants_semi_sync and not acknowledgements.can_wait_for_acks(situation, status):
        condition = Condition.TOO_MANY_ACKS if status.semi_sync.installed else Condition.NO_SEMI_SYNC_PLUGINS
        yield situation.report(condition, name)


def _of_writes(situation: Situation, name: str) -> Iterator[Event]:
    settings, waited = situation.settings, acknowledgements.commits_have_waited(situation)
    if not (situation.primary and waited):
        if (sick := sickness.of_disk(situation)) and isinstance(
            why := sickness.plan_or_refusal(situation, sick), Refused
        ):
            if situation.state.operation is None:
                yield situation.report(Condition.STALLED_AND_NOT_LEFT, name, cause=sick.evidence, refusal=why.cause)
        elif (cause := death.stall(situation)) and sickness.may_be_a_large_commit(situation):
            yield situation.report(Condition.LARGE_COMMIT, name)
        elif cause and not sickness.is_about_to_be_left(situation):
            yield situation.report(
                Condition.STALLED if settings.managed else Condition.STALLED_UNMANAGED, name, cause=cause
            )
    elif waited >= settings.degrade_after and not acknowledgements.ackers_are_receiving(situation):
        if not (settings.managed and situation.wants_semi_sync):
            switch = situation.primary.semi_sync.source_switch
            yield situation.report(Condition.COMMITS_WAIT_UNMANAGED, name, switch=switch)
        elif not situation.may_repair:
            yield situation.report(Condition.COMMITS_WAIT_DURING_PAUSE, name)
        elif settings.without_ackers == "block":
            yield situation.report(Condition.COMMITS_WAIT_UNDER_BLOCK, name)


def _of_reach(situation: Situation, name: str) -> Iterator[Event]:
    if name == situation.state.primary and (sick := sickness.of_proxies(situation)):
        answer = sickness.plan_or_refusal(situation, sick)
        if not (isinstance(answer, Plan) or situation.state.operation):
            outlook = f". It is not left unasked: {answer.cause}" if answer else ""
            yield situation.report(Condition.CUT_FROM_PROXIES, name, evidence=sick.evidence, outlook=outlook)
    elif hosts := reach.hosts_cut_from(situation, name):
        yield situation.report(Condition.HIDDEN_FROM_PROXY, name, hosts=" or ".join(hosts))


def _of_replica(situation: Situation, name: str, status: ServerStatus) -> Iterator[Event]:
    if reason := rebuilds.why_it_needs_a_rebuild(situation, name):
        flag = " --accept-data-loss" * (name in situation.state.history.strangers)
        yield situation.report(Condition.NEEDS_REBUILD, name, reason=reason, flag=flag)
        return
    if not situation.work_on(name) and not situation.is_quarantined(name):
        yield from _of_preparedness(situation, name)
    source = status.source
    if source and source.applier_running and not source.delay and situation.is_stuck(name):
        yield situation.report(Condition.APPLIER_BLOCKED, name, state=source.applier_state or "its applier is busy")
    if source is None or name in situation.state.channels.interrupted:
        return
    if not source.applier_running and source.applier_error_may_pass and situation.may_repair:
        if situation.is_stuck(name):
            yield situation.report(Condition.APPLIER_IS_RETRIED, name, error=source.applier_error)
    elif not source.applier_running and source.applier_error:
        heals = situation.settings.managed and repair.misses_the_primarys_beat(situation, name)
        condition = Condition.APPLIER_MISSES_BEAT if heals else Condition.APPLIER_ERROR
        yield situation.report(condition, name, error=source.applier_error)
    elif not source.applier_running and situation.is_stuck(name):
        yield situation.report(Condition.APPLIER_STOPPED, name, fix=how_to_start_applier(status))
    is_cut_off = situation.primary and situation.quiet_for(name) >= 3 * situation.settings.failure_timeout
    if source.receiver_error and source.receiver != "running" and is_cut_off and name not in situation.locked_out:
        yield situation.report(Condition.RECEIVER_ERROR, name, error=source.receiver_error)


def _of_preparedness(situation: Situation, name: str) -> Iterator[Event]:
    if fault := preparedness.refused_followers(situation, name):
        yield situation.report(Condition.ACCOUNT_UNUSABLE, name, fault=fault)
    if preparedness.lacks_heartbeat(situation, name) and situation.settings.servers[name].priority != "never":
        yield situation.report(Condition.NO_HEARTBEAT_WRITER, name)


def _of_backlog(situation: Situation) -> Iterator[Event]:
    if not (situation.settings.manages_replication and situation.primary):
        return
    for name, status in situation.replicas():
        # Once it has been announced, it ends only well below the limit.
        is_announced = f"{Condition.SLOW_FAILOVER_AHEAD.kind}:{name}" in situation.state.announced.conditions
        limit = situation.settings.max_expected_outage / (2 if is_announced else 1)
        if name in situation.state.protection.ackers and (seconds := backlog.seconds_left(situation, name)) > limit:
            left = backlog.transactions_left(situation, name, status)
            yield situation.report(Condition.SLOW_FAILOVER_AHEAD, name, seconds=round(seconds), left=left)


def _of_channels(situation: Situation) -> Iterator[Event]:
    for name, stranded in situation.state.channels.stranded.items():
        listed = " and ".join(feed.describe() for feed in stranded)
        yield situation.report(Condition.FEED_STRANDED, name, feeds=listed, fix=feeds.left_to_do(situation, name))
    for name, replica in situation.replicas() if situation.wants_semi_sync and situation.settings.managed else ():
        if replica.has_running_channel and replica.semi_sync.replica_on:
            yield situation.report(Condition.ACKER_WITH_CHANNEL, name)
    for name, status in situation.reachable.items():
        if (stray := feeds.stray_channel(situation, status)) is not None and not situation.state.foreign:
            yield situation.report(Condition.STRAY_CHANNEL, name, channel=stray)


def _of_work(situation: Situation) -> Iterator[Event]:
    for name, work in situation.state.rebuilds.running.items():
        # A rebuild_command may keep the server down for as long as it copies.
        if name not in situation.others or not situation.is_down(name) or work.steps[-1].name == "copy":
            continue
        down_for = situation.snapshot.now - situation.snapshot.servers[name].failing_since
        if (
            min(down_for, situation.seconds_since(work.steps[-1].started_at))
            >= _RESTART_TAKES * situation.settings.failure_timeout
        ):
            yield situation.report(Condition.WORK_WAITS, name, work=situation.work_on(name))


def _of_errant(situation: Situation) -> Iterator[Event]:
    for name, note in situation.state.errant.notes.items():
        being_replaced = name in situation.state.rebuilds.running or situation.cannot_be_compared(name)
        if name not in situation.others or errant_notes.is_silenced(situation, name) or being_replaced:
            continue
        is_quarantined, advice = name in situation.state.errant.quarantined, healing.advice(situation, name)
        why_not = rewinds.why_not_unasked(situation, name) if is_quarantined else ""
        if is_quarantined:
            advice = f"It is not rewound unasked: {why_not}. " * bool(why_not) + _who_may_know(situation, name) + advice
        condition = Condition.QUARANTINED if is_quarantined else Condition.ERRANT
        found = situation.report(condition, name, gtids=GtidSet.parse(note.gtids).abridged(), advice=advice)
        # The alert waits briefly for the transactions to be read, because their content decides what to do.
        read = note.finding is not None and (not is_quarantined or note.finding.saved_to or note.finding.error)
        will_heal = why_not is None or healing.will_heal(situation, name)
        patience = _HEALING_TAKES if will_heal and not errant_notes.is_growing(situation, name) else _READING_TAKES
        waited = situation.seconds_since(note.since)
        is_recent = waited < _PAGED_AT_LAST * situation.settings.failure_timeout
        # A maintenance puts the rewind off, for as long as a person likes.
        is_put_off = name in situation.state.members.maintenance
        if is_quarantined and (is_recent or is_put_off) and _may_yet_rejoin(situation, name):
            will_heal, patience = True, _HEALING_TAKES
            waited = 0.0 if is_put_off else min(waited, _time_to_repair(situation, name))
        overdue = waited >= patience * situation.settings.failure_timeout
        if errant_notes.is_growing(situation, name):
            due = overdue and situation.seconds_since(note.changed_at) < situation.settings.failure_timeout
        else:
            due = bool(overdue or (read and not will_heal))
        if due or found.condition in situation.state.announced.conditions:
            yield found


def _may_yet_rejoin(situation: Situation, name: str) -> bool:
    """Whether a quarantined server may need no person. While no repair can begin, that is a guess."""
    former = situation.state.errant.former.get(name)
    if not situation.may_repair or errant_notes.is_growing(situation, name):
        return False
    if situation.primary_is_open and situation.status(name) and situation.may_heal(name):
        is_next = former is not None and former.received_from in situation.state.errant.former and not former.doubt
        return is_next or rewinds.why_not_unasked(situation, name) is None or healing.will_heal(situation, name)
    return former is not None and not former.doubt and situation.settings.rejoin == "rewind"


def _time_to_repair(situation: Situation, name: str) -> float:
    """How long a repair has been possible: the server and an open primary have both been in sight."""
    opened_at = situation.state.tenure.opened_at
    if not (situation.primary_is_open and situation.status(name) and situation.may_heal(name) and opened_at):
        return 0.0
    in_sight_since = max(situation.primary_track.watched_since, situation.snapshot.servers[name].watched_since)
    return min(situation.seconds_since(opened_at), situation.snapshot.now - in_sight_since)


def _who_may_know(situation: Situation, name: str) -> str:
    last = situation.snapshot.servers[name].last
    if last is None or last.status.source:
        return ""
    hole = "it was shut down without offline_mode" if last.status.flavor == "mysql" else "someone sent a KILL"
    otherwise = "the cluster was unprotected, or the loss was accepted"
    return f"Clients may have seen them succeed if {hole} while they waited, {otherwise}. "
