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


def review(situation: Situation) -> Situation:
    if not situation.settings.manages_replication:
        return situation
    given = {}
    for name in situation.others:
        account, wanted = situation.settings.replication_account(name), situation.settings.password_fingerprint(name)
        if situation.snapshot.passwords_given.get(name) == wanted:
            given[name] = GivenPassword(account=account, fingerprint=wanted)
        else:
            given[name] = situation.state.channels.passwords.get(name) or GivenPassword(
                account=account, fingerprint=wanted, assumed=True
            )
    return situation.with_parts(replace(situation.state.channels, passwords=given))


def is_due(situation: Situation, name: str, status: ServerStatus) -> bool:
    """Whether to give this replica the password now."""
    if not _is_next(situation, name, status):
        return False
    login = _login(situation, name)
    is_cut_off = status.source is not None and status.source.receiver != "running"
    others = [other for other in _connected(situation) if other != name and other in situation.state.protection.ackers]
    can_be_spared = name not in situation.state.protection.ackers or len(others) >= situation.settings.acks
    return login == "accepted" or (login == "unknown" and (is_cut_off or can_be_spared))


def next_change(situation: Situation, name: str, status: ServerStatus) -> TryLogin | None:
    """Test the new password on the primary first, so that a working replica is not given one that is refused."""
    is_untried = _is_next(situation, name, status) and _login(situation, name) is None
    return TryLogin(name, situation.primary_name) if is_untried else None


def is_pending(situation: Situation, name: str) -> bool:
    """Whether the replica is about to be given a new password, and so to reconnect."""
    status = situation.status(name)
    return bool(status and _is_next(situation, name, status)) and name not in refused(situation)


def refused(situation: Situation) -> Iterator[str]:
    for name, (_, result) in situation.snapshot.logins.items():
        if (
            result == "refused"
            and name in situation.others
            and (status := situation.status(name))
            and _is_outdated(situation, name, status)
        ):
            yield name


def _login(situation: Situation, name: str) -> str | None:
    tried_at, result = situation.snapshot.logins.get(name, (None, None))
    is_fresh = (
        tried_at is not None
        and situation.snapshot.now - tried_at < _A_LOGIN_HOLDS_FOR * situation.settings.failure_timeout
    )
    return result if is_fresh else None


def _is_outdated(situation: Situation, name: str, status: ServerStatus) -> bool:
    given = situation.state.channels.passwords.get(name)
    if given is None or status.source is None or name in situation.struck:
        return False
    return given.fingerprint != situation.settings.password_fingerprint(name) or (
        given.assumed and status.source.password_refused
    )


def _connected(situation: Situation) -> list[str]:
    return [name for name, status in situation.replicas() if status.source and status.source.receiver == "running"]


def _is_next(situation: Situation, name: str, status: ServerStatus) -> bool:
    if (
        status.source is None
        or not _is_outdated(situation, name, status)
        or situation.primary is None
        or situation.state.operation
    ):
        return False
    if status.flavor == "mariadb" and not status.has_applied(situation.primary.purged):
        return False  # The change would discard its relay log, and the primary has purged those transactions.
    if status.source.receiver != "running":
        return True
    in_service = [
        (other, answer)
        for other, answer in situation.replicas()
        if not (situation.is_away(other) or situation.is_quarantined(other))
    ]
    waiting = [
        other
        for other, answer in in_service
        if _is_outdated(situation, other, answer) and other in _connected(situation)
    ]
    one_failed = any(answer.source and answer.source.password_refused for _, answer in in_service)
    is_settling = any(
        other in situation.state.channels.interrupted
        or ((acker := situation.state.protection.ackers.get(other)) and acker.standing != "proven")
        for other, _ in in_service
    )
    return not (one_failed or is_settling) and waiting[:1] in ([name], [])
