"""`agent take-over` and `hand-back`. What was found is stored before anything is changed, so both can be run again."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import structlog

from tillerman_agent.state import StateFile, state_file
from tillerman_core.errors import ProxyError, Refused, TillermanError, UsageError
from tillerman_core.settings.agent import AgentSettings
from tillerman_proxysql import handover, kills, multiplexing, rows, setup
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.handover import Found
from tillerman_service.files import Versioned

log = structlog.get_logger()


class Originals(Versioned):
    # A format 1 file never holds kills.VARIABLE, and a release that reads only format 1 could not restore it.
    format_version: int = 2
    clusters: dict[str, Found] = {}
    # The original values of variables. They apply to the whole proxy, so they are restored with the last cluster.
    variables: dict[str, str] = {}
    # The values of variables before `doctor --fix`. Only `release` restores them.
    fixed: dict[str, str] = {}


def _originals_file(settings: AgentSettings) -> StateFile[Originals]:
    return StateFile(settings.state_dir / "handover.json", Originals, "put ProxySQL's rows back by hand")


async def note_originals(settings: AgentSettings, admin: Admin, cluster: str) -> Found:
    """Record ProxySQL's servers and variables. The first record is kept, as later ones show the agent's changes."""
    found = await handover.find(admin, rows.hostgroups(settings.places()[cluster]))
    variables = await admin.variables()

    def store() -> None:
        with _originals_file(settings).editing() as originals:
            earlier = originals.clusters.get(cluster, found)
            originals.clusters[cluster] = Found(pairs=found.pairs or earlier.pairs, servers=earlier.servers)
            for name in variables.keys() & {setup.HEARTBEAT_VARIABLE, setup.SERVER_SYNC_VARIABLE}:
                originals.variables.setdefault(name, variables[name])

    await asyncio.to_thread(store)
    return found


async def note_variables(settings: AgentSettings, admin: Admin, names: Sequence[str]) -> None:
    variables = await admin.variables()
    with _originals_file(settings).editing() as originals:
        originals.fixed = {name: variables[name] for name in names} | originals.fixed


async def note_originals_if_possible(settings: AgentSettings, admin: Admin, cluster: str) -> None:
    """Like `note_originals`, but only log a failure to write the file: a full disk must not block routing."""
    try:
        await note_originals(settings, admin, cluster)
    except ProxyError:
        raise
    except TillermanError as error:
        log.warning(f"`agent hand-back` will not know ProxySQL's old rows: {error}")


async def note_variable_if_possible(settings: AgentSettings, name: str, value: str) -> None:
    """Record a variable just before the agent changes it, so that `hand-back` restores only what was changed."""

    def store() -> None:
        with _originals_file(settings).editing() as originals:
            originals.variables.setdefault(name, value)

    try:
        await asyncio.to_thread(store)
    except TillermanError as error:
        log.warning(f"`agent hand-back` will not know that {name} was {value}: {error}")


class Handover:
    def __init__(self, settings: AgentSettings) -> None:
        if settings.proxysql is None:
            raise UsageError("this is for ProxySQL; the agent takes nothing over from another proxy")
        self._settings = settings
        self._admin = Admin(settings.proxysql)
        self._file = _originals_file(settings)

    def check_agent_will_route(self, cluster: str) -> None:
        kept = state_file(self._settings.state_dir).load().routes.get(cluster)
        if kept is None or kept.route.mode == "observe":
            message = f"the agent does not route {cluster} yet, so nothing would follow a new primary"
            raise Refused("mode_forbids", f'{message}; first set its mode to "follow", "manual" or "auto"')

    def check_was_taken_over(self, cluster: str) -> None:
        if cluster not in self._file.load().clusters:
            raise UsageError(f"the agent has never routed {cluster} on this host, so there is nothing to hand back")

    def originals(self) -> Originals:
        return self._file.load()

    async def undo_fixes(self) -> AsyncIterator[str]:
        with contextlib.closing(self._admin) as admin:
            for name, value in self._file.load().fixed.items():
                await admin.set_variable(name, value)
                yield f"{name} is {value!r} again."
        with self._file.editing() as originals:
            originals.fixed = {}

    async def take_over(self, cluster: str) -> AsyncIterator[str]:
        hostgroups = rows.hostgroups(self._settings.places()[cluster])
        with contextlib.closing(self._admin) as admin:
            await note_originals(self._settings, admin, cluster)
            # Stop the sync first, or this host would copy the mysql_replication_hostgroups row back from a peer.
            if await handover.stop_copying_servers(admin):
                yield "ProxySQL Cluster no longer syncs any hostgroup to this host. Users and rules still sync."
            # Record again, because the last sync may have brought that row.
            found = await note_originals(self._settings, admin, cluster)
            await handover.take_over(admin, hostgroups)
            if found.pairs:
                yield f"The row of {cluster} is out of mysql_replication_hostgroups, and kept in {self._file.path}."
            if await multiplexing.install(admin):
                yield "Three query rules now let pooled clients follow a switchover. They change no query's hostgroup."

    async def hand_back(self, cluster: str) -> AsyncIterator[str]:
        kept = self._file.load()
        with contextlib.closing(self._admin) as admin:
            await handover.hand_back(admin, rows.hostgroups(self._settings.places()[cluster]), kept.clusters[cluster])
            yield f"The rows of {cluster} have their old weights and limits, and today's writer."
            if kept.clusters[cluster].pairs:
                yield "ProxySQL's monitor moves its servers again."
            variables, is_last = await admin.variables(), len(kept.clusters) == 1
            view = self._settings.proxysql.heartbeat_view if self._settings.proxysql else False
            ours = {setup.HEARTBEAT_VARIABLE: view, setup.SERVER_SYNC_VARIABLE: "0", kills.VARIABLE: "false"}
            for name, value in kept.variables.items():
                # Leave a value that someone else has set since.
                if is_last and value != variables[name] == ours[name]:
                    await admin.set_variable(name, value)
                    yield f"{name} is {value!r} again."
            if is_last and await multiplexing.remove(admin):
                yield "tillerman's query rules are removed."
        with self._file.editing() as originals:
            originals.clusters.pop(cluster, None)
            originals.variables = originals.variables if originals.clusters else {}
