"""The checks of one proxy host, and their safe fixes."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from tillerman_agent.drivers import create_driver
from tillerman_agent.handover import note_variables
from tillerman_agent.state import state_file
from tillerman_core.errors import ProxyError, UsageError
from tillerman_core.route import Route
from tillerman_core.settings.agent import AgentSettings, ProxysqlSettings
from tillerman_deploy.doctor import encryption, keepalived
from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.steps import step
from tillerman_keepalived import conf, render
from tillerman_proxysql import kills, latent_faults, multiplexing, rows, setup
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.setup import Fault

_DOUBLE_WRITES = ("query_retries_on_failure", "rule_repeats_writes")
_LOSE_WRITES = ("kill_on_disconnect", "kill_on_timeout", "kill_by_rule")
_FIGHT_THE_AGENT = ("cluster_sync", "monitored_hostgroups")
_AFTER_A_TAKE_OVER = (*_FIGHT_THE_AGENT, "pool_rules")
# They change how every query of every cluster is served.
_FOR_A_PERSON = ("multiplexing", "query_digests", "heartbeat_view", "kill_on_timeout")


class HostDoctor:
    def __init__(self, config: Path, settings: AgentSettings, keepalived_conf: Path) -> None:
        self.subject = settings.name
        self._config = config.absolute()
        self._settings = settings
        self._keepalived_conf = keepalived_conf.absolute()
        self._values: dict[str, str] = {}

    async def examine(self) -> list[Finding]:
        kept = state_file(self._settings.state_dir).load().routes
        routes = [kept[name].route for name in self._settings.clusters if name in kept]
        try:
            found = await (
                self._of_proxysql(self._settings.proxysql, routes)
                if self._settings.proxysql
                else self._of_another(routes)
            )
        except ProxyError as error:
            fix = step("by_hand", self.subject, f"start it, or correct [{self._settings.proxy_kind}] in {self._config}")
            found = [Finding("proxy_reachable", "error", self.subject, str(error), [fix])]
        return found + self._of_keepalived() + list(self._of_tls())

    def _of_tls(self) -> Iterator[Finding]:
        yield from encryption.plain_http(self.subject, self._settings.http_links())
        yield from encryption.expiring(self.subject, self._settings.expiries())
        for name, cluster in self._settings.clusters.items():
            yield from encryption.of_cluster_settings(self.subject, name, cluster.tls)

    async def _of_proxysql(self, proxysql: ProxysqlSettings, routes: Sequence[Route]) -> list[Finding]:
        with contextlib.closing(Admin(proxysql)) as admin:
            variables = await admin.variables()
            faults = await setup.of_the_proxy(admin, variables) + await multiplexing.faults(admin)
            for places in self._settings.places().values():
                faults += await setup.of_a_cluster(admin, rows.hostgroups(places))
            table = routes[0].heartbeat_table if routes else None
            faults += await latent_faults.faults(admin, variables, proxysql.heartbeat_view or None, table)
            if on_mariadb := [route for route in routes if kills.could_lose_writes(route)]:
                faults += await kills.on_disconnect(admin, variables) + kills.on_timeouts(variables)
            for route in on_mariadb:
                faults += await kills.by_rules(admin, self._settings.places()[route.cluster].writer)
        self._values = dict(fault.variable for fault in faults if fault.variable)
        return [self._finding(fault, routes) for fault in dict.fromkeys(faults)]

    def _finding(self, fault: Fault, routes: Sequence[Route]) -> Finding:
        is_routed = any(route.mode != "observe" for route in routes)
        loses_writes = fault.check in _LOSE_WRITES and any(map(kills.must_be_prevented, routes))
        fix = (
            step("by_hand", self.subject, fault.advice) if fault.advice else step("proxysql", self.subject, *fault.fix)
        )
        fights, has_to_wait = fault.check in _FIGHT_THE_AGENT, fault.check in _AFTER_A_TAKE_OVER and not is_routed
        return Finding(
            f"proxysql_{fault.check}",
            "error" if fault.check in _DOUBLE_WRITES or loses_writes or (fights and is_routed) else "warning",
            self.subject,
            fault.harm + (". Fix this once the mode is follow" if has_to_wait else ""),
            [fix],
            safe=fault.variable is not None and fault.check not in _FOR_A_PERSON,
            variables=fault.variable[:1] if fault.variable else (),
        )

    async def _of_another(self, routes: Sequence[Route]) -> list[Finding]:
        driver = create_driver(self._settings)
        try:
            await driver.probe()
            found = await driver.check(routes, may_change=False)
        finally:
            await driver.close()
        findings = []
        for problem in dict.fromkeys(problem for own in found.values() for problem in own):
            harm, _, advice = problem.rpartition("; ")
            findings.append(
                Finding(
                    f"{self._settings.proxy_kind}_setup",
                    "error",
                    self.subject,
                    harm or advice,
                    [step("by_hand", self.subject, advice)],
                )
            )
        if len(routes) < len(self._settings.clusters):
            fix = step("by_hand", self.subject, "start the controller and the agent")
            findings.append(
                Finding(
                    "no_route",
                    "note",
                    self.subject,
                    "the proxy's servers are not checked until the agent has a route",
                    [fix],
                )
            )
        return findings

    def _of_keepalived(self) -> list[Finding]:
        if self._settings.keepalived is None:
            return []
        if not self._keepalived_conf.is_file():
            raise UsageError(f"{self._keepalived_conf} is no file; name keepalived's main file with --keepalived")
        seen = keepalived.Keepalived(
            self.subject,
            self._config,
            self._settings.keepalived,
            conf.read(self._keepalived_conf),
            [],
            conf.test(self._keepalived_conf),
        )
        for name, text in render.render(self._settings, seen.folder).items():
            if not (path := seen.folder / name).exists() or path.read_text(errors="replace") != text:
                seen.outdated.append(name)
        return [finding for check in keepalived.CHECKS for finding in check(seen)]

    async def treat(self, findings: Sequence[Finding]) -> None:
        """Not by the statements that are shown: those would publish anyone's unloaded edits too."""
        assert self._settings.proxysql is not None
        names = [variable for finding in findings for variable in finding.variables]
        with contextlib.closing(Admin(self._settings.proxysql)) as admin:
            await note_variables(self._settings, admin, names)
            for name in names:
                await admin.set_variable(name, self._values[name])
