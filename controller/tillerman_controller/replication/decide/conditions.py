"""What can be wrong with replication. Each condition is announced when it begins, and shown for as long as it lasts."""

from collections.abc import Iterator

from tillerman_controller.model.events import Event, condition
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    death,
    errant_notes,
    feeds,
    healing,
    history,
    passwords,
    primary,
    protection,
    rebuilds,
    repair,
    scheduled_events,
)
from tillerman_controller.replication.decide.assessment import how_to_start_applier
from tillerman_controller.rules import membership, permission
from tillerman_controller.rules.conditions import of_server
from tillerman_core.observation import ServerStatus


def of(situation: Situation) -> Iterator[Event]:
    for check in (_of_primary, _of_writes, _of_errant, _of_channels, _of_upkeep):
        yield from check(situation)
    for name in (name for name in situation.settings.servers if not situation.is_left_alone(name)):
        yield from of_server(situation, name)
        if name != situation.state.primary and (status := situation.status(name)):
            yield from (
                condition(kind, "warning", text, name) for kind, text in _of_replica(situation, name, status).items()
            )


def _of_primary(situation: Situation) -> Iterator[Event]:
    name = situation.state.primary
    if situation.mode_overruled and (unmanaged := permission.why_unmanaged(situation)):
        message = f'{unmanaged}. It is followed, and nothing fails over. Mend that, or set mode = "follow"'
        yield condition("not_managed", "page", message)
    if clash := membership.identity_clash(situation):
        yield condition("identity_clash", "page", f"{clash}. Nothing is changed until then")
    elif name is None and any(situation.status(server) for server in situation.settings.servers):
        roots = primary.writable_roots(situation)
        found = f"{' and '.join(roots)} are all writable" if roots else "no reachable server is writable"
        found = f"{roots[0]} is writable, but {primary.doubt_about(situation, roots[0])}" if len(roots) == 1 else found
        yield condition(
            "no_primary",
            "page" if situation.settings.managed else "warning",
            f"there is no primary to follow: {found}. Make exactly one server writable",
        )
    elif situation.primary and situation.primary.group and not situation.primary.group.has_majority:
        message = f"{name} sees no majority of its group, and no other primary answers. Restore the group's quorum"
        yield condition("no_quorum", "page", message)
    if name is None or name not in situation.settings.servers or not situation.settings.managed:
        return
    if broken := situation.state.history.broken:
        effect = "Its writes are barred" if history.bars_writes(situation) else "The cluster is unprotected"
        message = ". ".join(
            [history.describe(broken), f"{effect}, and no replica can follow it", *history.ways_on(situation, broken)]
        )
        yield condition("history_broken", "page", message, name)
    if (by_hand := primary.promoted_by_hand(situation)) and (situation.primary or situation.is_down(name)):
        yield condition("promoted_by_hand", "page", primary.adoption_advice(situation, by_hand), by_hand[0])
    elif repair.closed_by_hand(situation) and situation.state.operation is None:
        message = f"someone has made the primary, {name}, read-only. To undo that, run SET GLOBAL read_only = 0 on it"
        yield condition("primary_read_only", "page", message, name)
    elif (
        situation.primary
        and not situation.primary_is_open
        and not situation.may_repair
        and not history.bars_writes(situation)
    ):
        message = f"{name} has restarted, and stays read-only during the pause; run `tillerman resume {situation.name}`"
        yield condition("primary_read_only", "page", message, name)
    elif cause := death.will_not_open(situation):
        yield condition(
            "no_writer", "page", f"{cause}. If that cannot be mended, run `tillerman failover {situation.name}`", name
        )
    for struck in sorted(server for server in situation.struck if protection.rests_on(situation, server)):
        message = (
            f"{struck} is no longer in the settings file, and stays until another replica acknowledges. "
            f"To go on unprotected, run `tillerman server remove {situation.name} {struck} --accept-data-loss`"
        )
        yield condition("last_acker", "warning", message, struck)
    if (
        situation.primary
        and situation.wants_semi_sync
        and not protection.can_wait_for_acks(situation, situation.primary)
    ):
        fault = "is MariaDB, which waits for one replica only; set acks = 1"
        if not situation.primary.semi_sync.installed:
            fault = "lacks the semi-sync plugins; load semisync_source.so and semisync_replica.so"
        yield condition("semi_sync_missing", "warning", f"{name} {fault}", name)


def _of_writes(situation: Situation) -> Iterator[Event]:
    name = situation.state.primary
    if name not in situation.settings.servers:
        return
    waited = protection.commits_have_waited(situation)
    if situation.primary and waited:
        is_overdue = waited >= situation.settings.degrade_after and not protection.ackers_are_receiving(situation)
        if is_overdue and (way_on := _why_commits_stay_waiting(situation, situation.primary)):
            message = f"commits on {name} wait for an acknowledgement, and {way_on}"
            yield condition("writes_blocked", "page", message, name)
    elif cause := death.stall(situation):
        advice = (
            f". If that cannot be mended, run `tillerman failover {situation.name}`"
            if situation.settings.managed
            else ""
        )
        yield condition("stalled", "page", cause + advice, name)


def _why_commits_stay_waiting(situation: Situation, primary: ServerStatus) -> str | None:
    if not (situation.settings.managed and situation.wants_semi_sync):
        return (
            "tillerman does not manage semi-sync in this cluster. Bring a replica back. Failing that, run "
            f"SET GLOBAL {primary.semi_sync.source_switch} = 0 on the primary, and writes go on without one"
        )
    if not situation.may_repair:
        return f"tillerman is paused until `tillerman resume {situation.name}`. Bring a replica back"
    return "without_ackers is block. Bring a replica back" if situation.settings.without_ackers == "block" else None


def _of_replica(situation: Situation, name: str, status: ServerStatus) -> dict[str, str]:
    """Return the replica's warnings, as a message for each kind."""
    if reason := rebuilds.why_it_needs_a_rebuild(situation, name):
        command = f"tillerman rebuild {situation.name} {name}" + " --accept-data-loss" * (
            name in situation.state.history.strangers
        )
        return {"needs_rebuild": f"{name} needs a rebuild: {reason}. Run `{command}`"}
    track, source, troubles = situation.snapshot.servers[name], status.source, {}
    if source and source.applier_running and not source.delay and situation.is_stuck(name):
        troubles["applier_blocked"] = f"{name} has a backlog, and applies nothing: {source.applier_state}"
    if source and name not in situation.state.channels.interrupted:
        if not source.applier_running and source.applier_error:
            troubles["applier_error"] = f"the applier of {name} has stopped: {source.applier_error}"
            if situation.settings.managed and repair.misses_the_primarys_beat(situation, name):
                troubles["applier_error"] += ". Repair gives it the primary's heartbeat row, and starts it again"
        elif not source.applier_running and situation.is_stuck(name):
            troubles["applier_stopped"] = (
                f"someone has stopped the applier of {name}, and it has a backlog; " + how_to_start_applier(status)
            )
        quiet = (
            situation.primary is not None
            and situation.snapshot.now - track.quiet_since >= 3 * situation.settings.failure_timeout
        )
        if (
            source.receiver_error
            and source.receiver != "running"
            and quiet
            and name not in situation.state.protection.locks.get(situation.primary_name, {})
        ):
            troubles["receiver_error"] = f"{name} cannot receive: {source.receiver_error}"
    return troubles


def _of_upkeep(situation: Situation) -> Iterator[Event]:
    for name, message in scheduled_events.troubles(situation):
        yield condition("scheduled_events", "warning", message, name)
    for name in passwords.refused(situation):
        message = (
            f"{situation.state.primary} refuses the settings' password for "
            f"{situation.settings.replication_account(name)!r}, "
            f"so {name} keeps its old one. Run ALTER USER on the primary, or correct replication_password and reload"
        )
        yield condition("replication_password", "warning", message, name)


def _of_channels(situation: Situation) -> Iterator[Event]:
    for name, stranded in situation.state.channels.stranded.items():
        listed = " and ".join(feed.describe() for feed in stranded)
        message = f"{listed} stayed on {name}, so it no longer feeds the cluster, and {name} does not rejoin"
        yield condition("feed_stranded", "warning", f"{message}; {feeds.left_to_do(situation, name)}", name)
    for name, replica in situation.replicas():
        if (
            replica.has_running_channel
            and replica.semi_sync.replica_on
            and situation.wants_semi_sync
            and situation.settings.managed
        ):
            message = (
                f"{name} acknowledges commits, and runs an outside channel, which the next promotion would break. "
                "Stop that channel until it is no acker, and start it again"
            )
            yield condition("acker_with_channel", "warning", message, name)
    for name in situation.settings.servers:
        if (
            (status := situation.status(name))
            and (stray := feeds.stray_channel(situation, status)) is not None
            and not situation.state.foreign
        ):
            message = f"{name} replicates from a member on the channel {stray!r}, which is not tillerman's"
            yield condition(
                "stray_channel", "warning", f'{message}; give {name} channel = "{stray}", or remove it', name
            )


def _of_errant(situation: Situation) -> Iterator[Event]:
    for name, note in situation.state.errant.notes.items():
        being_replaced = name in situation.state.rebuilds.running or situation.cannot_be_compared(name)
        if name not in situation.others or errant_notes.is_silenced(situation, name) or being_replaced:
            continue
        if name in situation.state.errant.quarantined:
            message = (
                f"{name} is quarantined: it has {note.gtids}, which {situation.state.primary} lacks. "
                f"{_who_may_know(situation, name)}"
            )
            found = condition("quarantined", "warning", message + healing.advice(situation, name), name)
        else:
            message = f"{name} has errant transactions, and will not be promoted: {note.gtids}. "
            found = condition("errant_transactions", "warning", message + healing.advice(situation, name), name)
        # The alert waits briefly for the transactions to be read, because their content decides what to do.
        read = note.finding is not None and (
            name not in situation.state.errant.quarantined or note.finding.saved_to or note.finding.error
        )
        overdue = situation.seconds_since(note.since) >= 3 * situation.settings.failure_timeout
        if errant_notes.is_growing(situation, name):
            due = overdue and situation.seconds_since(note.changed_at) < situation.settings.failure_timeout
        else:
            due = bool(overdue or (read and not healing.will_heal(situation, name)))
        if due or found.condition in situation.state.announced.conditions:
            yield found


def _who_may_know(situation: Situation, name: str) -> str:
    last = situation.snapshot.servers[name].last
    if last is None or last.status.source:
        return ""
    hole = "it was shut down without offline_mode" if last.status.flavor == "mysql" else "someone sent a KILL"
    otherwise = "the cluster was unprotected, or the loss was accepted"
    return f"Clients may have seen them succeed if {hole} while they waited, {otherwise}. "
