"""Which replicas are in the stored set of ackers, and which of them still hold all that they have acknowledged."""

from collections.abc import Iterable
from dataclasses import replace

from tillerman_controller.model.operation import Request
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import acknowledgements
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal

# In seconds. A server gives its start time only to the second.
_START_TIMES_DIFFER_AFTER = 1.0


def wanted_ackers(situation: Situation) -> set[str]:
    """The reachable replicas that should acknowledge. One with a shortcoming does only if the others are too few."""
    if not situation.wants_semi_sync:
        return set()
    assessed, acks = {name: ReplicaAssessment(situation, name) for name in situation.others}, situation.settings.acks
    able = {name for name, replica in assessed.items() if not replica.bar_to_acknowledging()}
    sound = {name for name in able if not assessed[name].shortcoming_as_acker()}
    # Without a primary nobody hears one. While it lives, only a replica that hears it can stand in for another.
    if (
        sum(acknowledgements.hears_the_primary(situation, name) or not situation.primary_is_open for name in sound)
        >= acks
    ):
        return sound
    clean = {name for name in able if not situation.errant(name)}
    return clean if len(clean) >= acks else able


def is_proven(situation: Situation, name: str) -> bool:
    """Whether this acker still holds everything that it has acknowledged."""
    acker, status = situation.state.protection.ackers.get(name), situation.status(name)
    if acker is None or status is None or acker.boot is None:
        return False
    lost_ground = situation.snapshot.servers[name].lost_ground_at is not None
    if situation.state.tenure.revoked and name in situation.state.channels.interrupted:
        # The failover itself may have pointed this replica at a donor, with semi-sync off.
        return acker.boot == status.boot and not lost_ground
    # Servers start with semi-sync off, which reveals even a restart too quick to change the start time.
    switched_off = acker.standing == "proven" and not status.semi_sync.replica_on
    restarted = acker.boot != status.boot or (switched_off and name in wanted_ackers(situation))
    return not (restarted or lost_ground) and situation.follows_primary(status)


def without_proof(situation: Situation, names: Iterable[str]) -> Situation:
    """Mark these ackers unproven until the next barrier, because they are about to lose their relay logs."""
    protection = situation.state.protection
    ackers = dict(protection.ackers)
    for name in ackers.keys() & set(names):
        ackers[name] = replace(ackers[name], boot=None) if ackers[name].standing == "leaving" else Acker()
    return situation if ackers == protection.ackers else situation.with_parts(protection.with_ackers(ackers))


def review_members(situation: Situation) -> Situation:
    wanted = wanted_ackers(situation)
    ackers = dict(situation.state.protection.ackers)
    protected = situation.state.protection.protected
    locked_out = situation.locked_out
    for name in ackers.keys() - set(situation.others):
        # It was removed from the settings. The primary's count of semi-sync clients shows if it still acknowledges.
        ackers[name] = Acker(standing="leaving")
    for name in situation.others:
        status, acker = situation.settled(name), ackers.get(name)
        if status is None:
            continue
        if acker is None:
            intrudes = status.can_acknowledge and situation.follows_primary(status) and name not in locked_out
            protected = protected and not intrudes
            # A protected cluster admits only a replica that keeps up, since an unproven acker can block a failover.
            if intrudes or (name in wanted and situation.primary and not protected):
                ackers[name] = Acker()
            elif name in wanted and situation.primary and acknowledgements.keeps_up(situation, name):
                ackers |= _let_in(situation, name, status)
        elif name not in wanted and not status.can_acknowledge:
            ackers[name] = (
                replace(acker, standing="leaving") if is_proven(situation, name) else Acker(standing="leaving")
            )
        elif not is_proven(situation, name) or (acker.standing == "leaving" and situation.primary):
            ackers[name] = Acker()
    if not protected:
        # Drop the leaving ackers now, because the barrier that restores protection will be passed without them.
        ackers = {name: acker for name, acker in ackers.items() if acker.standing != "leaving"}
    if ackers == situation.state.protection.ackers:
        return situation
    return situation.with_parts(replace(situation.state.protection.with_ackers(ackers), protected=protected))


def _let_in(situation: Situation, name: str, status: ServerStatus) -> dict[str, Acker]:
    """A newcomer has acknowledged nothing, and so has lost nothing. A failover need not wait for its first barrier.

    That holds only if a restart would show. So a server that has just appeared waits, unless commits need it.
    """
    track = situation.snapshot.servers[name]
    if situation.snapshot.now - track.watched_since >= _START_TIMES_DIFFER_AFTER and not status.can_acknowledge:
        return {name: Acker(boot=status.boot, relay_log_marks=sorted(track.relay_log_marks))}
    return {name: Acker()} if acknowledgements.is_unheard(situation) or status.can_acknowledge else {}


def note_relay_logs(situation: Situation) -> Situation:
    """Store the marks of each relay log that has been watched without a break, for the next controller to check."""
    changed = {
        name: marks
        for name, acker in situation.state.protection.ackers.items()
        if name in situation.others
        and (marks := sorted(situation.snapshot.servers[name].relay_log_marks)) != acker.relay_log_marks
        and is_proven(situation, name)
    }
    return situation.with_parts(situation.state.protection.with_marks(changed)) if changed else situation


def staying(situation: Situation) -> set[str]:
    return {
        name
        for name, acker in situation.state.protection.ackers.items()
        if acker.standing != "leaving" and not situation.is_away(name)
    }


def rests_on(situation: Situation, name: str) -> bool:
    """Whether this acker is connected, and too few ackers would be left without it."""
    at_work = staying(situation) & set(acknowledgements.connected_ackers(situation))
    return name in at_work and not situation.state.protection.degraded and len(at_work) <= situation.settings.acks


def check_can_spare(situation: Situation, name: str, request: Request) -> None:
    """Refuse to take away an acker that the cluster's protection rests on."""
    others = staying(situation) & set(acknowledgements.connected_ackers(situation)) - {name}
    if name not in staying(situation) or situation.state.protection.degraded or len(others) >= situation.settings.acks:
        return
    if situation.settings.without_ackers == "block":
        raise Refusal.LAST_ACKER_UNDER_BLOCK(server=name)
    if not request.accept_data_loss:
        raise Refusal.LAST_ACKER(server=name)
