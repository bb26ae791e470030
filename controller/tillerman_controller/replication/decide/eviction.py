"""Takes an unreachable acker out of the set, by locking its own replication account on the primary."""

from dataclasses import replace

from tillerman_controller.model.changes import SetLock
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import protection
from tillerman_controller.rules import consumers


def shares_account(s: Situation, name: str) -> bool:
    """A lock would then shut another reader of the binlog out too, or miss this one."""
    account = s.settings.replication_account(name)
    for other, track in s.snapshot.servers.items():
        in_use = track.last.status.source.user if track.last and track.last.status.source else None
        if other == name and in_use not in (account, None):
            return True
        if other != name and account in (s.settings.replication_account(other), in_use):
            return True
    return account in (s.settings.user, *(one.user for one in consumers.of(s, s.primary_name)))


def review(s: Situation) -> Situation:
    """A lock is stored before it is made, and forgotten only once it is lifted."""
    locks = {
        server: {
            replica: account
            for replica, account in held.items()
            if not (_is_locked(s, server, replica) is False and s.status(replica))
        }
        for server, held in s.state.protection.locks.items()
        if server in s.settings.servers
    }
    primary = s.state.primary
    if primary and s.may_repair:
        due = {name: s.settings.replication_account(name) for name in s.state.protection.ackers if _is_due(s, name)}
        locks[primary] = locks.get(primary, {}) | due
    copies = [name for name in s.others if name in s.state.rebuilds.half_done]
    s = s.storing(replace(s.state.protection, locks=locks).with_locks_copied(primary, copies))
    out = {name: Acker(standing="leaving") for name in _to_evict(s) if _is_locked(s, primary or "", name)}
    out |= {name: Acker(standing="leaving") for name in s.struck if _is_given_up(s, name)}
    return s.storing(s.state.protection.with_ackers(s.state.protection.ackers | out)) if out else s


def _is_given_up(s: Situation, name: str) -> bool:
    """To strike a dead acker from the file is a person's word that it is gone. That counts where no lock can be had."""
    acker = s.state.protection.ackers.get(name)
    has_no_account = not s.settings.replication_account(name) or shares_account(s, name)
    return acker is not None and acker.standing != "leaving" and s.is_down(name) and has_no_account


def next_change(s: Situation, server: str) -> SetLock | None:
    for replica, account in s.state.protection.locks.get(server, {}).items():
        if server == s.state.primary and replica in _to_evict(s):
            return SetLock(server, s.state.epoch, replica, account, locked=True)
        if _may_let_in(s, server, replica):
            return SetLock(server, s.state.epoch, replica, account, locked=False)
    return None


def _is_locked(s: Situation, server: str, replica: str) -> bool | None:
    return s.snapshot.locked.get((s.state.epoch, server, replica))


def _is_due(s: Situation, name: str) -> bool:
    track = s.snapshot.servers.get(name)
    if track is None or track.failure is None or s.state.protection.ackers[name].standing == "leaving":
        return False
    unanswered = s.snapshot.now - track.failing_since >= s.settings.evict_after
    enough_others = s.primary_is_open and len(protection.connected_ackers(s)) >= s.settings.acks
    return unanswered and enough_others and not shares_account(s, name)


def _to_evict(s: Situation) -> list[str]:
    return [
        name
        for name in s.state.protection.locks.get(s.primary_name, {})
        if (acker := s.state.protection.ackers.get(name)) and acker.standing != "leaving" and s.status(name) is None
    ]


def _may_let_in(s: Situation, server: str, replica: str) -> bool:
    status, acker = s.settled(replica), s.state.protection.ackers.get(replica)
    if status is None or s.is_quarantined(replica):
        return False
    if server != s.state.primary:
        # A former primary may hold transactions that the cluster has left behind.
        return s.source_of(status) != server
    return not status.can_acknowledge or (acker is not None and acker.standing != "leaving")
