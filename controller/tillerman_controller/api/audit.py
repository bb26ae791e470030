"""Each request for a change is recorded, and one that is repeated with its idempotency key is answered from there."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Annotated, Any
from weakref import WeakValueDictionary

import structlog
from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.routing import APIRoute

from tillerman_controller.api import problems
from tillerman_controller.api.context import Context, context_of, operator
from tillerman_controller.api.peers import FORWARDED, path_of
from tillerman_controller.api.problems import Problem
from tillerman_controller.model.members import without
from tillerman_controller.model.records import Call, KeptAnswer
from tillerman_controller.store.interface import StoreError

log = structlog.get_logger()

Handler = Callable[[Request], Coroutine[Any, Any, Response]]
_LONGEST_BODY, _LONGEST_TEXT = 4096, 255
_in_flight: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class _Recorded(APIRoute):
    def get_route_handler(self) -> Handler:
        carry_out, known = super().get_route_handler(), {field.alias for field in self.dependant.query_params}

        async def handle(request: Request) -> Response:
            # A `dry_run` that is misspelt, or in the wrong place, must not let a change through.
            if unknown := request.query_params.keys() - known:
                advice = f"it takes {', '.join(sorted(known))}" if known else "put it into the body"
                raise Problem(422, "invalid_request", f"{min(unknown)[:63]!r} is no parameter of this route; {advice}")
            if request.method == "DELETE" and await request.body():
                raise Problem(422, "invalid_request", "a DELETE takes no body; put its fields into the query")
            return await carry_out(request)

        async def recorded(request: Request) -> Response:
            context = await context_of(request)
            by = context.gate.holder_of(request, "operator").name
            if not (given := request.headers.get("idempotency-key")):
                return await _carry_out(handle, request, context, by, None)
            key = _digest(by, given)
            # A repeat that comes while the first is at work waits for its answer.
            async with _in_flight.setdefault(key, asyncio.Lock()):
                if kept := await context.store.kept_answer(key):
                    return _again(kept, await _fingerprint(request))
                # So the operation is found again even if the controller dies before it has kept the answer.
                request.state.operation_id = _digest(key, await _fingerprint(request))[:16]
                return await _carry_out(handle, request, context, by, key)

        return recorded


async def _headers(
    idempotency_key: Annotated[
        str | None, Header(max_length=_LONGEST_TEXT, description="A repeat with this key gets the first answer")
    ] = None,
    tillerman_user: Annotated[
        str | None, Header(max_length=_LONGEST_TEXT, description="The person behind the token, for the audit trail")
    ] = None,
) -> None:
    pass


def changing_router(tag: str, *checks: Any) -> APIRouter:
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=_Recorded,
        dependencies=[Depends(operator), *checks, Depends(_headers)],
        responses=problems.responses(400, 401, 403, 404, 409, 411, 413, 422, 429, 503),
    )


async def _operation_id(request: Request) -> str | None:
    return getattr(request.state, "operation_id", None)


TheOperationId = Annotated[str | None, Depends(_operation_id)]


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _parsed(body: bytes | memoryview) -> dict[str, Any] | None:
    try:
        document = json.loads(bytes(body))
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


async def _fingerprint(request: Request) -> str:
    body = json.dumps(_parsed(await request.body()) or {}, sort_keys=True)
    return _digest(request.method, path_of(request), body)


def _again(kept: KeptAnswer, fingerprint: str) -> Response:
    if kept.fingerprint != fingerprint:
        raise Problem(422, "idempotency_key_reused", "that key was used for another request; choose a new one")
    headers = {"Idempotent-Replayed": "true"} | ({"Location": kept.location} if kept.location else {})
    return Response(kept.body, kept.status, headers, "application/json")


async def _carry_out(handle: Handler, request: Request, context: Context, by: str, key: str | None) -> Response:
    try:
        response = await handle(request)
    except problems.HANDLED as error:
        response = await problems.answer(request, error)
    body, answer = _parsed(await request.body()), _parsed(response.body) or {}
    succeeded = response.status_code < 300
    if (
        answer.get("dry_run")
        or (body or {}).get("dry_run") is True
        or request.query_params.get("dry_run", "").lower() == "true"
    ):
        return response
    # Only what was understood is kept: a body that was not could hold anything, such as a secret.
    is_kept = response.status_code not in (400, 404, 422) and len(await request.body()) <= _LONGEST_BODY
    operation = answer if "steps" in answer else answer.get("rebuild") or {}
    call = Call(
        time=datetime.now(UTC),
        by=by,
        user=request.headers.get("tillerman-user", "")[:_LONGEST_TEXT] or None,
        address=_address_of(request),
        cluster=name
        if (name := request.path_params.get("name")) in context.leadership.settings.clusters
        else operation.get("cluster"),
        method=request.method,
        path=path_of(request)[:_LONGEST_TEXT],
        body=body if is_kept else None,
        status=response.status_code,
        code=None if succeeded else answer.get("code"),
        operation=operation.get("id"),
    )
    shown = without(vars(call), "id", "time", "body")
    log.info("audit", **{key: value for key, value in shown.items() if value is not None})
    kept = None
    # A refusal has changed nothing, so its repeat is judged afresh.
    if key and succeeded:
        text, location = bytes(response.body).decode(), response.headers.get("location")
        kept = KeptAnswer(fingerprint=await _fingerprint(request), status=call.status, body=text, location=location)
    try:
        await context.store.save_call(call, key if kept else None, kept)
    except StoreError as error:
        log.error(f"that request is only in this log: {error}")
    return response


def _address_of(request: Request) -> str | None:
    peer, first = request.client.host if request.client else None, request.headers.get(FORWARDED)
    return f"{first[:45]} through {peer}" if first else peer
