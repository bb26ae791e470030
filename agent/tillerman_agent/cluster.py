"""One cluster on this proxy host: its route, its servers' lag, and the routing that follows from them."""

from collections.abc import Callable
from dataclasses import replace

import structlog

from tillerman_agent import servers
from tillerman_agent.policy import lag, readers
from tillerman_agent.policy.lag import Sighting
from tillerman_agent.policy.readers import Choice, Evidence
from tillerman_agent.state import KeptRoute
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import LiveRouting, ProxyDriver, Routing
from tillerman_core.route import ClusterReport, Route, ServerView
from tillerman_core.settings.agent import AgentClusterSettings
from tillerman_service.tasks import Bell, first_of, now

log = structlog.get_logger()

# How often an unchanged routing is compared with the proxy's, and its set-up checked.
COMPARE_EVERY = 0.5
CHECK_EVERY = 10.0
ADMIN_PORT_GRACE = 2.0


def is_older(route: Route, than: Route) -> bool:
    return route.version < than.version


class ClusterAgent:
    def __init__(self, name: str, settings: AgentClusterSettings, on_change: Callable[[], None]) -> None:
        self.name = name
        self.kept: KeptRoute | None = None
        self._settings = settings
        self._on_change = on_change
        self._route_arrived = Bell()
        self._sightings: dict[str, Sighting] = {}
        self._primary_since = now()
        self._writer_seen_at = now()
        self._choice: Choice | None = None
        self._live = LiveRouting()
        self._applied: tuple[tuple[int, int], Routing] | None = None
        self._compared_at = self._checked_at = -CHECK_EVERY
        self._setup_problems: list[str] = []
        self._problems: dict[str, str] = {}
        self._proxy_error: str | None = None
        self._reconciled_at = now()

    @property
    def route(self) -> Route | None:
        return self.kept.route if self.kept else None

    @property
    def enforced(self) -> bool:
        return self.route is not None and self.route.mode != "observe"

    def offer(self, route: Route, boot: str) -> bool:
        """Take a controller's route unless it is out of date. Returns whether there is anything new to keep."""
        kept = self.kept
        if kept and is_older(route, kept.route):
            log.warning("an older route is ignored", cluster=self.name, got=route.version, kept=kept.route.version)
            return False
        last_writer = route.writer or (kept.last_writer if kept else None)
        self.take(KeptRoute(route=route, last_writer=last_writer, confirmed_in_boot=boot))
        return self.kept != kept

    def take(self, kept: KeptRoute) -> None:
        if self.kept is None or self.kept.last_writer != kept.last_writer:
            self._primary_since = self._writer_seen_at = now()
        self.kept = kept
        self._route_arrived.ring()

    def forget_proxy(self) -> None:
        """The proxy may have restarted, with any routing."""
        self._compared_at = self._checked_at = -CHECK_EVERY
        self._applied, self._reconciled_at = None, now()

    @property
    def in_line(self) -> bool:
        return self._applied is not None

    @property
    def out_of_control(self) -> bool:
        """The proxy has rejected us for longer than its admin port takes to open after a start."""
        return self._proxy_error is not None and now() - self._reconciled_at > ADMIN_PORT_GRACE

    async def watch_servers(self) -> None:
        while True:
            if (route := self.route) is None:
                await self._route_arrived.wait()
                continue
            watching = servers.watch(route, self._settings, self._sightings, self._heartbeat_stale, self._on_change)
            await first_of(watching, self._until_other_servers(route))

    async def _until_other_servers(self, route: Route) -> None:
        while self.route and servers.what_is_watched(self.route) == servers.what_is_watched(route):
            await self._route_arrived.wait()

    async def reconcile(self, driver: ProxyDriver) -> None:
        if (route := self.route) is None:
            return
        try:
            await self._reconcile(driver, route)
            self._proxy_error, self._reconciled_at = None, now()
        except ProxyError as error:
            self._proxy_error = str(error)
            self._compared_at = -CHECK_EVERY

    async def _reconcile(self, driver: ProxyDriver, route: Route) -> None:
        due = route.hold or now() - self._compared_at >= COMPARE_EVERY
        if due:
            self._live = await driver.read(route)
        # Readers that the proxy has now stay until there is a measure of their lag.
        before = self._choice or Choice(fit_since=dict.fromkeys(self._live.readers or route.readers, now()))
        self._choice = readers.choose(route, self._evidence(route), before)
        wanted = (route.version, self._choice.routing)
        if due or wanted != self._applied:
            if self.enforced and (changes := await driver.apply(route, self._choice.routing)):
                reverted = wanted == self._applied
                log.info("routing put back" if reverted else "routing changed", changes="; ".join(changes))
                self._live = await driver.read(route)
            self._applied, self._compared_at = wanted, now()
        if now() - self._checked_at >= CHECK_EVERY:
            self._setup_problems = await driver.check(route)
            self._checked_at = now()

    def _evidence(self, route: Route) -> Evidence:
        return Evidence(
            now=now(),
            primary=self._primary,
            lags=lag.measure(route, self._primary, self._sightings, now()),
            heartbeat_stale=self._heartbeat_stale(),
            settling=now() - self._primary_since < route.limits.max_lag,
            live=self._live,
        )

    @property
    def _primary(self) -> str | None:
        return self.kept.last_writer if self.kept else None

    def _heartbeat_age(self) -> float | None:
        return lag.heartbeat_age(self.route, self._primary, self._sightings, now()) if self.route else None

    def _heartbeat_stale(self) -> bool:
        return self.route is None or lag.is_stale(self.route, self._heartbeat_age())

    def writer_lost_for(self) -> float:
        """In units of `failure_timeout`. A route with no writer is every host's lot, and counts for nothing."""
        route = self.route
        if route is None:
            return 0.0
        sighting = self._sightings.get(route.writer or "", Sighting())
        if (
            route.writer is None
            or route.hold
            or (sighting.reachable and sighting.reading and sighting.reading.writable)
        ):
            self._writer_seen_at = now()
        return (now() - self._writer_seen_at) / route.failure_timeout

    def report(self, proxy_healthy: bool) -> ClusterReport:
        route = self.route
        if route is None:
            return ClusterReport()
        lags = lag.measure(route, self._primary, self._sightings, now())
        (epoch, revision), _ = self._applied or ((0, 0), None)
        live = self._live if proxy_healthy else replace(self._live, writers=(), readers=())
        return ClusterReport(
            epoch=epoch,
            revision=revision,
            writer=live.writers[0] if len(live.writers) == 1 else None,
            readers=sorted(live.readers),
            writer_busy=live.writer_busy,
            heartbeat_age=self._heartbeat_age(),
            servers={
                name: ServerView(reachable=one.reachable, lag_seconds=lags[name])
                for name, one in self._sightings.items()
            },
            problems=self._note_problems(route, proxy_healthy),
        )

    def _note_problems(self, route: Route, proxy_healthy: bool) -> dict[str, str]:
        problems = dict(self._choice.problems) if self._choice else {}
        if self.out_of_control and self._proxy_error and proxy_healthy:
            problems["proxy_error"] = self._proxy_error
        if self._setup_problems:
            problems["proxy_setup"] = ". ".join(self._setup_problems)
        denied = {name: one.error for name, one in self._sightings.items() if one.error and one.error.kind == "denied"}
        if denied:
            problems.pop("no_fit_reader", None)
            problems["agent_login_refused"] = (
                f"the agent cannot log in to {min(denied)}: {denied[min(denied)]}; "
                f"check user and password in [clusters.{self.name}]"
            )
        primary = self._sightings.get(self._primary or "", Sighting())
        age = self._heartbeat_age()
        silent_for = now() - self._primary_since if age is None else min(age, now() - self._primary_since)
        if primary.reading and primary.reachable and primary.reading.writable and silent_for > 3 * route.limits.max_lag:
            cause = primary.reading.problem or f"check that pt-heartbeat runs there, and writes {route.heartbeat_table}"
            problems["heartbeat_stale"] = (
                f"the heartbeat of {self._primary} has stopped, so lag is taken from the replicas' status; {cause}"
            )
        for key in problems.keys() - self._problems.keys():
            log.warning(problems[key], cluster=self.name)
        self._problems = problems
        return problems
