"""The words of an incident's opening and closing, and of a notice."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from tillerman_controller.alerts import incidents
from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.operation import AUTOMATIC, Operation
from tillerman_controller.model.records import Incident
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import candidates
from tillerman_controller.routing import hosts
from tillerman_controller.rules import readiness
from tillerman_core import advice
from tillerman_core.advice import Advice
from tillerman_core.alerts import line, lines, runbook_line, show_duration, show_time, way_on

Operations = Mapping[str, Operation]


def opening(incident: Incident, situation: Situation, operations: Operations, page_url: str | None) -> str:
    lead = incidents.lead(incident)
    operation = operations.get(lead.operation or "")
    guide = advice_for(lead, situation, operation)
    names = names_in(lead, situation, operation)
    happened, done, cost = lead.message, guide.done.format_map(names), guide.cost.format_map(names)
    if lead.kind == "failover" and operation:
        happened, done, cost = operation.reasons[0], _what_a_promotion_did(operation), cost_of(operation)
    moved = next((trouble.event for trouble in incident.troubles if trouble.event.kind == "address_moved"), None)
    if moved and lead.kind in ("proxy_down", "agent_silent"):
        done, cost = moved.message, advice.of(moved.kind).cost
    # A page leaves out the server's outage and any earlier refusal: its own text covers the one, and the other is past.
    told = (f"server_unreachable:{names['server']}", "refused:") if lead.severity == "page" else ()
    others = [trouble.event for trouble in incident.troubles if not (trouble.event.condition or "").startswith(told)]
    lasts = lead.condition is None or any(
        trouble.ended_at is None for trouble in incident.troubles if trouble.event == lead
    )
    return _text(
        line("What happened", happened),
        lines("Also", (event.message for event in others if event != lead and event.message != done)),
        line("What was done", done),
        line("What it cost", cost),
        line("Now", _state_of(situation) if lasts else f"that has ended already. {_state_of(situation)}"),
        _next(guide if lasts else advice.ENDED, names),
        [runbook_line(lead.kind), _footer(incident, page_url)],
    )


def _next(guide: Advice, names: Mapping[str, str]) -> list[str]:
    return way_on(guide.step.format_map(names), (command.format_map(names) for command in guide.commands))


def closing(
    incident: Incident,
    ended_at: datetime,
    situation: Situation,
    operations: Operations,
    wrong: Iterable[Event],
    page_url: str | None,
) -> str:
    promoted = incidents.new_writer(incident)
    operation = operations.get(promoted.operation or "") if promoted else None
    lasted = show_duration((ended_at - incident.began_at).total_seconds())
    # The "Now" line covers the first two. The last matters only in an incident about errant transactions.
    left_out = [
        "ready",
        "protected",
        *["errant_cleared"] * (incident.kind not in ("quarantined", "errant_transactions")),
    ]
    remedies = [event for event in incident.remedies if event.kind not in left_out]
    servers = {trouble.event.server for trouble in incident.troubles}
    away = {
        name: entry
        for name, entry in situation.state.members.maintenance.items()
        if name in servers and entry.phase == "away"
    }
    is_failover = (
        promoted and operation and operation.kind == "failover" and not situation.status(operation.old_primary)
    )
    done = [
        _what_a_promotion_did(operation) if operation and event == promoted else event.message for event in remedies
    ]
    return _text(
        line(f"Over after {lasted}. It was", incident.summary.partition(". ")[0]),
        lines("What was done", done),
        line("What it cost", cost_of(operation) if operation else ""),
        lines("Still wrong", (event.message for event in wrong if event.kind != "not_ready")),
        lines("Not mended", (f"{name} is in maintenance {entry.describe()}" for name, entry in away.items())),
        line("Now", _state_of(situation)),
        _next(advice.of("failover"), names_in(promoted, situation, operation)) if promoted and is_failover else [],
        [_footer(incident, page_url)],
    )


def notice(event: StoredEvent) -> str:
    return _text(line(show_time(event.time), event.message))


def advice_for(event: Event, situation: Situation, operation: Operation | None) -> Advice:
    if event.kind in ("promotion_refused", "primary_unreachable", "stalled") and not situation.may_operate:
        return advice.UNMANAGED if event.condition else advice.REQUEST_REFUSED
    if event.kind == "promotion_refused" and event.condition is None:
        return advice.REQUEST_REFUSED
    if event.kind in ("promotion_refused", "primary_unreachable") and not any(map(situation.status, situation.others)):
        return advice.NO_SERVER
    if event.condition == "refused:no_candidate" and (command := candidates.far_failover(situation, AUTOMATIC)):
        return replace(advice.of(event.kind), step="bring {server} back, or leave its site with", commands=(command,))
    if event.condition == "refused:no_candidate" and (command := candidates.errant_failover(situation)):
        step = "bring {server} back. If you cannot, keep a replica's errant transactions, and promote it with"
        return replace(advice.of(event.kind), step=step, commands=(command,))
    code = (event.condition or "").removeprefix("refused:")
    if operation and event.kind == "failover_rolled_back":
        code = operation.code or ""
    return advice.REFUSALS.get(code) or advice.of(event.kind)


def names_in(event: Event, situation: Situation, operation: Operation | None) -> dict[str, str]:
    server = operation.old_primary if operation and operation.kind == "failover" else event.server
    return {"cluster": situation.name, "server": server or "the server", "operation": event.operation or situation.name}


def cost_of(operation: Operation) -> str:
    if operation.kind != "failover" or operation.finished_at is None or not operation.committed:
        return ""
    since = operation.outage_began_at or operation.started_at
    bound = "about" if operation.outage_began_at else "at least"
    outage = f"writes stopped for {bound} {show_duration((operation.finished_at - since).total_seconds())}"
    if operation.lossless:
        return f"{outage}. No acknowledged write was lost"
    return f"{outage}. Acknowledged writes may be lost, unless {operation.old_primary} returns with them"


def _what_a_promotion_did(operation: Operation) -> str:
    asked = f", as {operation.request.by} asked" if not operation.request.automatic else ""
    asked += f" ({operation.request.reason})" if operation.request.reason else ""
    why = "; ".join(operation.reasons[operation.kind == "failover" :])
    return f"{operation.kind} from {operation.old_primary} to {operation.target}{asked}: {why}"


def _state_of(situation: Situation) -> str:
    if situation.state.primary is None:
        return "there is no primary"
    if situation.primary is None or situation.primary.read_only:
        return f"the primary, {situation.state.primary}, is {'read-only' if situation.primary else 'unreachable'}"
    if obstacle := situation.topology.assess(situation, situation.state.primary).obstacle_to_commits():
        return f"the writer, {situation.state.primary}, {obstacle}"
    if hosts.has_no_proxy(situation):
        return f"{situation.state.primary} is the primary, but no proxy answers"
    assessed = readiness.forecast(situation)
    ready = f"could not fail over by itself: {'; '.join(assessed.obstacles)}"
    ready = ready if assessed.obstacles else f"could fail over to {assessed.candidate}"
    protected = "protected" if situation.state.protection.protected else "unprotected"
    return f"{situation.state.primary} is the primary. The cluster is {protected}, and {ready}"


def _footer(incident: Incident, page_url: str | None) -> str:
    where = (
        f"{page_url.rstrip('/')}/#/incidents/{incident.id}"
        if page_url
        else f"tillerman explain --incident {incident.id}"
    )
    return f"Incident {incident.id}, since {show_time(incident.began_at)}: {where}"


def _text(*parts: list[str]) -> str:
    return "\n".join(row for part in parts for row in part)
