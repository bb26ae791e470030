"""The checks of a cluster's servers, and their safe fixes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_core.settings.controller import ClusterSettings, ControllerSettings
from tillerman_deploy import record
from tillerman_deploy.admin import Administrator
from tillerman_deploy.boot import Options
from tillerman_deploy.doctor import (
    channels,
    durability,
    encryption,
    galera,
    heartbeat,
    parallel,
    replication,
    topology,
    writers,
)
from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.estate import Estate

CHECKS = (
    *topology.CHECKS,
    *channels.CHECKS,
    *replication.CHECKS,
    *durability.CHECKS,
    *writers.CHECKS,
    *heartbeat.CHECKS,
    *encryption.CHECKS,
    # Last, because a fix that finds an applier held up ends the run.
    *parallel.CHECKS,
)
# All that routing rests on. The other fixes could damage what another tool has set up.
_OF_ANY = (topology.reachable, writers.grants, writers.requires_tls, *heartbeat.CHECKS, *encryption.CHECKS)
GALERA_CHECKS = (*_OF_ANY, *galera.CHECKS, writers.non_innodb, topology.sites)


def diagnose(estate: Estate) -> list[Finding]:
    return [finding for check in _checks_of(estate) for finding in check(estate)]


def _checks_of(estate: Estate) -> Sequence[Callable[[Estate], Iterator[Finding]]]:
    if estate.is_galera:
        return GALERA_CHECKS
    if estate.foreign is None:
        return CHECKS
    # Without GTIDs, the usual checks are the way to them.
    return (topology.not_managed, *(CHECKS if estate.foreign[0] == "no_gtids" else _OF_ANY))


class ServerDoctor:
    def __init__(
        self, config: Path, name: str, settings: ClusterSettings, admin: Administrator, options: Mapping[str, Options]
    ) -> None:
        self.subject = name
        self._config = config.absolute()
        self._record_path = record.path_of(config, name)
        self._settings = settings
        self._admin = admin.of(settings)
        self._options = dict(options)

    async def look(self) -> Estate:
        estate = await self._admin.with_beat_interval(await self._admin.survey(self.subject, self._settings))
        return replace(estate, options=self._options, record=record.load(self._record_path), config=self._config)

    async def examine(self) -> list[Finding]:
        return diagnose(await self.look())

    async def treat(self, findings: Sequence[Finding]) -> None:
        """What is about to change is recorded first."""
        estate = await self._admin.survey(self.subject, self._settings)
        servers = estate.servers
        # The plan may be minutes old, and the primary may have died meanwhile.
        for name in (found.where for found in findings if found.check in replication.FIXES_THAT_DISCARD_THE_RELAY_LOG):
            if not (estate.primary and name in servers and replication.can_fetch_again(servers[name].status)):
                raise TillermanError(
                    f"{name} no longer replicates from a primary, and the fix would discard its relay log. "
                    "Nothing was changed; run this again when it does"
                )
        if kept := record.load(self._record_path):
            for finding in (found for found in findings if found.variables):
                kept.note_fix(finding.where, finding.variables, servers.get(finding.where))
            record.save(self._record_path, kept)
        await self._admin.run(self._settings, [step for finding in findings for step in finding.fix])


class ControllerDoctor:
    """The checks of the controller's own settings. None has a fix that is safe to apply."""

    subject = "the controller"

    def __init__(self, settings: ControllerSettings) -> None:
        self._settings = settings

    async def examine(self) -> list[Finding]:
        settings = self._settings
        expiries = {what: end for name in settings.clusters for what, end in settings.expiries(name).items()}
        return [
            *encryption.plain_http(self.subject, settings.http_links()),
            *encryption.expiring(self.subject, expiries),
        ]
