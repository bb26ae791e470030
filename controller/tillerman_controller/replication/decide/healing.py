"""Which errant transactions are repaired unasked, and which on request."""

from tillerman_controller.model.changes import AnyChange, ClearErrant, DropRelayLog, Heal
from tillerman_controller.model.errant import Finding
from tillerman_controller.model.operation import Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import binlog_reset, errant_notes
from tillerman_controller.replication.decide.errant import repair_command
from tillerman_controller.rules import permission
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal

MAX_EMPTY_TRANSACTIONS = 10_000
# In units of failure_timeout. The job that ran one statement may run more.
_CLEAR_AFTER = 3


def next_change(situation: Situation, name: str, status: ServerStatus) -> AnyChange | None:
    """Return the automatic repair, if any, for a quarantined server that is fenced and receives nothing."""
    state = situation.state
    errant, found = situation.errant(name), errant_notes.finding(situation, name)
    if (
        not situation.primary_is_open
        or state.operation
        or state.primary is None
        or not situation.may_heal(name)
        or not errant
    ):
        return None
    will_not_apply = status.source is not None and (status.source.delay > 0 or not status.source.applier_running)
    if will_not_apply and name in state.errant.ahead_unacknowledged and not errant & status.executed:
        return DropRelayLog(name)
    heal = Heal(name, state.primary, errant, was_reset=name in state.history.reset_as_primary)
    return heal if found and _heals_by_itself(situation, name, status, found) else None


def _heals_by_itself(situation: Situation, name: str, status: ServerStatus, found: Finding) -> bool:
    errant = situation.errant(name)
    if errant.flavor == "mysql":
        can_be_repaired = errant.size() <= MAX_EMPTY_TRANSACTIONS
    else:
        can_be_repaired = binlog_reset.who_needs_them(situation, name) is None
    return found.effect != "data" and not errant.without_origins([status.origin]) and can_be_repaired


def next_to_clear(situation: Situation) -> ClearErrant | None:
    """The repair of a replica's harmless errant transactions. It waits until the last such replica is back at work."""
    name = next((name for name in situation.state.errant.sets if _clears_by_itself(situation, name)), None)
    if name is None or situation.state.operation or errant_notes.is_growing(situation, name):
        return None
    at_rest_for = situation.seconds_since(situation.state.errant.notes[name].changed_at)
    if at_rest_for < _CLEAR_AFTER * situation.settings.failure_timeout:
        return None
    in_sight = situation.reachable.keys()
    if in_sight & {*situation.snapshot.changing, *situation.state.channels.interrupted}:
        return None
    return ClearErrant(name, situation.primary_name, situation.errant(name))


def _clears_by_itself(situation: Situation, name: str) -> bool:
    settings, status, found = situation.settings, situation.status(name), errant_notes.finding(situation, name)
    if (settings.mode, settings.errant_repair) != ("auto", "if_no_data_changed") or not situation.primary_is_open:
        return False
    if status is None or status.source is None or found is None or found.effect != "no_data":
        return False
    if situation.is_quarantined(name) or situation.is_away(name) or errant_notes.is_silenced(situation, name):
        return False
    # MariaDB's repair restarts both threads, so it must not start what a person has stopped, nor wait for a lock.
    source = status.source
    is_at_work = (source.applier_running and not situation.is_stuck(name)) or bool(source.applier_error)
    may_reset = (
        is_at_work and source.receiver == "running" and not binlog_reset.has_the_only_copy(situation, name, status)
    )
    return _heals_by_itself(situation, name, status, found) and (status.flavor == "mysql" or may_reset)


def will_heal(situation: Situation, name: str) -> bool:
    status, found = situation.status(name), errant_notes.finding(situation, name)
    if name not in situation.state.errant.quarantined:
        return _clears_by_itself(situation, name)
    return bool(status and found and _heals_by_itself(situation, name, status, found))


def advice(situation: Situation, name: str) -> str:
    """Describe what the server's errant transactions did, and what to do about them."""
    found = errant_notes.finding(situation, name)
    if errant_notes.is_growing(situation, name):
        return f"The set still grows: something writes to {name} in spite of read_only. Stop that first"
    when = "" if situation.primary_can_be_copied else ", once the cluster has a working primary"
    if found and found.effect == "no_data":
        command = f"`tillerman errant repair {situation.name}`{when}"
        return f"No data changed ({found.summary}). {_cost_of_clearing(situation, name)}To clear them, run {command}"
    known = f"{found.error or found.summary}. " if found else ""
    saved = f"They are saved in {found.saved_to}. " if found and found.saved_to else ""
    former = situation.state.errant.former.get(name)
    rewind = f"`tillerman rewind {situation.name} {name}` undoes them, and "
    return (
        f"{known}{saved}`tillerman errant show {situation.name} {name}` lists them. "
        f"{'' if former and former.cannot_be_undone else rewind}`tillerman rebuild {situation.name} {name}` "
        f"makes its data equal to the primary's{when}; `{repair_command(situation, name)}` only clears the GTIDs"
    )


def _cost_of_clearing(situation: Situation, name: str) -> str:
    """Why harmless errant transactions wait for a person on MariaDB."""
    if (status := situation.status(name)) is None or status.flavor != "mariadb":
        return ""
    is_oldest = binlog_reset.has_the_only_copy(situation, name, status)
    loss = binlog_reset.who_needs_them(situation, name) or "has binlogs that no other server has" * is_oldest
    return loss and f"That is not repaired unasked, since a repair erases its binlogs, and it {loss}. "


def plan_repair(situation: Situation, request: Request) -> Plan:
    name, named = request.to or "", None if request.accept_errant is None else GtidSet.parse(request.accept_errant)
    permission.check_may_operate(situation)
    check_repair(situation, name, named)
    if named is None and (found := errant_notes.finding(situation, name)):
        return Plan(name, [f"no data changed ({found.summary})"])
    return Plan(name, [f"{request.by} named the exact errant set of {name}"])


def check_can_be_mended(situation: Situation, server: str) -> None:
    """Refuse unless the server has an errant set that is at rest, and can be compared with the primary."""
    errant = situation.errant(server)
    if not situation.primary_is_open:
        raise Refusal.NO_PRIMARY_TO_COMPARE_WITH()
    if situation.status(server) is None:
        raise Refusal.SERVER_DOES_NOT_ANSWER(server=server)
    if why := situation.state.history.strangers.get(server):
        raise Refusal.ONLY_A_REBUILD_MENDS(server=server, why=why)
    if not errant:
        raise Refusal.NOTHING_TO_REPAIR(server=server)
    if errant_notes.is_growing(situation, server):
        raise Refusal.ERRANT_SET_GROWING(advice=advice(situation, server), server=server, errant=errant)


def check_repair(situation: Situation, server: str, gtids: GtidSet | None) -> None:
    """Refuse unless `gtids` is exactly the server's errant set, or is None and the set changed no data."""
    errant, found = situation.errant(server), errant_notes.finding(situation, server)
    check_can_be_mended(situation, server)
    if gtids is None and not (found and found.effect == "no_data"):
        raise Refusal.ERRANT_CHANGED_DATA(server=server, advice=advice(situation, server), errant=errant)
    if gtids is not None and gtids != errant:
        raise Refusal.ERRANT_SET_DIFFERS(server=server, errant=errant)
    if errant.flavor == "mysql" and errant.size() > MAX_EMPTY_TRANSACTIONS:
        raise Refusal.ERRANT_SET_TOO_LARGE(limit=MAX_EMPTY_TRANSACTIONS, server=server)
