"""Which errant transactions are repaired unasked, and which on request."""

from tillerman_controller.model.changes import AnyChange, DropRelayLog, Heal
from tillerman_controller.model.errant import Finding
from tillerman_controller.model.operation import Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import errant_notes
from tillerman_controller.replication.decide.errant import repair_command
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus

MAX_EMPTY_TRANSACTIONS = 10_000


def next_change(s: Situation, name: str, status: ServerStatus) -> AnyChange | None:
    """For a quarantined server that is fenced and receives nothing."""
    errant, found = s.errant(name), errant_notes.finding(s, name)
    if not s.primary_is_open or s.state.operation or s.state.primary is None or not s.may_heal(name) or not errant:
        return None
    is_delayed = status.source is not None and status.source.delay > 0
    if is_delayed and name in s.state.errant.ahead_unacknowledged and not errant & status.executed:
        return DropRelayLog(name)
    return Heal(name, s.state.primary, errant) if found and _heals_by_itself(s, name, status, found) else None


def _heals_by_itself(s: Situation, name: str, status: ServerStatus, found: Finding) -> bool:
    errant = s.errant(name)
    too_many = errant.flavor == "mysql" and errant.size() > MAX_EMPTY_TRANSACTIONS
    return found.effect != "data" and not errant.without_origins([status.origin]) and not too_many


def will_heal(s: Situation, name: str) -> bool:
    status, found = s.status(name), errant_notes.finding(s, name)
    return bool(name in s.state.errant.quarantined and status and found and _heals_by_itself(s, name, status, found))


def advice(s: Situation, name: str) -> str:
    """What the errant set of a server did, and the way on."""
    found = errant_notes.finding(s, name)
    if errant_notes.is_growing(s, name):
        return f"The set still grows: something writes to {name} in spite of read_only. Stop that first"
    when = "" if s.primary_can_be_copied else ", once the cluster has a working primary"
    if found and found.effect == "no_data":
        return f"No data changed ({found.summary}). To clear them, run `tillerman errant repair {s.name}`{when}"
    known = f"{found.error or found.summary}. " if found else ""
    saved = f"They are saved in {found.saved_to}. " if found and found.saved_to else ""
    return (
        f"{known}{saved}`tillerman errant show {s.name} {name}` lists them. `tillerman rebuild {s.name} {name}` "
        f"makes its data equal to the primary's{when}; `{repair_command(s, name)}` only clears the GTIDs"
    )


def plan_repair(s: Situation, request: Request) -> Plan:
    name, named = request.to or "", None if request.accept_errant is None else GtidSet.parse(request.accept_errant)
    permission.check_may_operate(s)
    check_repair(s, name, named)
    if named is None and (found := errant_notes.finding(s, name)):
        return Plan(name, [f"no data changed ({found.summary})"])
    return Plan(name, [f"{request.by} named the exact errant set of {name}"])


def check_repair(s: Situation, server: str, gtids: GtidSet | None) -> None:
    """Refuse unless `gtids` is exactly what is errant on `server` now, or that changed no data."""
    errant, found = s.errant(server), errant_notes.finding(s, server)
    if not s.primary_is_open:
        raise Refused("primary_unavailable", "a repair needs a working primary to compare with")
    if s.status(server) is None:
        raise Refused("server_unreachable", f"{server} does not answer")
    if why := s.state.history.strangers.get(server):
        raise Refused("nothing_to_repair", f"only a rebuild mends {server}: {why}")
    if not errant:
        raise Refused("nothing_to_repair", f"{server} has no errant transactions")
    facts = {"server": server, "errant": str(errant)}
    if errant_notes.is_growing(s, server):
        raise Refused("errant_set_growing", advice(s, server), **facts)
    if gtids is None and not (found and found.effect == "no_data"):
        message = f"the errant transactions of {server} may have changed data, so a repair must name them"
        raise Refused("errant_changed_data", f"{message}. {advice(s, server)}", **facts)
    if gtids is not None and gtids != errant:
        message = f"the errant set of {server} is {errant}; a repair must name exactly that set"
        raise Refused("errant_set_differs", message, **facts)
    if errant.flavor == "mysql" and errant.size() > MAX_EMPTY_TRANSACTIONS:
        message = f"a repair covers at most {MAX_EMPTY_TRANSACTIONS:,} transactions; rebuild {server} instead"
        raise Refused("errant_set_too_large", message)
