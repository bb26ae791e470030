"""When a server is rewound, and what each step of a rewind changes in the state."""

from dataclasses import replace

from tillerman_controller.model.events import Event
from tillerman_controller.model.members import without
from tillerman_controller.model.operation import Operation, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    binlog_reset,
    donors,
    errant,
    errant_notes,
    feeds,
    former_primaries,
    healing,
    rebuilds,
)
from tillerman_controller.rules import permission
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.refusals import Refusal
from tillerman_core.rewind import RewindPlan


def plan(situation: Situation, request: Request) -> Plan:
    """Plan a rewind that a person asks for. They take it upon themselves that a client may know of those rows."""
    name = request.to or ""
    permission.check_may_operate(situation)
    if name == situation.state.primary:
        raise Refusal.REBUILD_OF_PRIMARY(server=name)
    if work := situation.state.rebuilds.running.get(name):
        raise Refusal.REBUILD_IS_RUNNING(server=name, operation=work.id)
    if situation.state.controls.pause:
        raise Refusal.REWIND_DURING_PAUSE(situation)
    donors.check_is_no_donor(situation, name)
    healing.check_can_be_mended(situation, name)
    if obstacle := _obstacle(situation, name):
        raise Refusal.CANNOT_REWIND(situation, server=name, obstacle=obstacle)
    acker_set.check_can_spare(situation, name, request)
    return Plan(name, [f"{situation.errant(name)} is saved to a file, and undone on {name}, whose binlogs are erased"])


def _obstacle(situation: Situation, name: str) -> str | None:
    status = situation.status(name)
    if status is None:
        return f"it {situation.why_no_status(name)}"
    if reason := rebuilds.why_it_needs_a_rebuild(situation, name):
        return reason
    if feeds.outside_channels(situation, name, status) or name in situation.state.channels.stranded:
        return "it has a channel from outside the cluster"
    if status.source and (status.source.delay or status.source.filtered):
        return "it is delayed or filtered, so its rows cannot be compared with the primary's"
    if not situation.errant(name) <= status.executed | status.in_flight:
        return "some of those transactions are only in its relay log"
    needed = binlog_reset.who_needs_them(situation, name)
    return needed and f"a rewind erases its binlogs, and it {needed}"


def why_not_unasked(situation: Situation, name: str) -> str | None:
    """Why a quarantined server is not rewound unasked: "" if that never applies to it, and None if it will be."""
    former, status = situation.state.errant.former.get(name), situation.status(name)
    if former and former.doubt:
        return former.doubt
    if former is None or status is None or situation.settings.rejoin != "rewind" or not situation.may_heal(name):
        return ""
    extra, found = situation.errant(name), errant_notes.finding(situation, name)
    if former.received_from:
        is_harmless = found is None or found.effect == "housekeeping"
        if not (is_harmless or extra <= GtidSet.parse(former.undone_there)):
            return f"only the binlog of {former.received_from} can show that no client was told of them"
    elif extra.without_origins([status.origin]):
        return "not all of them are its own commits"
    if former.fenced_with is not None and not extra <= GtidSet.parse(former.fenced_with):
        return "some were written after it was fenced"
    if found and (found.error or found.incomplete):
        return "they could not all be saved"
    return "the cluster is paused" if situation.state.controls.pause else _obstacle(situation, name)


def next_rewind(situation: Situation) -> Plan | None:
    """The server to rewind now: a former primary, or a replica that was ahead. Its commits have been saved by then."""
    if situation.state.operation or not situation.primary_is_open:
        return None
    for name in situation.state.errant.quarantined:
        found = errant_notes.finding(situation, name)
        is_ready = found and found.saved_to and situation.settled(name) and name not in situation.state.members.unfenced
        if is_ready and not healing.will_heal(situation, name) and why_not_unasked(situation, name) is None:
            return Plan(name, [f"{situation.errant(name)}, the failed primary's last commits, reached no acker"])
    return None


def is_at_rest(situation: Situation, name: str) -> bool:
    """Whether its applier has nothing more to do, so that its GTIDs stay as the plan will find them."""
    status = situation.settled(name)
    return status is not None and not (status.source and status.source.applier_running and status.has_backlog)


def needs_the_binlogs_word(situation: Situation, rewind: Operation) -> bool:
    """Whether only its binlog can show that the commits were still waiting, because it was not seen to be fenced."""
    former = situation.state.errant.former.get(rewind.target or "")
    return rewind.request.automatic and (former is None or (former.fenced_with is None and not former.received_from))


def sign_of_a_later_write(situation: Situation, name: str, found: RewindPlan) -> str:
    """What is in a later binlog than the replicas read may have been written after a restart, with semi-sync off."""
    former = situation.state.errant.former.get(name)
    is_from_its_term = former is not None and former.binlog == found.binlog_file
    return "" if is_from_its_term else f"they are in {found.binlog_file}, which no replica was reading when it failed"


def about_to_undo(situation: Situation, name: str, found: RewindPlan) -> Situation:
    """From here on the server counts as half done, so that a rewind which breaks off leaves it quarantined."""
    if situation.cannot_be_compared(name) or situation.errant(name) != GtidSet.parse(found.gtids):
        raise Refusal.CANNOT_REWIND(situation, server=name, obstacle="its errant set has changed meanwhile")
    stored = situation.state.rebuilds
    if stored.running[name].request.automatic:
        situation = situation.with_parts(former_primaries.noting_undone(situation.state.errant, name, found.gtids))
    return situation.with_parts(replace(stored.erasing(name), rewind_plans=stored.rewind_plans | {name: found}))


def rejoining(situation: Situation, name: str) -> Situation:
    """Let repair attach it. It serves and acknowledges nothing until the rewind has ended."""
    situation = errant.with_verdicts(situation, {name: EMPTY})
    return situation.with_parts(
        situation.state.rebuilds.not_half_done(name),
        replace(situation.state.errant, missed=without(situation.state.errant.missed, name)),
        situation.state.channels.to_be_started(name),
    )


def check_can_catch_up(situation: Situation, name: str) -> None:
    source = status.source if (status := situation.settled(name)) else None
    obstacle = rebuilds.why_it_needs_a_rebuild(situation, name) or (
        "it has diverged again" * situation.is_quarantined(name)
    )
    if source and not source.applier_running and source.applier_error:
        obstacle = f"its applier has stopped: {source.applier_error}"
    if obstacle:
        raise Refusal.CANNOT_REWIND(situation, server=name, obstacle=obstacle)


def ended(situation: Situation, rewind: Operation, is_untouched: bool, cannot_be_undone: bool) -> Situation:
    """After a failure the server needs a rebuild, unless its data is known to be untouched."""
    name = rewind.target or ""
    if rewind.state == "succeeded":
        return rebuilds.ended(situation, rewind)
    stored = situation.state.rebuilds.recording(rewind)
    stored = stored.not_half_done(name) if is_untouched else stored.erasing(name)
    errant = situation.state.errant.doubting(name, rewind.error or "", cannot_be_undone)
    return situation.with_parts(stored, errant)


def page_for_consumers(situation: Situation, rewind: Operation, gtids: str) -> list[Event]:
    """The server will use those GTIDs again, for other transactions. A consumer that has them would skip those."""
    former = situation.state.errant.former.get(rewind.target or "")
    if former is None or not former.consumers:
        return []
    message = (
        f"{' and '.join(former.consumers)} read the binlog of {rewind.target} when it failed, and may have received "
        f"{gtids}, which the cluster has dropped. Check each, and set it up again if it has them"
    )
    return [Event(kind="consumer_ahead", severity="page", message=message, server=rewind.target, operation=rewind.id)]
