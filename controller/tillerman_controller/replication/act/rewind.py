"""Undoes a server's extra transactions from its own binlogs, so that it rejoins with no copy."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from tillerman_controller.model.operation import Operation, Plan
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.act.server_work import ServerWork, Steps
from tillerman_controller.replication.decide import errant_notes, rewinds
from tillerman_core.errors import TillermanError
from tillerman_core.observation import LOCK_WAIT_TIMEOUT, ServerError
from tillerman_core.refusals import Refusal
from tillerman_core.rewind import CannotRewind, RewindPlan, RowComparison

Result = TypeVar("Result")
# A server's error may pass. Silence and locks are waited out for as long as `rebuild_timeout` allows.
_MOST_ERRORS = 5
# A dry run holds the cluster's lock, which a failover would need.
_DRY_RUN_PATIENCE = 0.5
# Stored as the detail of `compare`, before the server forgets which rows those were.
_EQUAL = "the rows are equal"


class Rewind(ServerWork):
    def _steps(self) -> Steps:
        return {
            "leave": self._leave,
            "save": self._save,
            "plan": self._plan,
            "undo": self._undo,
            "reset": self._reset,
            "compare": self._compare,
        }

    def _after(self, situation: Situation, ended: Operation, error: TillermanError | None) -> Situation:
        # An undo that is refused has been rolled back.
        is_untouched = not ended.has_begun("undo") or (isinstance(error, CannotRewind) and not ended.has_begun("reset"))
        return rewinds.ended(situation, ended, is_untouched, cannot_be_undone=isinstance(error, CannotRewind))

    @property
    def _found(self) -> RewindPlan:
        return self._cluster.state.rebuilds.rewind_plans[self._name]

    async def _plan(self) -> None:
        cluster, name = self._cluster, self._name
        if name in cluster.state.rebuilds.rewind_plans:
            return
        await self._until(lambda situation: rewinds.is_at_rest(situation, name), "waiting for its applier")
        found = await self._patiently(lambda: _read_plan(cluster, cluster.situation(), name))
        if rewinds.needs_the_binlogs_word(cluster.situation(), self._operation) and (
            sign := rewinds.sign_of_a_later_write(cluster.situation(), name, found)
            or await self._patiently(lambda: self._database.sign_of_an_answer(found))
        ):
            raise Refusal.CLIENTS_MAY_KNOW(gtids=found.gtids, sign=sign)
        await self._note(_describe(found))
        async with cluster.turn:
            await cluster.save(rewinds.about_to_undo(cluster.situation(), name, found).state)

    async def _undo(self) -> None:
        try:
            await self._patiently(lambda: self._database.undo_transactions(self._found))
        except CannotRewind:
            with contextlib.suppress(ServerError):
                await self._database.forget_rewind()
            raise

    async def _reset(self) -> None:
        cluster, name = self._cluster, self._name
        await self._patiently(self._copy_own_rows)
        await self._patiently(lambda: self._database.rewind_gtid_state(self._found))
        # Poll twice, so that the errant check cannot use an answer from before the reset.
        for _ in range(2):
            await self._until(lambda situation: situation.status(name) is not None, f"waiting for {name} to be started")
            await cluster.look_afresh()
        async with cluster.turn:
            situation = cluster.situation()
            comparing = self._operation.in_step("compare", situation.snapshot.wall)
            pages = rewinds.page_for_consumers(situation, comparing, self._found.gtids)
            await cluster.save(rewinds.rejoining(situation, name).state.recording(comparing), pages)

    async def _copy_own_rows(self) -> None:
        """Beats and tillerman's rows are not undone, since they may be logged in any format. Copy the primary's."""
        situation = self._cluster.situation()
        table, server_id = self._found.heartbeat_table, situation.state.members.server_ids[self._name]
        rows = await self._cluster.databases[situation.primary_name].read_housekeeping(table, server_id)
        await self._database.write_housekeeping(table, server_id, rows)

    async def _compare(self) -> None:
        def is_attached(situation: Situation) -> bool:
            rewinds.check_can_catch_up(situation, self._name)
            status = situation.status(self._name)
            return bool(status and situation.source_of(status))

        def compare() -> Awaitable[RowComparison]:
            primary = self._cluster.databases[self._cluster.situation().primary_name]
            return self._database.compare_rewound_rows(self._found, primary)

        if self._operation.steps[-1].detail != _EQUAL:
            await self._until(is_attached, "waiting for repair to attach it")
            while (result := await self._patiently(compare)).verdict == "behind":
                rewinds.check_can_catch_up(self._cluster.situation(), self._name)
                await self._pause("waiting for it to catch up")
            if result.verdict == "different":
                raise Refusal.REWOUND_ROWS_DIFFER(table=result.table)
            await self._note(_EQUAL)
        await self._patiently(self._database.forget_rewind)

    async def _patiently(self, call: Callable[[], Awaitable[Result]]) -> Result:
        def may_go_on(situation: Situation) -> bool:
            status = situation.status(self._name)
            # A writable server may have been promoted by hand.
            return bool(
                status and status.read_only and situation.primary_is_open and not situation.state.controls.pause
            )

        errors = 0
        while True:
            await self._until(may_go_on, "waiting for a writable primary, and for this server to be up and read-only")
            try:
                return await call()
            except ServerError as error:
                is_locked = error.number == LOCK_WAIT_TIMEOUT
                errors += error.answered and not is_locked
                if errors >= _MOST_ERRORS or error.kind == "denied":
                    raise
            await self._pause("waiting for a lock that a client holds" * is_locked)


async def try_plan(cluster: Cluster, situation: Situation, plan: Plan) -> Plan:
    """Add what the binlogs say to a person's plan, if they can be read at once. The operation reads them again."""
    try:
        async with asyncio.timeout(_DRY_RUN_PATIENCE):
            found = await _read_plan(cluster, situation, plan.candidate)
    except CannotRewind as refusal:
        raise Refusal.CANNOT_REWIND(situation, server=plan.candidate, obstacle=refusal.cause) from None
    except (TimeoutError, ServerError):
        return replace(plan, choice=[*plan.choice, "its binlogs cannot be read at once, so `plan` may yet refuse"])
    return replace(plan, choice=[*plan.choice, _describe(found)])


async def _read_plan(cluster: Cluster, situation: Situation, name: str) -> RewindPlan:
    wanted = errant_notes.what_to_read(situation, name, save=False)
    return await cluster.databases[name].plan_rewind(wanted.gtids, wanted.known, situation.settings.heartbeat_table)


def _describe(found: RewindPlan) -> str:
    tables = ", ".join(found.tables[:5]) + " and more" * (len(found.tables) > 5)
    return f"{found.row_changes} row change(s) of {found.transactions} transaction(s) in {tables or 'no table'}"
