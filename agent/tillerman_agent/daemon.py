"""The agent's loops. Each can wait on something slow without holding up the others."""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime

import structlog

from tillerman_agent.alerts import Alerts
from tillerman_agent.check_server import CheckServer
from tillerman_agent.cluster import ClusterAgent
from tillerman_agent.drivers import create_driver
from tillerman_agent.floating_ip import FloatingIp
from tillerman_agent.link import Link
from tillerman_agent.orders import Orders
from tillerman_agent.policy import checks
from tillerman_agent.policy.fitness import Claim, Condition, next_claim
from tillerman_agent.questions import Questions
from tillerman_agent.state import AgentState, controls_file, state_file, this_boot
from tillerman_core import expiry
from tillerman_core.errors import ProxyError, TillermanError
from tillerman_core.fitness import Fitness
from tillerman_core.route import Report, Route, RoutePush
from tillerman_core.settings.agent import AgentSettings
from tillerman_keepalived.track import LONG_SILENCE
from tillerman_service.logs import warn_of_plain_links
from tillerman_service.tasks import WakeUp, ask_fairly, first_of, now

log = structlog.get_logger()

TICK = 0.1
TICK_DURING_DRAIN = 0.005
REPORT_EVERY = 0.2
CHECK_SETUP_EVERY = 10.0
# Seconds without a leader before the agent sends its own alerts. A controller's restart takes less.
CUT_OFF_AFTER = 5.0


class Agent:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._driver = create_driver(settings)
        self._reconciled_at = self._told_at = 0.0
        self._boot = this_boot()
        self._reconcile_bell, self._tell_bell, self._save_bell, self._check_bell = (
            WakeUp(),
            WakeUp(),
            WakeUp(),
            WakeUp(),
        )
        self._clusters = {
            name: ClusterAgent(name, cluster, self._reconcile_bell.wake, settings.site)
            for name, cluster in settings.clusters.items()
        }
        self._alerts = Alerts(settings)
        self._expiries = settings.expiries()
        self._link = Link(settings.name, settings.controller, settings.clusters, self._take_push)
        keepalived = settings.keepalived
        self._floating_ip = FloatingIp(settings.name, keepalived, self._tell_bell.wake) if keepalived else None
        self._claim: Claim | None = None
        self._proxy_healthy: bool | None = None
        # The proxy has been down, so what it routes to is unknown until it has been compared.
        self._proxy_returning = False

        self._state_file, self._controls_file = state_file(settings.state_dir), controls_file(settings.state_dir)
        self._orders = Orders(self._controls_file, self._floating_ip, self._reconcile_bell.wake)
        self._questions = Questions(self._driver, self._route_of, self._tell_bell.wake)
        self._controls_stamp, self._controls = self._controls_file.stamp(), self._controls_file.load()
        self._controls_problem: dict[str, str] = {}
        self.reload_error = ""
        self._state = self._state_file.load()
        self._pass_on_controls()
        for name in self._state.routes.keys() & self._clusters.keys():
            self._clusters[name].take(self._state.routes[name])

    async def run(self) -> None:
        warn_of_plain_links(self._settings.http_links())
        loops = [self._probe(), self._reconcile(), self._check_setup(), self._tell(), self._save()]
        loops += [self._link.run(), self._orders.run(), self._questions.run(), self._alerts.chat.run()]
        loops += [cluster.watch_servers() for cluster in self._clusters.values()]
        loops += [self._floating_ip.run()] if self._floating_ip else []
        loops += [CheckServer(self._settings.checks.listen, self._answer_check).run()] if self._settings.checks else []
        try:
            await first_of(*loops)
        finally:
            await self._driver.close()

    def turned_at(self) -> float | None:
        return min(self._reconciled_at, self._told_at) or None

    def is_busy(self) -> bool:
        return any(
            cluster.route and cluster.route.hold for cluster in self._clusters.values() if not self._link.down_since
        )

    def _route_of(self, name: str) -> Route | None:
        cluster = self._clusters.get(name)
        return cluster.route if cluster and cluster.may_change_proxy else None

    def _take_push(self, push: RoutePush) -> None:
        for route in push.routes:
            if cluster := self._clusters.get(route.cluster):
                if cluster.route is None or (cluster.route.mode, cluster.route.servers) != (route.mode, route.servers):
                    self._check_bell.wake()
                cluster.offer(route, self._boot)
        self._orders.take(push.orders)
        self._questions.take(push.questions)
        self._reconcile_bell.wake()

    def _reread_controls(self) -> None:
        if (stamp := self._controls_file.stamp()) != self._controls_stamp:
            self._controls_stamp = stamp
            try:
                self._controls, self._controls_problem = self._controls_file.load(), {}
            except TillermanError as error:
                self._controls_problem = {"controls_unreadable": str(error)}
            self._check_bell.wake()
        self._pass_on_controls()

    def _pass_on_controls(self) -> None:
        for name, cluster in self._clusters.items():
            cluster.pause, cluster.pin = self._controls.paused.get(name), self._controls.pinned.get(name)
            cluster.unlinked_since = self._link.unled_since.get(name)

    def _note_state(self) -> None:
        routes = {name: cluster.kept for name, cluster in self._clusters.items() if cluster.kept}
        if (routes, self._controls.serial) != (self._state.routes, self._state.controls_applied):
            self._state = AgentState(routes=routes, controls_applied=self._controls.serial)
            self._save_bell.wake()

    async def _save(self) -> None:
        """Save the state in a loop of its own, so that a slow or full disk never delays a route."""
        while True:
            await self._save_bell.wait()
            try:
                await asyncio.to_thread(self._state_file.save, self._state)
            except TillermanError as error:
                log.error(f"the route is not kept: {error}")
                await asyncio.sleep(5)
                self._save_bell.wake()

    async def _probe(self) -> None:
        while True:
            try:
                await ask_fairly(self._driver.probe, self._settings.probe_timeout)
                if not self._proxy_healthy:
                    log.info("the proxy answers")
                    self._note_proxy(healthy=True)
            except ProxyError as error:
                if self._proxy_healthy is not False:
                    log.warning(f"the proxy does not answer: {error}")
                    self._note_proxy(healthy=False)
            await first_of(self._driver.idle(), timeout=min(self._settings.probe_timeout / 4, 0.25))

    def _note_proxy(self, healthy: bool) -> None:
        self._proxy_healthy = healthy
        self._proxy_returning = self._proxy_returning or not healthy
        for cluster in self._clusters.values():
            cluster.proxy.forget_proxy()
        for wake_up in (self._tell_bell, self._reconcile_bell, self._check_bell):
            wake_up.wake()

    async def _reconcile(self) -> None:
        while True:
            self._reread_controls()
            for cluster in self._clusters.values():
                await cluster.reconcile(self._driver if self._proxy_healthy else None)
            self._note_state()
            self._reconciled_at = now()
            self._tell_bell.wake()
            busy = any(
                agent.route and agent.route.hold and agent.proxy.live.writer_busy for agent in self._clusters.values()
            )
            await self._reconcile_bell.wait(TICK_DURING_DRAIN if busy else TICK)

    async def _check_setup(self) -> None:
        pause = TICK
        while True:
            await self._check_bell.wait(pause)
            clusters = [cluster for cluster in self._clusters.values() if cluster.route]
            last_pause, pause = pause, 1.0
            at_ease = all(agent.proxy.in_line and not agent.is_changing_writer for agent in clusters)
            if not (self._proxy_healthy and clusters and at_ease):
                continue
            may_change = all(cluster.may_change_proxy for cluster in self._clusters.values())
            try:
                found = await self._driver.check([agent.route for agent in clusters if agent.route], may_change)
            except ProxyError:
                continue  # Reconciling meets the same fault, and reports it.
            before = [cluster.setup_problems for cluster in clusters]
            for cluster in clusters:
                cluster.setup_problems = found.get(cluster.name, [])
            # A new finding may be a passing state, such as a server that is shutting down.
            if before == [cluster.setup_problems for cluster in clusters]:
                pause = min(CHECK_SETUP_EVERY, max(pause, 2 * last_pause))

    async def _tell(self) -> None:
        """Update keepalived and report to the controllers, at once if something that they act on has changed."""
        told: tuple[object, float] = (None, 0.0)
        while True:
            await self._tell_bell.wait(REPORT_EVERY)
            if self._proxy_healthy is None:
                continue
            self._told_at = now()
            self._claim_address(self._proxy_healthy)
            report = self._report(self._proxy_healthy)
            gist = report.model_dump(exclude={"clusters": {"__all__": {"heartbeat_age", "servers"}}})
            if gist != told[0] or now() - told[1] >= REPORT_EVERY:
                self._link.send(report)
                self._alert(report)
                told = (gist, now())

    def _report(self, proxy_healthy: bool) -> Report:
        floating_ip, fitness = self._floating_ip, self._claim.fitness if self._claim else Fitness.UNCONFIRMED
        return Report(
            proxy_healthy=proxy_healthy,
            holds_vip=bool(floating_ip and floating_ip.holds),
            vip=floating_ip.ips[0] if floating_ip else None,
            site=self._settings.site,
            unfit=None if fitness is Fitness.FIT else fitness.value,
            preferred=bool(floating_ip and floating_ip.preferred),
            drained=self._controls.drained is not None,
            called_by=floating_ip.called_by if floating_ip else None,
            problems=self._controls_problem
            | ({"reload_failed": self.reload_error} if self.reload_error else {})
            | self._expiring_certificates()
            | (floating_ip.problems() if floating_ip and self._claim else {}),
            clusters={name: cluster.report(proxy_healthy) for name, cluster in self._clusters.items()},
            answers=[*self._orders.answers, *self._questions.answers],
        )

    def _expiring_certificates(self) -> dict[str, str]:
        warnings = expiry.warnings({**self._expiries, **self._link.expiries()}, datetime.now(UTC))
        return {"certificate_expires": ". ".join(warnings.values())} if warnings else {}

    def _alert(self, report: Report) -> None:
        down_since, of_host = self._link.down_since, dict(report.problems)
        cut_off = down_since is not None and now() - down_since >= CUT_OFF_AFTER
        if cut_off:
            of_host["controller_unreachable"] = (
                f"no leader of {', '.join(self._link.unled_since)} answers. Traffic flows, but nothing may fail over"
            )
        if not report.proxy_healthy:
            of_host["proxy_down"] = "the proxy does not answer"
        problems = {(self._settings.name, kind): text for kind, text in of_host.items()}
        problems |= {
            (name, kind): text for name, cluster in report.clusters.items() for kind, text in cluster.problems.items()
        }
        self._alerts.review(problems, linked=down_since is None, cut_off=cut_off)

    def _claim_address(self, proxy_healthy: bool) -> None:
        enforced = [cluster for cluster in self._clusters.values() if cluster.enforced]
        if not enforced:
            self._claim = None
            if self._floating_ip:
                self._floating_ip.keep_last_claim()
            return
        if proxy_healthy and all(cluster.proxy.in_line or cluster.proxy.out_of_control for cluster in enforced):
            self._proxy_returning = False
        holds = bool(self._floating_ip and self._floating_ip.holds)
        condition = Condition(
            now=now(),
            holds=holds,
            proxy_serves=proxy_healthy and not self._proxy_returning,
            route_in_force=all(cluster.is_in_force(self._boot) for cluster in enforced),
            writer_lost_for=max(cluster.writer_lost_for(holds) for cluster in enforced),
            drained=self._controls.drained is not None,
        )
        claim = next_claim(condition, self._claim)
        if self._claim is None or claim.fitness is not self._claim.fitness:
            log.info(f"fitness for the address: {claim.fitness.value}")
        self._claim = claim
        if self._floating_ip:
            # The bonus for a new epoch lasts as long as keepalived on another host tolerates a silent agent.
            new_epoch = any(now() - cluster.new_epoch_at < LONG_SILENCE + 5 for cluster in enforced)
            self._floating_ip.claim(claim.fitness, new_epoch)

    def _answer_check(self, path: list[str], query: Mapping[str, str]) -> checks.Answer:
        if path == ["metrics"]:
            # An agent that is never scraped spends no memory on this.
            from tillerman_agent.metrics import scrape

            report, linked = self._report(bool(self._proxy_healthy)), self._link.down_since is None
            return 200, scrape(self._settings.name, report, linked, self._alerts.chat).decode().rstrip("\n")
        fitness = self._claim.fitness if self._claim else None
        if fitness is Fitness.NO_WRITER and self._controls.drained:
            fitness = Fitness.DRAINED
        clusters = {name: cluster.knowledge() if name in path else None for name, cluster in self._clusters.items()}
        return checks.answer(path, query, fitness, clusters)
