"""Whether the primary's clients allow a switchover. This is checked before any write is held."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tillerman_controller.model.operation import Request
from tillerman_core.refusals import Refusal
from tillerman_core.route import Answer
from tillerman_core.schema_changes import PT, OnlineSchemaChange


@dataclass(frozen=True)
class Clients:
    # The answer of each proxy host, or None if its agent did not answer.
    answers: Mapping[str, Answer | None] = field(default_factory=dict)
    # The online schema changes on the primary, or the error if it could not be asked.
    schema_changes: Sequence[OnlineSchemaChange] | str = ()


def check(clients: Clients, request: Request) -> list[str]:
    """Refuse if a schema change or a session is in the way of a switchover. Otherwise return lines for the plan."""
    return [*_check_schema_changes(clients.schema_changes, request), *_check_sessions(clients.answers, request)]


def _check_schema_changes(changes: Sequence[OnlineSchemaChange] | str, request: Request) -> list[str]:
    if isinstance(changes, str):
        return [f"the primary could not be asked about online schema changes: {changes}"]
    for change in (found for found in changes if found.seen_at_work):
        raise Refusal.SCHEMA_CHANGE_IS_COPYING(tool=change.tool, copy=change.copy)
    for change in changes if not request.cut_clients else ():
        left = "drop its triggers and then that table" if change.tool == PT else "drop that table"
        raise Refusal.SCHEMA_CHANGE_MAY_RUN(copy=change.copy, tool=change.tool, left=left)
    return [f"{found.copy} is taken to be left over from {found.tool}; a paused run will break" for found in changes]


def _check_sessions(answers: Mapping[str, Answer | None], request: Request) -> list[str]:
    in_the_way = [
        f"through {host}, {session}" for host, answer in answers.items() if answer for session in answer.sessions
    ]
    if in_the_way and not request.cut_clients:
        raise Refusal.SESSIONS_IN_THE_WAY(sessions="; ".join(in_the_way))
    unknown = {host: answer.error if answer else "its agent does not answer" for host, answer in answers.items()}
    return [f"to be disconnected: {session}" for session in in_the_way] + [
        f"the sessions on {host} could not be listed: {cause}" for host, cause in unknown.items() if cause
    ]
