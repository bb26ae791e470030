"""The REST routes about where alerts go."""

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from tillerman_controller.api import bodies
from tillerman_controller.api.audit import changing_router
from tillerman_controller.api.context import TheContext, unscoped
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.routes import READING
from tillerman_core.settings.values import Severity
from tillerman_service.chat import Chat

reading = APIRouter(prefix="/v1", tags=["Alerts"], dependencies=[Depends(unscoped)], responses=READING)
changing = changing_router("Alerts", Depends(unscoped))


class TargetDocument(BaseModel):
    name: str
    min_severity: Severity
    clusters: list[str] | None = Field(description="Null stands for all")
    waiting: int
    sent: int = Field(description="Since the controller started")
    error: str | None = Field(description="Why the last attempt failed")


class TargetList(BaseModel):
    targets: list[TargetDocument]


def _describe(chat: Chat) -> list[TargetDocument]:
    return [
        TargetDocument(
            name=name,
            min_severity=target.min_severity or chat.settings.min_severity,
            clusters=target.clusters,
            waiting=chat.waiting(name),
            sent=chat.targets[name].sent,
            error=failure.cause if (failure := chat.targets[name].failure) else None,
        )
        for name, target in chat.settings.by_name().items()
    ]


@reading.get("/alerts/targets")
async def list_targets(context: TheContext) -> TargetList:
    """Where alerts go, and how many wait. The URLs are secrets, and are not shown."""
    return TargetList(targets=_describe(context.leadership.chat))


@changing.post("/alerts/test")
async def test_targets(context: TheContext, body: bodies.AlertTestBody | None = None) -> TargetList:
    """Open and close a test incident at each target, whatever its severity and clusters. `error` is this test's."""
    body, chat = body or bodies.AlertTestBody(), context.leadership.chat
    if body.target is not None and body.target not in chat.targets:
        raise Problem(
            404, "unknown_target", f"there is no target {body.target!r}; there are: {', '.join(chat.targets)}"
        )
    chosen = [described for described in _describe(chat) if body.target in (None, described.name)]
    failures = {} if body.dry_run else await chat.test("controller", [described.name for described in chosen])
    for target in chosen:
        target.error = failure.cause if (failure := failures.get(target.name)) else None
    return TargetList(targets=chosen)
