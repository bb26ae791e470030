"""What people are told when the primary, the errant sets or the protection change."""

from collections.abc import Iterator

from tillerman_controller.model.events import DEGRADED, Event
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.replication.decide import barriers, protection
from tillerman_controller.rules import announce
from tillerman_core.settings.values import Severity


def of(old: ClusterState, situation: Situation) -> Iterator[Event]:
    state = situation.state
    found = f"{state.primary} is the one writable server, and is taken as the primary of epoch {state.epoch}"
    yield from announce.primary_found(old, situation, found)
    for kind in (_errant_changes, _protection_changes, _evictions):
        yield from kind(old, situation)


def _errant_changes(old: ClusterState, situation: Situation) -> Iterator[Event]:
    for name in sorted(old.errant.sets.keys() - situation.state.errant.sets.keys() - {situation.state.primary}):
        message = f"{name} has no errant transactions any more"
        yield Event(kind="errant_cleared", severity="notice", message=message, server=name)


def _protection_changes(old: ClusterState, situation: Situation) -> Iterator[Event]:
    new = situation.state
    has_the_same_primary = new.primary is not None and new.epoch == old.epoch
    if not (situation.settings.managed and situation.wants_semi_sync and has_the_same_primary) or new.history.broken:
        return
    if new.protection.degraded and not old.protection.degraded:
        planned = any(map(situation.is_away, new.protection.ackers))
        waited = f"commits on {new.primary} waited {situation.settings.degrade_after:g} s for an acknowledgement"
        message = (
            f"unprotected: {'too few ackers stay in service' if planned else waited}, so semi-sync is turned off. "
            "There is no automatic failover until a replica is back"
        )
        severity: Severity = "warning" if planned else "page"
        yield Event(kind="unprotected", severity=severity, message=message, condition=DEGRADED)
    elif old.protection.protected and not new.protection.protected:
        cause = (
            "semi-sync was found off, a commit was released unacknowledged, or a replica outside the set acknowledges"
        )
        cause = protection.why_unprotected(situation) if barriers.evidence_has_run_out(situation) else cause
        message = f"unprotected until the next barrier: {cause}"
        yield Event(kind="unprotected", severity="warning", message=message)
    if new.protection.protected and (
        not old.protection.protected or new.protection.ackers.keys() != old.protection.ackers.keys()
    ):
        message = f"protected: each commit waits for {situation.settings.acks} of {', '.join(new.protection.ackers)}"
        yield Event(kind="protected", severity="info", message=message)


def _evictions(old: ClusterState, situation: Situation) -> Iterator[Event]:
    primary = situation.primary_name
    for name, account in situation.state.protection.locks.get(primary, {}).items():
        if name not in old.protection.locks.get(primary, {}) and name in situation.state.protection.ackers:
            message = (
                f"{name} has not answered for {situation.settings.evict_after:g} s, so it leaves the ackers: "
                f"its account {account!r} is locked on {primary} until it is back"
            )
            yield Event(kind="evicted", severity="notice", message=message, server=name)
