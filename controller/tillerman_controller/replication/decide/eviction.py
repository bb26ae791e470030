"""Takes an unreachable acker out of the set, by locking its own replication account on the primary."""

from dataclasses import replace

from tillerman_controller.model.changes import SetLock
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import acknowledgements, chains
from tillerman_controller.rules import consumers


def shares_account(situation: Situation, name: str) -> bool:
    """Whether locking the replica's account would also shut out another binlog reader, or would miss this replica."""
    settings = situation.settings
    account = settings.replication_account(name)
    for other, track in situation.snapshot.servers.items():
        in_use = track.last.status.source.user if track.last and track.last.status.source else None
        if other == name and in_use not in (account, None):
            return True
        if other != name and account in (settings.replication_account(other), in_use):
            return True
    return account in (settings.user, *(reader.user for reader in consumers.of(situation, situation.primary_name)))


def review(situation: Situation) -> Situation:
    """Update the locks and the evicted ackers. A lock is stored before it is made, and dropped once it is lifted."""
    locks = {
        server: {
            replica: account
            for replica, account in held.items()
            if not (_is_locked(situation, server, replica) is False and situation.status(replica))
        }
        for server, held in situation.state.protection.locks.items()
        if server in situation.settings.servers
    }
    primary = situation.state.primary
    if primary and situation.may_repair:
        due = {
            name: situation.settings.replication_account(name)
            for name in situation.state.protection.ackers
            if _is_due(situation, name)
        }
        locks[primary] = locks.get(primary, {}) | due
    copies = [name for name in situation.others if name in situation.state.rebuilds.half_done]
    situation = situation.with_parts(
        replace(situation.state.protection, locks=locks).with_locks_copied(primary, copies)
    )
    out = {
        name: Acker(standing="leaving") for name in _to_evict(situation) if _is_locked(situation, primary or "", name)
    }
    out |= {name: Acker(standing="leaving") for name in situation.struck if _is_given_up(situation, name)}
    return (
        situation.with_parts(situation.state.protection.with_ackers(situation.state.protection.ackers | out))
        if out
        else situation
    )


def _is_given_up(situation: Situation, name: str) -> bool:
    """Whether an acker that was deleted from the file is down and has no account to lock, so is taken as gone."""
    acker = situation.state.protection.ackers.get(name)
    has_no_account = not situation.settings.replication_account(name) or shares_account(situation, name)
    return acker is not None and acker.standing != "leaving" and situation.is_down(name) and has_no_account


def next_change(situation: Situation, server: str) -> SetLock | None:
    for replica, account in situation.state.protection.locks.get(server, {}).items():
        if server == situation.state.primary and replica in _to_evict(situation):
            return SetLock(server, situation.state.epoch, replica, account, locked=True)
        if _may_let_in(situation, server, replica):
            return SetLock(server, situation.state.epoch, replica, account, locked=False)
    return None


def _is_locked(situation: Situation, server: str, replica: str) -> bool | None:
    return situation.snapshot.locked.get((situation.state.epoch, server, replica))


def _is_due(situation: Situation, name: str) -> bool:
    track = situation.snapshot.servers.get(name)
    if track is None or track.failure is None or situation.state.protection.ackers[name].standing == "leaving":
        return False
    unanswered = situation.snapshot.now - track.failing_since >= situation.settings.evict_after
    enough_others = (
        situation.primary_is_open and len(acknowledgements.connected_ackers(situation)) >= situation.settings.acks
    )
    return unanswered and enough_others and not shares_account(situation, name)


def _to_evict(situation: Situation) -> list[str]:
    stored = situation.state.protection
    return [
        name
        for name in situation.locked_out
        if (acker := stored.ackers.get(name)) and acker.standing != "leaving" and situation.status(name) is None
    ]


def _may_let_in(situation: Situation, server: str, replica: str) -> bool:
    status, acker = situation.settled(replica), situation.state.protection.ackers.get(replica)
    if status is None or situation.is_quarantined(replica):
        return False
    if server != situation.state.primary:
        # Keep the lock while the replica points at this former primary, which may have abandoned transactions.
        return situation.source_of(status) != server or chains.detour(situation, replica) == server
    return not status.can_acknowledge or (acker is not None and acker.standing != "leaving")
