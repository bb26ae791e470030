"""Brings one cluster's part of the proxy into line with a routing, and knows what the proxy really has."""

from collections.abc import Mapping
from dataclasses import replace

import structlog

from tillerman_core.errors import ProxyError
from tillerman_core.proxy import LiveRouting, ProxyDriver, Routing
from tillerman_core.route import Route
from tillerman_service.tasks import now

log = structlog.get_logger()

# How often an unchanged routing is compared with the proxy's.
COMPARE_EVERY = 0.5
WAIT_UNDISTURBED_FOR = 0.3
ADMIN_PORT_GRACE = 2.0
# Seconds for which a reverted edit is reported, so that repeated edits make one alert.
_REVERT_SHOWN_FOR = 10.0


class Reconciler:
    def __init__(self) -> None:
        self.live = LiveRouting()
        # The epoch and revision of the route that the proxy has.
        self.version = (0, 0)
        # The proxy has been compared with a routing since it last started.
        self.in_line = False
        self._applied: Routing | None = None
        self._applied_for: Route | None = None
        self._read_at = self._waiting_since = -COMPARE_EVERY
        self._error: str | None = None
        self._worked_at = now()
        self._reverted = ("", -_REVERT_SHOWN_FOR)

    def forget_proxy(self) -> None:
        """Forget what was applied, because the proxy may have restarted with any routing."""
        self.in_line, self._applied = False, None
        self.version, self._read_at, self._worked_at = (0, 0), -COMPARE_EVERY, now()

    @property
    def out_of_control(self) -> bool:
        """The proxy has rejected us for longer than its admin port takes to open after a start."""
        return self._error is not None and now() - self._worked_at > ADMIN_PORT_GRACE

    def is_draining(self, route: Route) -> bool:
        """Whether a hold may still be waiting for the writer's sessions. Only then is the proxy polled rapidly."""
        return (
            route.hold and self.version == route.version and (self.live.writer_busy > 0 or self.live.hides_transactions)
        )

    async def read_if_due(self, driver: ProxyDriver, route: Route) -> bool:
        is_time = now() - self._read_at >= COMPARE_EVERY and not self._writes_began_to_wait_lately
        if not (self.is_draining(route) or is_time):
            return False
        self.live, self._read_at = await driver.read(route), now()
        return True

    async def apply(self, driver: ProxyDriver, route: Route, routing: Routing, due: bool, may_change: bool) -> None:
        if not may_change:
            self._applied = None
            if route.mode == "observe" or self.live.writers == (route.writer,):
                self.version = route.version
        elif self._only_readers_differ_while_writes_wait(routing):
            self.version = route.version
        elif due or (routing, route.version) != (self._applied, self.version):
            changes = await self._bring_into_line(driver, route, routing)
            if changes:
                log.info("routing changed", cluster=route.cluster, changes="; ".join(changes))
            if changes or route.hold:
                self.live = await driver.read(route)
            if self._applied is None or replace(routing, readers=self._applied.readers) != self._applied:
                self._waiting_since = now()
            self._applied, self._applied_for, self.version = routing, route, route.version
        self.in_line, self._error, self._worked_at = True, None, now()

    async def disconnect(self, driver: ProxyDriver, route: Route, readers: Mapping[str, set[str]]) -> None:
        """Close the sessions that remain on these readers, by group. That can wait until a hold is over."""
        for group, names in readers.items() if not route.hold else ():
            for name in sorted(names & self.live.draining.get(group, frozenset())):
                await driver.disconnect_reader(route, group, name)
                log.info(f"the sessions that remained on {name} are closed", cluster=route.cluster, group=group)

    async def _bring_into_line(self, driver: ProxyDriver, route: Route, routing: Routing) -> list[str]:
        applied, edits = self._applied, []
        if (routing, route.version) == (applied, self.version) and not routing.cut:
            return await self._revert_edits(driver, route, routing)
        # Applying a change would hide someone's manual edit, so check for edits first, unless writes are waiting.
        writes_flow = routing.writer is not None and not routing.hold
        if writes_flow and applied and self._applied_for and replace(routing, readers=applied.readers) == applied:
            edits = await self._revert_edits(driver, self._applied_for, applied)
        return edits + await driver.apply(route, routing)

    async def _revert_edits(self, driver: ProxyDriver, route: Route, applied: Routing) -> list[str]:
        if changes := await driver.apply(route, applied):
            self._reverted = ("; ".join(changes), now())
        return changes

    @property
    def _writes_began_to_wait_lately(self) -> bool:
        waiting = self._applied is not None and (self._applied.hold or self._applied.writer is None)
        return waiting and now() - self._waiting_since < WAIT_UNDISTURBED_FOR

    def _only_readers_differ_while_writes_wait(self, routing: Routing) -> bool:
        """Whether to postpone a change of readers: writes have just stopped, and each call prolongs the outage."""
        applied = self._applied
        is_alike = applied is not None and replace(routing, readers=applied.readers) == applied
        return is_alike and self._writes_began_to_wait_lately

    def failed(self, error: ProxyError) -> None:
        self._error, self._applied, self._read_at = str(error), None, -COMPARE_EVERY

    def problems(self) -> dict[str, str]:
        problems = {"proxy_error": self._error} if self._error and self.out_of_control else {}
        if now() - self._reverted[1] < _REVERT_SHOWN_FOR:
            problems["edit_reverted"] = (
                f"someone changed the proxy's routing, and the agent has put it back: {self._reverted[0][:500]}. "
                "To keep such an edit, first run `tillerman agent pause` there"
            )
        return problems
