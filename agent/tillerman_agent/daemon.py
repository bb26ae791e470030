"""The agent's loops. Each can wait on something slow without holding up the others."""

import asyncio

import structlog

from tillerman_agent.cluster import ClusterAgent
from tillerman_agent.floating_ip import FloatingIp
from tillerman_agent.link import Link
from tillerman_agent.policy.fitness import Condition
from tillerman_agent.state import AgentState, StateFile, this_boot
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import ProxyDriver
from tillerman_core.route import Report, Route
from tillerman_core.settings.agent import AgentSettings
from tillerman_haproxy.driver import Backends, HaproxyDriver
from tillerman_proxysql.driver import ProxysqlDriver
from tillerman_proxysql.rows import Hostgroups
from tillerman_service.tasks import Bell, first_of, now

log = structlog.get_logger()

TICK = 0.1
TICK_DURING_HOLD = 0.01
REPORT_EVERY = 0.2


async def serve(settings: AgentSettings) -> None:
    await Agent(settings, create_driver(settings)).run()


def create_driver(settings: AgentSettings) -> ProxyDriver:
    clusters = settings.clusters.items()
    if settings.proxysql:
        groups = {name: Hostgroups(one.writer_hostgroup or 0, one.reader_hostgroup or 0) for name, one in clusters}
        return ProxysqlDriver(settings.proxysql, groups, settings.probe_timeout)
    assert settings.haproxy is not None
    backends = {name: Backends(one.writer_backend or "", one.reader_backend or "") for name, one in clusters}
    return HaproxyDriver(settings.haproxy, backends, settings.probe_timeout)


class Agent:
    def __init__(self, settings: AgentSettings, driver: ProxyDriver) -> None:
        self._settings = settings
        self._driver = driver
        self._boot = this_boot()
        self._reconcile_bell, self._tell_bell, self._save_bell = Bell(), Bell(), Bell()
        self._clusters = {
            name: ClusterAgent(name, cluster, self._reconcile_bell.ring) for name, cluster in settings.clusters.items()
        }
        self._link = Link(settings.name, settings.controller, self._take_routes)
        keepalived = settings.keepalived
        self._floating_ip = FloatingIp(settings.name, keepalived, self._tell_bell.ring) if keepalived else None
        self._state_file = StateFile(settings.state_dir)
        self._proxy_healthy: bool | None = None
        # The proxy has been down, so what it routes to is unknown until it has been compared.
        self._proxy_returning = False
        for name, kept in self._state_file.load().routes.items():
            if name in self._clusters:
                self._clusters[name].take(kept)

    async def run(self) -> None:
        loops = [self._probe(), self._reconcile(), self._tell(), self._save(), self._link.run()]
        loops += [cluster.watch_servers() for cluster in self._clusters.values()]
        loops += [self._floating_ip.watch()] if self._floating_ip else []
        try:
            await first_of(*loops)
        finally:
            self._driver.close()

    def _take_routes(self, routes: list[Route]) -> None:
        for route in routes:
            cluster = self._clusters.get(route.cluster)
            if cluster and cluster.offer(route, self._boot):
                self._save_bell.ring()
        self._reconcile_bell.ring()

    async def _save(self) -> None:
        """Apart from the rest: a slow or full disk must not keep a route from the proxy."""
        while True:
            await self._save_bell.wait()
            state = AgentState(routes={name: one.kept for name, one in self._clusters.items() if one.kept})
            try:
                await asyncio.to_thread(self._state_file.save, state)
            except OSError as error:
                log.error(f"cannot keep the route in {self._settings.state_dir}: {error.strerror}")
                await asyncio.sleep(5)
                self._save_bell.ring()

    async def _probe(self) -> None:
        while True:
            try:
                await self._driver.probe()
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
            cluster.forget_proxy()
        self._tell_bell.ring()
        self._reconcile_bell.ring()

    async def _reconcile(self) -> None:
        while True:
            if self._proxy_healthy:
                for cluster in self._clusters.values():
                    await cluster.reconcile(self._driver)
                self._tell_bell.ring()
            holding = any(cluster.route and cluster.route.hold for cluster in self._clusters.values())
            await self._reconcile_bell.wait(TICK_DURING_HOLD if holding else TICK)

    async def _tell(self) -> None:
        """Tells keepalived, and the controller: at once when something that they act on has changed."""
        told: tuple[object, float] = (None, 0.0)
        while True:
            await self._tell_bell.wait(TICK)
            if self._proxy_healthy is None:
                continue
            self._claim_address(self._proxy_healthy)
            report = Report(
                proxy_healthy=self._proxy_healthy,
                holds_vip=bool(self._floating_ip and self._floating_ip.holds),
                vip=self._floating_ip.ip if self._floating_ip else None,
                clusters={name: cluster.report(self._proxy_healthy) for name, cluster in self._clusters.items()},
            )
            gist = report.model_dump(exclude={"clusters": {"__all__": {"heartbeat_age", "servers"}}})
            if gist != told[0] or now() - told[1] >= REPORT_EVERY:
                self._link.send(report)
                told = (gist, now())

    def _claim_address(self, proxy_healthy: bool) -> None:
        enforced = [cluster for cluster in self._clusters.values() if cluster.enforced]
        if self._floating_ip is None or not enforced:
            return
        if proxy_healthy and all(cluster.in_line or cluster.out_of_control for cluster in enforced):
            self._proxy_returning = False
        self._floating_ip.claim(
            Condition(
                now=now(),
                holds=self._floating_ip.holds,
                proxy_serves=proxy_healthy and not self._proxy_returning,
                route_in_force=all(
                    cluster.kept and cluster.kept.confirmed_in_boot == self._boot and not cluster.out_of_control
                    for cluster in enforced
                ),
                writer_lost_for=max(cluster.writer_lost_for() for cluster in enforced),
            )
        )
