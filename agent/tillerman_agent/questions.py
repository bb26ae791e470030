"""Tells the controller which sessions on this host would hold up a switchover."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from tillerman_core.errors import ProxyError
from tillerman_core.proxy import LocksUnknown, ProxyDriver, TiedSession
from tillerman_core.route import MAX_NAMED_CLIENTS, Answer, Question, Route
from tillerman_service.tasks import WakeUp, now

_KEPT = 8
_LOOK_AGAIN_AFTER = 0.5


class Questions:
    def __init__(
        self, driver: ProxyDriver, route_of: Callable[[str], Route | None], on_done: Callable[[], None]
    ) -> None:
        self.answers: deque[Answer] = deque(maxlen=_KEPT)
        self._waiting: deque[Question] = deque(maxlen=_KEPT)
        self._driver, self._route_of, self._on_done = driver, route_of, on_done
        self._wake_up = WakeUp()

    def take(self, questions: list[Question]) -> None:
        self._waiting.extend(questions)
        self._wake_up.wake()

    async def run(self) -> None:
        while True:
            await self._wake_up.wait()
            questions = list(self._waiting)
            self._waiting.clear()
            await asyncio.gather(*map(self._answer, questions))

    async def _answer(self, question: Question) -> None:
        route = self._route_of(question.cluster)
        try:
            found = await in_the_way(self._driver, route, question.patience) if route and route.writer else []
            self.answers.append(Answer(order=question.id, sessions=name_by_user_and_host(found)))
        except LocksUnknown as error:
            self.answers.append(Answer(order=question.id, sessions=[str(error)]))
        except ProxyError as error:
            self.answers.append(Answer(order=question.id, error=str(error)))
        self._on_done()


def name_by_user_and_host(sessions: Iterable[TiedSession]) -> list[str]:
    """Describe the sessions, one line for similar ones of a user and host, so a large pool hides no other client."""
    alike: dict[object, list[TiedSession]] = {}
    for session in sorted(sessions, key=lambda session: -session.age):
        alike.setdefault((session.user_and_host, session.passes or session.state), []).append(session)
    lines = [
        f"{oldest}, as {'does' if len(others) == 1 else 'do'} {len(others)} more from {oldest.user_and_host}"
        if others
        else str(oldest)
        for oldest, *others in alike.values()
    ]
    unnamed = sum(map(len, list(alike.values())[MAX_NAMED_CLIENTS:]))
    return lines[:MAX_NAMED_CLIENTS] + [f"{unnamed} more have state too"] * bool(unnamed)


async def in_the_way(driver: ProxyDriver, route: Route, patience: float) -> list[TiedSession]:
    """The sessions that would block a switchover. New state may end by itself, so it gets `patience` seconds."""
    found = [session for session in await driver.tied_sessions(route) if session.age >= patience or not session.passes]
    old_at = {session.id: now() + patience - session.age for session in found}
    while found and (left := min(old_at[session.id] for session in found) - now()) > 0:
        await asyncio.sleep(min(_LOOK_AGAIN_AFTER, left))
        watched = {session.id for session in found}
        found = [
            session for session in await driver.tied_sessions(route) if session.id in watched and not session.passes
        ]
    return found
