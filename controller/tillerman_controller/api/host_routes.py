"""The REST routes about proxy hosts. A host and its address may serve several clusters."""

import asyncio
from datetime import UTC, datetime

from fastapi import Depends
from pydantic import BaseModel, Field

from tillerman_controller.api import bodies, problems
from tillerman_controller.api.audit import changing_router
from tillerman_controller.api.context import By, Context, TheContext, unscoped
from tillerman_controller.api.problems import Problem
from tillerman_controller.model.events import Event
from tillerman_controller.routing import hosts
from tillerman_controller.routing.hosts import Move
from tillerman_core.refusals import Refusal
from tillerman_core.route import Report
from tillerman_service.tasks import now

router = changing_router("The floating IP", Depends(unscoped))

_MOVE_PATIENCE, _CLAIM_PATIENCE = 11.0, 3.0


class MoveDocument(BaseModel):
    address: str | None
    old_holder: str | None = Field(description="It and `new_holder` are null if the address does not have to move")
    new_holder: str | None
    connections: int = Field(description="The clients that the move disconnects")
    dry_run: bool


@router.post("/vip/move", responses=problems.responses(504))
async def move(context: TheContext, by: By, body: bodies.MoveBody | None = None) -> MoveDocument:
    """Move the address to another proxy host. It answers once that has happened."""
    body = body or bodies.MoveBody()
    plan = hosts.plan_move(_heard(context, body.to), body.address, body.to)
    document = await _describe(context, plan, by, body.dry_run)
    if plan.target and not body.dry_run:
        await context.links.order(plan.target, "take", by)
        document.new_holder = await _until_it_has_moved(context, plan)
    return document


@router.post("/agents/{host}/drain", responses=problems.responses(504))
async def drain(context: TheContext, by: By, host: str, body: bodies.DrainBody | None = None) -> MoveDocument:
    """Keep the address off a proxy host while another is fit, and fail the host's HTTP check."""
    body = body or bodies.DrainBody()
    plan = hosts.plan_drain(_heard(context, host), host)
    document = await _describe(context, plan, by, body.dry_run)
    if not body.dry_run:
        await context.links.order(host, "drain", by, body.reason)
        await _record(
            context, host, "host_drained", f"{by} has drained {host}" + f": {body.reason}" * bool(body.reason)
        )
        await _until_it_shows(context, host, drained=True)
        document.new_holder = await _until_it_has_moved(context, plan) if plan.target else None
    return document


@router.delete("/agents/{host}/drain")
async def undrain(context: TheContext, by: By, host: str, dry_run: bool = False) -> MoveDocument:
    """End a drain. The address returns only to its preferred holder."""
    plan = hosts.plan_return(_heard(context, host), host)
    document = await _describe(context, plan, by, dry_run)
    if not dry_run:
        await context.links.order(host, "undrain", by)
        await _record(context, host, "host_undrained", f"{by} has ended the drain of {host}")
        await _until_it_shows(context, host, drained=False)
    return document


def _heard(context: Context, needed: str | None = None) -> dict[str, Report]:
    known = sorted(contacts := context.links.agents.contacts)
    heard = {name: agent.report for name, agent in contacts.items() if agent.is_live(now())}
    if needed is not None and needed not in known:
        raise Problem(404, "unknown_agent", f"there is no proxy host {needed!r}; there are: {', '.join(known)}")
    if needed is not None and needed not in heard:
        raise Refusal.AGENT_SILENT(host=needed)
    return heard


async def _describe(context: Context, plan: Move, by: str, dry_run: bool) -> MoveDocument:
    holder = plan.holder if plan.target else None
    connections = (await context.links.order(holder, "count", by)).connections if holder else 0
    return MoveDocument(
        address=plan.address, old_holder=holder, new_holder=plan.target, connections=connections, dry_run=dry_run
    )


async def _until_it_shows(context: Context, host: str, drained: bool) -> None:
    """A host is slow to claim more, and the next request would be judged by its old claim."""
    deadline = now() + _CLAIM_PATIENCE
    while now() < deadline and (report := _heard(context).get(host)) and not hosts.shows_drain(report, drained):
        await asyncio.sleep(0.02)


async def _until_it_has_moved(context: Context, plan: Move) -> str:
    deadline = now() + _MOVE_PATIENCE
    while now() < deadline:
        holders = [name for name, report in _heard(context).items() if report.vip == plan.address and report.holds_vip]
        if len(holders) == 1 and holders != [plan.holder]:
            return holders[0]
        await asyncio.sleep(0.02)
    message = f"{plan.address} has not left {plan.holder}; check that each keepalived includes the rendered file"
    raise Problem(504, "address_did_not_move", message)


async def _record(context: Context, host: str, kind: str, message: str) -> None:
    event = Event(kind=kind, severity="notice", message=message)
    for name in context.links.agents.contacts[host].report.clusters:
        await context.store.note(name, datetime.now(UTC), event)
        context.leadership.news.tell(name, event)
