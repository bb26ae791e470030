"""Takes an unreachable acker out of the set, by locking its own replication account on the primary."""

from tillerman_controller.model.changes import SetLock
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Acker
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
    return account in (s.settings.user, *(one.user for one in consumers.of(s, s.state.primary or "")))


def review(s: Situation) -> Situation:
    """A lock is stored before it is made, and forgotten only once it is lifted."""
    locks = {
        server: {
            replica: account
            for replica, account in held.items()
            if not (_is_locked(s, server, replica) is False and s.status(replica))
        }
        for server, held in s.state.locks.items()
        if server in s.settings.servers
    }
    primary = s.state.primary
    if primary and s.may_repair:
        due = {name: s.settings.replication_account(name) for name in s.state.ackers if _is_due(s, name)}
        locks[primary] = locks.get(primary, {}) | due
    locks = inherited(locks, primary, [name for name in s.others if name in s.state.half_rebuilt])
    s = s.storing(locks={server: held for server, held in locks.items() if held})
    out = {name: Acker(standing="leaving") for name in _to_evict(s) if _is_locked(s, primary or "", name)}
    out |= {name: Acker(standing="leaving") for name in s.struck if _is_given_up(s, name)}
    return protection.new_round(s, ackers=s.state.ackers | out) if out else s


def _is_given_up(s: Situation, name: str) -> bool:
    """To strike a dead acker from the file is a person's word that it is gone. That counts where no lock can be had."""
    acker = s.state.ackers.get(name)
    has_no_account = not s.settings.replication_account(name) or shares_account(s, name)
    return acker is not None and acker.standing != "leaving" and s.is_down(name) and has_no_account


def inherited(locks: dict[str, dict[str, str]], primary: str | None, copies: list[str]) -> dict[str, dict[str, str]]:
    """A copy has the primary's accounts as they were at some moment while it was made, locked or not."""
    return locks | {name: locks.get(name, {}) | locks.get(primary or "", {}) for name in copies}


def next_change(s: Situation, server: str) -> SetLock | None:
    for replica, account in s.state.locks.get(server, {}).items():
        if server == s.state.primary and replica in _to_evict(s):
            return SetLock(server, s.state.epoch, replica, account, locked=True)
        if _may_let_in(s, server, replica):
            return SetLock(server, s.state.epoch, replica, account, locked=False)
    return None


def _is_locked(s: Situation, server: str, replica: str) -> bool | None:
    return s.snapshot.locked.get((s.state.epoch, server, replica))


def _is_due(s: Situation, name: str) -> bool:
    track = s.snapshot.servers.get(name)
    if track is None or track.failure is None or s.state.ackers[name].standing == "leaving":
        return False
    unanswered = s.snapshot.now - track.failing_since >= s.settings.evict_after
    enough_others = s.primary_is_open and len(protection.connected_ackers(s)) >= s.settings.acks
    return unanswered and enough_others and not shares_account(s, name)


def _to_evict(s: Situation) -> list[str]:
    return [
        name
        for name in s.state.locks.get(s.state.primary or "", {})
        if (acker := s.state.ackers.get(name)) and acker.standing != "leaving" and s.status(name) is None
    ]


def _may_let_in(s: Situation, server: str, replica: str) -> bool:
    status, acker = s.settled(replica), s.state.ackers.get(replica)
    if status is None or s.is_quarantined(replica):
        return False
    if server != s.state.primary:
        # A former primary may hold transactions that the cluster has left behind.
        return s.source_of(status) != server
    return not status.can_acknowledge or (acker is not None and acker.standing != "leaving")
