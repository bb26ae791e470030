"""One cluster on this proxy host: its route, its servers' lag, and the routing that follows from them."""

import math
import zlib
from collections.abc import Callable

import structlog

from tillerman_agent import servers
from tillerman_agent.policy import following, lag, readers, troubles
from tillerman_agent.policy.checks import Knowledge
from tillerman_agent.policy.lag import ServerReading
from tillerman_agent.policy.readers import Choice, Evidence
from tillerman_agent.policy.troubles import Look
from tillerman_agent.reconciler import COMPARE_EVERY, WAIT_UNDISTURBED_FOR, Reconciler
from tillerman_agent.state import Instruction, KeptRoute, Pin
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import ProxyDriver
from tillerman_core.route import DEFAULT_GROUP, MAX_NAMED_CLIENTS, ClusterReport, Route, ServerView
from tillerman_core.settings.agent import AgentClusterSettings
from tillerman_service.tasks import WakeUp, first_of, now

log = structlog.get_logger()


def is_older(route: Route, than: Route) -> bool:
    return route.version < than.version


_MOST_OF_SETUP = 16
_CLOSING_TAKES = 0.5


class ClusterAgent:
    def __init__(
        self, name: str, settings: AgentClusterSettings, on_change: Callable[[], None], site: str | None = None
    ) -> None:
        self.name = name
        self._site = site
        self.kept: KeptRoute | None = None
        # The route in force.
        self.route: Route | None = None
        self.pause: Instruction | None = None
        self.pin: Pin | None = None
        self.unlinked_since: float | None = None
        self.new_epoch_at = -math.inf
        self.setup_problems: list[str] = []
        self.proxy = Reconciler()
        self._settings = settings
        self._on_change = on_change
        self._route_changed = WakeUp()
        self._seen: dict[str, ServerReading] = {}
        self._primary: str | None = None
        self._primary_since = self._writable_at = now()
        # None for a route loaded from disk, until the servers or a controller confirm it.
        self._writer_seen_at: float | None = None
        self._choice = Choice()
        self._has_read_proxy = False
        self._writer_changed_at = -math.inf
        self._proxy_seconds: float | None = None

    @property
    def enforced(self) -> bool:
        return self.route is not None and self.route.mode != "observe"

    @property
    def may_change_proxy(self) -> bool:
        return self.enforced and self.pause is None

    @property
    def is_changing_writer(self) -> bool:
        """Whether the writer or the hold changed so recently that the change is probably still under way."""
        return now() - self._writer_changed_at < WAIT_UNDISTURBED_FOR

    def offer(self, route: Route, boot: str) -> None:
        """Take a controller's route, unless it is out of date."""
        kept = self.kept
        if kept and is_older(route, kept.route):
            log.warning("an older route is ignored", cluster=self.name, got=route.version, kept=kept.route.version)
            return
        last_writer = route.writer or (kept.last_writer if kept else None)
        followed = kept.followed if kept else None
        self._writer_seen_at = self._writer_seen_at or now()
        self.take(KeptRoute(route=route, last_writer=last_writer, confirmed_in_boot=boot, followed=followed))

    def take(self, kept: KeptRoute) -> None:
        self.kept = kept
        self.review()

    def review(self) -> None:
        """Work out the route in force."""
        if (kept := self.kept) is None:
            return
        followed = following.row_to_follow(kept.route, kept.last_writer, kept.followed, self._seen)
        if followed != kept.followed:
            self.kept = kept.model_copy(update={"followed": followed})
            if followed:
                log.info(f"the journal names {followed.primary} for epoch {followed.epoch}", cluster=self.name)
        pinned = self.pin.server if self.pin else None
        route = following.in_force(
            kept.route, kept.last_writer, followed, pinned, self._cut_off(kept.route), self._seen
        )
        if not route.groups.keys() <= self._groups:
            route = route.model_copy(update={"groups": {n: g for n, g in route.groups.items() if n in self._groups}})
        if (primary := route.writer or kept.last_writer) != self._primary:
            self._primary, self._primary_since, self._writable_at = primary, now(), now()
            self._writer_seen_at = self._writer_seen_at and now()
        if route != self.route:
            if self.route and route.epoch > self.route.epoch:
                self.new_epoch_at = now()
            if self.route is None or (route.writer, route.hold) != (self.route.writer, self.route.hold):
                self._writer_changed_at, self._proxy_seconds = now(), None
            self.route = route
            self._route_changed.wake()
        self._note_writer(route)
        self._seen |= lag.with_progress(route, self._primary, self._seen)

    @property
    def _groups(self) -> set[str]:
        return {DEFAULT_GROUP, *self._settings.reader_groups}

    def _cut_off(self, route: Route) -> bool:
        return self.unlinked_since is not None and now() - self.unlinked_since >= route.failure_timeout

    def _note_writer(self, route: Route) -> None:
        last_reading = self._seen.get(self._primary or "", ServerReading())
        if last_reading.writable:
            self._writable_at = now()
        # While a controller answers, a hold or a missing writer affects all hosts, so it does not count as a loss.
        waits_like_all = (route.writer is None or route.hold) and self._writer_seen_at and not self._cut_off(route)
        is_usable = last_reading.writable and not (last_reading.waiting_since or last_reading.logins_silent_since)
        if waits_like_all or (is_usable and not self._is_behind(route)):
            self._writer_seen_at = now()

    def _is_behind(self, route: Route) -> bool:
        return self.pin is None and following.is_behind(route, self._primary, self._seen)

    def writer_lost_for(self, holds_address: bool) -> float:
        """How long this host has been without a usable writer, in units of `failure_timeout`."""
        if self.route is None:
            return 0.0
        if self._writer_seen_at is None and not holds_address:
            return math.inf
        return (now() - (self._writer_seen_at or self._primary_since)) / self.route.failure_timeout

    def is_in_force(self, boot: str) -> bool:
        """Whether the proxy has a route that can be trusted."""
        if self.kept is None or self.route is None or self.proxy.out_of_control:
            return False
        left_behind = self.pause and self.route.writer and self.proxy.live.writers != (self.route.writer,)
        return (self.kept.confirmed_in_boot == boot or self.pin is not None) and not left_behind

    async def watch_servers(self) -> None:
        while True:
            if (route := self.route) is None:
                await self._route_changed.wait()
                continue
            watching = servers.watch(route, self._settings, self._seen, self._heartbeat_late, self._on_change)
            await first_of(watching, self._until_other_servers(route))

    async def _until_other_servers(self, route: Route) -> None:
        while self.route and servers.what_is_watched(self.route) == servers.what_is_watched(route):
            await self._route_changed.wait()

    async def reconcile(self, driver: ProxyDriver | None) -> None:
        """Choose the readers and update the proxy. With no driver, still choose them, for the HTTP checks."""
        self.review()
        if (route := self.route) is None:
            return
        try:
            due = driver is not None and await self.proxy.read_if_due(driver, route)
            if due and not self._has_read_proxy:
                # Until now it was a guess which readers were serving.
                self._choice, self._has_read_proxy = Choice(), True
            # A read may be slow, and a route that has been replaced meanwhile is not applied.
            route = self.route or route
            self._choice = readers.choose(route, self._evidence(route), self._choice)
            if driver:
                await self.proxy.apply(driver, route, self._choice.routing, due, self.may_change_proxy)
            if self._proxy_seconds is None and route is self.route and self.proxy.live.writers == (route.writer,):
                self._proxy_seconds = round(now() - self._writer_changed_at, 4)
            if driver and due and self.may_change_proxy:
                # The grace counts from when the limit was passed, so allow for the time to notice that and to act.
                lateness = route.tightest_lag / 10 + servers.reading_interval(route) + COMPARE_EVERY + _CLOSING_TAKES
                await self.proxy.disconnect(
                    driver, route, readers.past_their_grace(route, self._choice, now() + lateness)
                )
        except ProxyError as error:
            self.proxy.failed(error)
            self._choice = readers.choose(route, self._evidence(route), self._choice)

    def _evidence(self, route: Route) -> Evidence:
        return Evidence(
            now=now(),
            primary=self._primary,
            lags=lag.measure(route, self._primary, self._seen, now()),
            heartbeat_stale=self._heartbeat_stale(),
            settling=now() - self._primary_since < route.tightest_lag,
            live=self.proxy.live,
            unreachable=lag.unreachable(route, self._seen, now()),
            member_states={name: state for name, reading in self._seen.items() if (state := reading.member_state)},
            site=self._site,
            primary_shows_gtids=self._seen.get(self._primary or "", ServerReading()).shows_its_gtids,
        )

    def _heartbeat_age(self) -> float | None:
        return lag.heartbeat_age(self.route, self._primary, self._seen, now()) if self.route else None

    def _heartbeat_late(self) -> bool:
        return self.route is None or lag.is_late(self.route, self._heartbeat_age())

    def _heartbeat_stale(self) -> bool:
        return self.route is None or lag.is_stale(self.route, self._heartbeat_age())

    def _look(self, route: Route) -> Look:
        return Look(now(), route, self._primary, self._primary_since, self._seen)

    def knowledge(self) -> Knowledge | None:
        """What the HTTP checks need. Readers are chosen again, as `reconcile` may be waiting on a slow proxy."""
        if (route := self.route) is None:
            return None
        routing = readers.choose(route, self._evidence(route), self._choice).routing
        return Knowledge(self._look(route), routing, self._is_behind(route))

    def report(self, proxy_healthy: bool) -> ClusterReport:
        route, live = self.route, self.proxy.live
        instructed = {"paused": self.pause is not None, "pinned": self.pin.server if self.pin else None}
        if route is None:
            return ClusterReport().model_copy(update=instructed)
        lags = lag.measure(route, self._primary, self._seen, now())
        return ClusterReport(
            epoch=self.proxy.version[0],
            revision=self.proxy.version[1],
            writer=live.writers[0] if len(live.writers) == 1 and proxy_healthy else None,
            readers={group: sorted(names) for group, names in live.readers.items() if proxy_healthy},
            draining=sorted(set().union(*live.draining.values())) if proxy_healthy else [],
            proxy_seconds=self._proxy_seconds or 0.0,
            writer_busy=live.writer_busy,
            writer_clients=list(live.writer_clients[:MAX_NAMED_CLIENTS]),
            hides_transactions=live.hides_transactions,
            heartbeat_age=self._heartbeat_age(),
            servers={
                name: ServerView(
                    reachable=reading.reachable,
                    lag_seconds=lags[name],
                    silent_for=reading.silent_for(now()),
                    refusal=reading.refusal,
                )
                for name, reading in self._seen.items()
            },
            problems=self._problems(route, proxy_healthy),
        ).model_copy(update=instructed)

    def _problems(self, route: Route, proxy_healthy: bool) -> dict[str, str]:
        problems = troubles.of_servers(self._look(route))
        problems |= {} if "agent_login_refused" in problems else self._choice.problems
        problems |= self.proxy.problems() if proxy_healthy else {}
        problems |= {
            f"proxy_setup:{zlib.crc32(problem.encode()):08x}": problem
            for problem in self.setup_problems[:_MOST_OF_SETUP]
        }
        if self.kept and (unmatched := self.kept.route.groups.keys() ^ self._groups):
            problems["reader_group_unmatched"] = (
                f"only one of the controller and the agent has the reader group {', '.join(sorted(unmatched))}, so it "
                "is left alone; name it in the reader_groups of both"
            )
        sites = {server.site for server in route.servers.values()}
        if sites != {None} and self._site is None:
            problems["proxy_setup:site"] = (
                "the servers have sites, and this host none, so it reads from them all; set site"
            )
        if self.pause and not self.pause.ends_by_itself:
            problems["agent_paused"] = (
                f"the agent was paused {self.pause.describe()}, so its proxy follows neither lag nor a failover. "
                "To end that, run `tillerman agent resume` there"
            )
        if self.pin:
            effect = (
                "whatever the controller says" if self.pin.server in route.servers else "which is no server any more"
            )
            problems["writer_pinned"] = (
                f"the writer was pinned {self.pin.describe()} to {self.pin.server}, {effect}. "
                f"To end that, run `tillerman agent unpin-writer {self.name}` there"
            )
        if self._cut_off(route):
            problems |= troubles.without_controller(self._look(route), now() - self._writable_at)
        return problems
