"""Brings the replicas over to a new replication password, one at a time.

A replica does not show its password, and goes on with a connection that it made under the old one. So the store
remembers a fingerprint of what each was given.
"""

from collections.abc import Iterator
from dataclasses import replace

from tillerman_controller.model.changes import TryLogin
from tillerman_controller.model.members import GivenPassword
from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ServerStatus

# In units of failure_timeout.
_A_LOGIN_HOLDS_FOR = 3


def review(s: Situation) -> Situation:
    if not s.settings.manages_replication:
        return s
    given = {}
    for name in s.others:
        account, wanted = s.settings.replication_account(name), s.settings.password_fingerprint(name)
        if s.snapshot.passwords_given.get(name) == wanted:
            given[name] = GivenPassword(account=account, fingerprint=wanted)
        else:
            given[name] = s.state.channels.passwords.get(name) or GivenPassword(
                account=account, fingerprint=wanted, assumed=True
            )
    return s.storing(replace(s.state.channels, passwords=given))


def is_due(s: Situation, name: str, status: ServerStatus) -> bool:
    """Whether to give this replica the password now."""
    if not _is_next(s, name, status):
        return False
    login = _login(s, name)
    is_cut_off = status.source is not None and status.source.receiver != "running"
    others = [other for other in _connected(s) if other != name and other in s.state.protection.ackers]
    can_be_spared = name not in s.state.protection.ackers or len(others) >= s.settings.acks
    return login == "accepted" or (login == "unknown" and (is_cut_off or can_be_spared))


def next_change(s: Situation, name: str, status: ServerStatus) -> TryLogin | None:
    """A replica that works is not given a password which the primary is known to refuse."""
    is_untried = _is_next(s, name, status) and _login(s, name) is None
    return TryLogin(name, s.primary_name) if is_untried else None


def refused(s: Situation) -> Iterator[str]:
    for name, (_, result) in s.snapshot.logins.items():
        if result == "refused" and name in s.others and (status := s.status(name)) and _is_outdated(s, name, status):
            yield name


def _login(s: Situation, name: str) -> str | None:
    tried_at, result = s.snapshot.logins.get(name, (None, None))
    is_fresh = tried_at is not None and s.snapshot.now - tried_at < _A_LOGIN_HOLDS_FOR * s.settings.failure_timeout
    return result if is_fresh else None


def _is_outdated(s: Situation, name: str, status: ServerStatus) -> bool:
    given = s.state.channels.passwords.get(name)
    if given is None or status.source is None or name in s.struck:
        return False
    return given.fingerprint != s.settings.password_fingerprint(name) or (
        given.assumed and status.source.password_refused
    )


def _connected(s: Situation) -> list[str]:
    return [name for name, status in s.replicas() if status.source and status.source.receiver == "running"]


def _is_next(s: Situation, name: str, status: ServerStatus) -> bool:
    if status.source is None or not _is_outdated(s, name, status) or s.primary is None or s.state.operation:
        return False
    if status.flavor == "mariadb" and not status.has_applied(s.primary.purged):
        return False  # It would discard its relay log, and could not fetch that again.
    if status.source.receiver != "running":
        return True
    in_service = [(other, one) for other, one in s.replicas() if not (s.is_away(other) or s.is_quarantined(other))]
    waiting = [other for other, one in in_service if _is_outdated(s, other, one) and other in _connected(s)]
    one_failed = any(one.source and one.source.password_refused for _, one in in_service)
    is_settling = any(
        other in s.state.channels.interrupted
        or ((acker := s.state.protection.ackers.get(other)) and acker.standing != "proven")
        for other, _ in in_service
    )
    return not (one_failed or is_settling) and waiting[:1] in ([name], [])
