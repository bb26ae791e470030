"""When a server needs a rebuild, whether it may have one, and what a rebuild changes in the state."""

from dataclasses import replace

from tillerman_controller.model.members import Maintenance, without
from tillerman_controller.model.operation import Operation, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    chains,
    donors,
    errant,
    errant_notes,
    feeds,
    healing,
    history,
)
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal

# In units of failure_timeout.
_REBUILD_AGAIN_AFTER = 10


def why_it_needs_a_rebuild(situation: Situation, name: str) -> str | None:
    """Return why the server needs a rebuild, or None. Errant transactions are not considered here."""
    status = situation.status(name)
    if why := situation.state.history.strangers.get(name):
        return why
    if name in situation.state.rebuilds.half_done:
        return "a rebuild or a rewind has begun to change its data, and has not finished"
    if chains.detour(situation, name):
        return None
    if missing := situation.lacks_binlogs(name):
        return f"it needs {missing}, which {situation.state.primary} has purged from its binlogs"
    if status and status.source and status.source.receiver_gave_up and situation.follows_primary(status):
        return f"{situation.state.primary} cannot send what it needs: {status.source.receiver_error}"
    return None


def plan(situation: Situation, request: Request) -> Plan:
    name = request.to or ""
    permission.check_may_operate(situation)
    check_rebuild(situation, name, request)
    if situation.state.controls.pause:
        raise Refusal.REBUILD_DURING_PAUSE(situation)
    saved = [f"{situation.errant(name)} is saved to a file first"] if situation.errant(name) else []
    return Plan(
        name, [f"all data on {name} is replaced with a copy of {donors.choose(situation, name, request)}", *saved]
    )


def check_rebuild(situation: Situation, name: str, request: Request) -> None:
    status, primary = situation.status(name), situation.primary
    if name == situation.state.primary:
        raise Refusal.REBUILD_OF_PRIMARY(server=name)
    if rebuild := situation.state.rebuilds.running.get(name):
        raise Refusal.REBUILD_IS_RUNNING(server=name, operation=rebuild.id)
    donors.check_is_no_donor(situation, name)
    if primary is None or not situation.primary_can_be_copied:
        raise Refusal.NO_PRIMARY_TO_COPY()
    if (failure := situation.snapshot.servers[name].failure) and failure.kind == "denied":
        raise Refusal.SERVER_REFUSES(server=name, why=situation.why_no_status(name), user=situation.settings.user)
    if status is None:
        raise Refusal.SERVER_IS_NOT_STARTED(server=name)
    history.check_may_erase(situation, name, request)
    check_can_copy(situation, name, status, primary)
    acker_set.check_can_spare(situation, name, request)


def check_can_copy(situation: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> None:
    for channel in (
        feeds.outside_channels(situation, name, status) if name not in situation.state.rebuilds.half_done else ()
    ):
        raise Refusal.HAS_OUTSIDE_CHANNEL(server=name, host=channel.host)
    if situation.settings.rebuild_command:
        return
    if status.flavor == "mariadb":
        raise Refusal.NO_CLONE_PLUGIN(situation)
    if ":" in situation.settings.servers[situation.primary_name].replication_address.host:
        raise Refusal.NO_CLONE_OVER_IPV6(situation)
    if status.version[:2] != primary.version[:2]:
        ours, theirs = (".".join(map(str, answer.version[:2])) for answer in (status, primary))
        raise Refusal.RELEASE_SERIES_DIFFER(server=name, ours=ours, theirs=theirs)


def next_rebuild(situation: Situation, request: Request) -> tuple[str, str] | None:
    """Return the server that `rejoin = "rebuild"` rebuilds now, and why. Only one runs, to spare the donors."""
    state = situation.state
    if situation.settings.rejoin != "rebuild" or state.controls.pause or state.operation or state.rebuilds.running:
        return None
    for name in situation.others:
        failed_at, found = state.rebuilds.failed_at.get(name), errant_notes.finding(situation, name)
        if not situation.may_heal(name) or (
            failed_at and situation.seconds_since(failed_at) < _REBUILD_AGAIN_AFTER * situation.settings.failure_timeout
        ):
            continue
        reason = why_it_needs_a_rebuild(situation, name)
        if situation.errant(name) and name not in state.rebuilds.half_done:
            # Errant transactions are erased automatically only after they have been saved to a file.
            is_safe = (
                found
                and found.saved_to
                and not found.incomplete
                and not (healing.will_heal(situation, name) and situation.primary_is_open)
            )
            reason = f"it has {situation.errant(name)}, which {state.primary} lacks" if is_safe else None
        if reason and situation.settled(name):
            try:
                check_rebuild(situation, name, request)
            except Refused:
                continue
            return name, reason
    return None


def about_to_be_erased(situation: Situation, rebuild: Operation) -> Situation:
    """Choose the donor, and mark the server as half rebuilt. From here on, only a complete rebuild makes it usable."""
    name = rebuild.target or ""
    # The primary may have begun a new history since the last pass.
    situation = history.review(situation)
    history.check_may_erase(situation, name, rebuild.request)
    donor = donors.choose(situation, name, rebuild.request)
    # A rebuild_command may copy the primary, whichever donor it is given.
    locks = situation.state.protection.with_locks_copied(situation.state.primary, [name])
    return history.joining(situation, name).with_parts(
        situation.state.rebuilds.erasing(name).recording(replace(rebuild, donor=donor)),
        locks.with_locks_copied(donor, [name]),
    )


def ended(situation: Situation, rebuild: Operation) -> Situation:
    """Record the end of a rebuild. After a success, the server returns to service once it has caught up."""
    name, wall, rebuilds = rebuild.target or "", situation.snapshot.wall, situation.state.rebuilds.recording(rebuild)
    failures = {other: at for other, at in rebuilds.failed_at.items() if other in situation.others and other != name}
    if rebuild.state != "succeeded":
        return situation.with_parts(replace(rebuilds, failed_at=failures | {name: wall}))
    if rebuild.kind == "rebuild":
        situation = history.accept(errant.with_verdicts(situation, {name: EMPTY}), name)
    reason = "it has been rewound" if rebuild.kind == "rewind" else "it has been rebuilt"
    returning = Maintenance(by="tillerman", reason=reason, until=wall, phase="returning")
    return situation.with_parts(
        replace(rebuilds.not_half_done(name), failed_at=failures),
        replace(situation.state.errant, missed=without(situation.state.errant.missed, name)),
        situation.state.members.in_maintenance(name, situation.state.members.maintenance.get(name, returning)),
        situation.state.channels.to_be_started(name),
    )
