"""The acker set, barriers and `degrade`.

While the cluster is protected, two things hold:
- every replica that can acknowledge a commit is in the stored set;
- every acknowledged write has reached `acks` members of the set.
So any `members - acks + 1` proven members hold all acknowledged writes between them.
"""

from collections.abc import Iterable
from dataclasses import replace

from tillerman_controller.model.changes import CommitRow, ReleaseReceived
from tillerman_controller.model.operation import Request
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Barrier
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerStatus

# A commit that has waited this long with ackers connected may have missed its acknowledgement.
_NUDGE_AFTER_POLLS = 3
# In units of failure_timeout: when a primary that shows no commit is sent one, and when protection runs out.
_PROBE_AFTER, _RUNS_OUT_AFTER = 0.5, 2


def wanted_ackers(s: Situation) -> set[str]:
    """The reachable replicas that should acknowledge."""
    if not s.lossless:
        return set()
    able = {name for name in s.others if not ReplicaAssessment(s, name).obstacle_to_acknowledging()}
    clean = {name for name in able if not s.errant(name)}
    return clean if len(clean) >= s.settings.acks else able


def connected_ackers(s: Situation) -> list[str]:
    return [
        name
        for name, status in s.replicas()
        if name in s.state.protection.ackers
        and status.source
        and status.source.receiver == "running"
        and status.semi_sync.replica_on
    ]


def is_proven(s: Situation, name: str) -> bool:
    """Whether this acker still holds everything that it has acknowledged."""
    acker, status = s.state.protection.ackers.get(name), s.status(name)
    if acker is None or status is None or acker.standing == "joining":
        return False
    lost_ground = s.snapshot.servers[name].lost_ground_at is not None
    if s.state.tenure.revoked and name in s.state.channels.interrupted:
        # The failover itself may have pointed it at a donor, with semi-sync off.
        return acker.boot == status.boot and not lost_ground
    # Servers boot with semi-sync off, which shows even a restart within one second.
    switched_off = acker.standing == "proven" and not status.semi_sync.replica_on
    restarted = acker.boot != status.boot or (switched_off and name in wanted_ackers(s))
    return not (restarted or lost_ground) and s.follows_primary(status)


def review(s: Situation) -> Situation:
    if not (s.settings.managed and s.lossless):
        return s.storing(s.state.protection.left_alone())
    s = note_relay_logs(_review_members(s))
    primary = s.settled(s.state.primary)
    if primary is None:
        return s
    if s.state.protection.semi_sync == "as_found":
        if primary.semi_sync.source_on:
            # Nothing more in this pass, so that a degrade that follows is a change, and is paged.
            return s.storing(s.state.protection.with_semi_sync("strict")) if _may_make_strict(s, primary) else s
        s = s.storing(replace(s.state.protection, semi_sync="off"))
    s = _review_semi_sync(s, primary)
    s = _review_degrade(s, primary)
    barrier = current_barrier(s)
    can_pass = is_lossless(s, primary) and not evidence_has_run_out(s)
    return _pass_barrier(s, primary, barrier) if barrier and can_pass else s


def _may_make_strict(s: Situation, primary: ServerStatus) -> bool:
    """Semi-sync that is found on stays on, since to turn it off releases the commits that wait.

    A laxer one is left as it is while to make it strict would stop writes that flow.
    """
    found = primary.semi_sync
    is_as_strict = found.source_lossless and found.wait_count >= s.settings.acks
    stops_nothing = is_as_strict or _enough_keep_up(s) or commits_have_waited(s) >= s.settings.failure_timeout
    return can_wait_for_acks(s, primary) and (stops_nothing or s.settings.without_ackers == "block")


def _unproven_for(s: Situation) -> float:
    """In units of failure_timeout."""
    track = s.primary_track
    if track.status is None or track.last is None or track.unproven_since is None:
        return 0.0
    return (track.last.answered_at - track.unproven_since) / s.settings.failure_timeout


def evidence_has_run_out(s: Situation) -> bool:
    """The primary may be taking commits, and not even tillerman's own was seen to be logged and acknowledged."""
    return _unproven_for(s) >= _RUNS_OUT_AFTER


def probe_to_commit(s: Situation) -> CommitRow | None:
    """Any commit is evidence, so a primary with clients or pt-heartbeat is sent none."""
    is_due = s.primary is not None and s.primary_is_open and _unproven_for(s) >= _PROBE_AFTER
    if not (is_due and s.settings.manages_replication and s.state.journal_epoch == s.state.epoch):
        return None
    return CommitRow(s.primary_name, s.state.epoch, s.state.protection.barrier_round, is_journal=False, is_probe=True)


def is_lossless(s: Situation, primary: ServerStatus) -> bool:
    semi_sync = primary.semi_sync
    return not s.state.protection.degraded and semi_sync.source_lossless and semi_sync.wait_count == s.settings.acks


def without_proof(s: Situation, names: Iterable[str]) -> Situation:
    """These replicas are about to lose their relay logs, so they prove nothing until a barrier."""
    ackers = dict(s.state.protection.ackers)
    for name in ackers.keys() & set(names):
        ackers[name] = replace(ackers[name], boot=None) if ackers[name].standing == "leaving" else Acker()
    return s if ackers == s.state.protection.ackers else s.storing(s.state.protection.with_ackers(ackers))


def _review_members(s: Situation) -> Situation:
    wanted = wanted_ackers(s)
    ackers = dict(s.state.protection.ackers)
    protected = s.state.protection.protected
    locked_out = s.state.protection.locks.get(s.primary_name, {})
    for name in ackers.keys() - set(s.others):
        # Taken out of the settings. Whether it still acknowledges shows in the primary's client count.
        ackers[name] = Acker(standing="leaving")
    for name in s.others:
        status, acker = s.settled(name), ackers.get(name)
        if status is None:
            continue
        if acker is None:
            intrudes = status.can_acknowledge and s.follows_primary(status) and name not in locked_out
            protected = protected and not intrudes
            # Until it has passed a barrier, a new member stands in the way of a failover.
            if intrudes or (name in wanted and s.primary and (not protected or _keeps_up(s, name))):
                ackers[name] = Acker()
        elif name not in wanted and not status.can_acknowledge:
            ackers[name] = replace(acker, standing="leaving") if is_proven(s, name) else Acker(standing="leaving")
        elif not is_proven(s, name) or (acker.standing == "leaving" and s.primary):
            ackers[name] = Acker()
    if not protected:
        # The barrier that protects the cluster again will be passed without them.
        ackers = {name: acker for name, acker in ackers.items() if acker.standing != "leaving"}
    if ackers == s.state.protection.ackers:
        return s
    return s.storing(replace(s.state.protection.with_ackers(ackers), protected=protected))


def note_relay_logs(s: Situation) -> Situation:
    """Store the marks of each relay log that has been watched without a break, for the next controller to check."""
    changed = {
        name: marks
        for name, acker in s.state.protection.ackers.items()
        if name in s.others
        and (marks := sorted(s.snapshot.servers[name].relay_log_marks)) != acker.relay_log_marks
        and is_proven(s, name)
    }
    return s.storing(s.state.protection.with_marks(changed)) if changed else s


def _review_semi_sync(s: Situation, primary: ServerStatus) -> Situation:
    """Protection is observed, not believed."""
    semi_sync = primary.semi_sync
    counter_moved = semi_sync.unacknowledged_commits != s.state.protection.unacknowledged_commits
    if primary.read_only and not s.primary_is_open:
        # It has taken no client's write since it started, so the ackers still hold them all.
        return s.storing(s.state.protection.counting_from(semi_sync.unacknowledged_commits)) if counter_moved else s
    # A replica that reconnects is counted twice for a moment, so one look is not enough.
    before = s.primary_track.previous
    stranger = all(
        _has_strangers(s, one, s.state.protection.ackers) for one in (primary, before.status if before else primary)
    )
    doubt = not is_lossless(s, primary) or stranger or evidence_has_run_out(s)
    if (counter_moved and not doubt) or (doubt and (s.state.protection.protected or current_barrier(s))):
        return s.storing(s.state.protection.counting_from(semi_sync.unacknowledged_commits).unprotected())
    return s


def _has_strangers(s: Situation, primary: ServerStatus, members: Iterable[str]) -> bool:
    """More replicas acknowledge than there are members connected."""
    ids = {s.state.members.server_ids.get(name) for name in members}
    return primary.semi_sync.clients > sum(follower in ids for follower in primary.followers)


def _review_degrade(s: Situation, primary: ServerStatus) -> Situation:
    if not s.may_repair:
        return s
    if s.state.protection.degraded:
        blocks = s.settings.without_ackers == "block" and s.state.journal_epoch > 0
        may_wait_again = can_wait_for_acks(s, primary) and (_enough_keep_up(s) or blocks)
        return s.storing(s.state.protection.with_semi_sync("strict")) if may_wait_again else s
    waited_out = commits_have_waited(s) >= s.settings.degrade_after and not ackers_are_receiving(s)
    sent_away = any(map(s.is_away, s.state.protection.ackers)) and len(staying(s)) < s.settings.acks
    if s.settings.without_ackers == "degrade" and (waited_out or sent_away):
        return s.storing(s.state.protection.with_semi_sync("off"))
    return s


def _enough_keep_up(s: Situation) -> bool:
    in_service = [name for name in connected_ackers(s) if not (s.is_away(name) or s.is_quarantined(name))]
    return sum(_keeps_up(s, name) for name in in_service) >= s.settings.acks


def ackers_are_receiving(s: Situation) -> bool:
    """A large transaction takes its time to arrive. It is an acker that receives nothing which is missing."""
    arriving = [
        name
        for name in connected_ackers(s)
        if (at := s.snapshot.servers[name].received_at) is not None and s.snapshot.now - at < s.settings.degrade_after
    ]
    return len({*arriving, *(_have_all_that_waits(s) if arriving else ())}) >= s.settings.acks


def _have_all_that_waits(s: Situation) -> list[str]:
    logged = s.primary.executed | s.primary.in_flight if s.primary else None
    return [
        name
        for name in connected_ackers(s)
        if logged and not s.is_quarantined(name) and (status := s.settled(name)) and s.has_got(name, status, logged)
    ]


def release_of_received(s: Situation, primary: ServerStatus) -> ReleaseReceived | None:
    """An acker that received a commit before it was one never acknowledges it. On MySQL the next commit mends that."""
    if primary.flavor != "mariadb" or commits_have_waited(s) < s.settings.failure_timeout:
        return None
    # If the link was cut with the acknowledgement on its way, a release would only end the cluster's protection.
    holders = [name for name in _have_all_that_waits(s) if _hears_the_primary(s, name)]
    return ReleaseReceived(s.primary_name, primary.executed) if holders else None


def _hears_the_primary(s: Situation, name: str) -> bool:
    return s.snapshot.now - s.snapshot.servers[name].quiet_since < s.settings.failure_timeout / 2


def can_wait_for_acks(s: Situation, primary: ServerStatus) -> bool:
    return primary.semi_sync.installed and (primary.flavor == "mysql" or s.settings.acks == 1)


def staying(s: Situation) -> set[str]:
    return {
        name for name, acker in s.state.protection.ackers.items() if acker.standing != "leaving" and not s.is_away(name)
    }


def rests_on(s: Situation, name: str) -> bool:
    """It acknowledges now, and too few others do."""
    at_work = staying(s) & set(connected_ackers(s))
    return name in at_work and not s.state.protection.degraded and len(at_work) <= s.settings.acks


def commits_have_waited(s: Situation) -> float:
    track = s.primary_track
    if track.status is None or track.last is None or track.waiting_since is None:
        return 0.0
    return track.last.answered_at - track.waiting_since


def _keeps_up(s: Situation, name: str) -> bool:
    """Waiting for this replica would not hold commits up."""
    primary, status = s.primary_track, s.settled(name)
    if status is None or primary.previous is None:
        return False
    return _hears_the_primary(s, name) and s.has_got(name, status, primary.previous.status.executed)


def current_barrier(s: Situation) -> Barrier | None:
    barrier = s.snapshot.barrier
    if barrier and (barrier.epoch, barrier.round) == (s.state.epoch, s.state.protection.barrier_round):
        return barrier
    return None


def _pass_barrier(s: Situation, primary: ServerStatus, barrier: Barrier) -> Situation:
    sample = s.primary_track.last
    if sample is None or sample.asked_at < barrier.committed_at:
        return s  # Semi-sync has to be seen on after the barrier too.
    holders = {
        name: status
        for name, status in s.replicas()
        if s.settled(name)
        and not s.is_quarantined(name)
        and (acker := s.state.protection.ackers.get(name))
        and acker.standing != "leaving"
        and status.semi_sync.replica_on
        and s.snapshot.servers[name].lost_ground_at is None
        and s.has_got(name, status, barrier.position)
    }
    if len(holders) < s.settings.acks:
        return s
    ackers = s.state.protection.ackers | {
        name: Acker(standing="proven", boot=one.boot, relay_log_marks=sorted(s.snapshot.servers[name].relay_log_marks))
        for name, one in holders.items()
    }
    kept = {name: acker for name, acker in ackers.items() if acker.standing != "leaving"}
    if _has_strangers(s, primary, kept):
        return s.storing(replace(s.state.protection, ackers=ackers))
    return s.storing(replace(s.state.protection, ackers=kept, protected=True, protected_acks=s.settings.acks))


def row_to_commit(s: Situation) -> CommitRow | None:
    """The journal row once per epoch, and a barrier whenever something waits for one."""
    primary, name = s.settled(s.state.primary), s.state.primary
    if primary is None or name is None or (primary.read_only and has_old_source(s, primary)):
        return None
    is_as_meant = not primary.semi_sync.source_on if s.state.protection.degraded else is_lossless(s, primary)
    if s.lossless and not (is_as_meant or s.state.protection.semi_sync == "as_found"):
        return None
    row = CommitRow(name, s.state.epoch, s.state.protection.barrier_round, is_journal=False)
    can_pass = not s.state.protection.degraded and len(connected_ackers(s)) >= s.settings.acks
    if can_pass and commits_have_waited(s) >= _NUDGE_AFTER_POLLS * s.settings.poll_interval:
        return row if len(_have_all_that_waits(s)) >= s.settings.acks else None
    if s.state.journal_epoch < s.state.epoch:
        if s.settings.without_ackers == "block" and not (s.state.protection.degraded or can_pass):
            return None  # It would only wait, and hold up a clone.
        return replace(row, is_journal=True) if not (primary.read_only and s.primary_is_open) else None
    unsettled = any(acker.standing != "proven" for acker in s.state.protection.ackers.values())
    wanted = (
        unsettled or not s.state.protection.protected or s.state.protection.protected_acks != s.settings.acks
    ) and not _has_strangers(s, primary, s.state.protection.ackers)
    return row if can_pass and wanted and not primary.read_only and current_barrier(s) is None else None


def why_unprotected(s: Situation) -> str:
    if s.state.protection.degraded:
        return "semi-sync is off for want of ackers"
    if evidence_has_run_out(s):
        return f"no commit on {s.state.primary} is seen to be logged and acknowledged, not even tillerman's own"
    if s.primary and _has_strangers(s, s.primary, s.state.protection.ackers.keys() & set(s.others)):
        return "a replica that is no member acknowledges commits; turn its semi-sync off, and restart its receiver"
    return "no barrier has passed yet"


def has_old_source(s: Situation, primary: ServerStatus) -> bool:
    """A replica that has just been promoted followed a member, however it spells that. Any other source is a feed."""
    promoted = s.state.operation is not None and s.state.operation.kind in ("failover", "switchover")
    was_a_replica = promoted and not s.primary_is_open
    return primary.source is not None and (was_a_replica or s.source_of(primary) is not None)


def check_can_spare(s: Situation, name: str, request: Request) -> None:
    """Refuse to take away an acker that the cluster's protection rests on."""
    others = staying(s) & set(connected_ackers(s)) - {name}
    if name not in staying(s) or s.state.protection.degraded or len(others) >= s.settings.acks:
        return
    if s.settings.without_ackers == "block":
        raise Refused("last_acker", f"without {name} no commit could be acknowledged, and without_ackers is block")
    if not request.accept_data_loss:
        message = f"without {name} the cluster is unprotected; to go on regardless, add --accept-data-loss"
        raise Refused("last_acker", message)
