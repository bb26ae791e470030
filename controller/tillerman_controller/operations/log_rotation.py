"""Rotates the replicas' logs while all is well, so that no promotion has large ones to wait for."""

import asyncio
from collections.abc import Callable, Mapping

import structlog

from tillerman_controller.model.situation import Situation
from tillerman_core.database import Database
from tillerman_core.observation import ServerError, Source, bytes_between
from tillerman_core.settings.controller import ClusterSettings

log = structlog.get_logger()

_LOOKS_PER_FILE = 4


def replicas_to_keep_small(situation: Situation) -> dict[str, Source]:
    if not (situation.may_repair and situation.primary and situation.state.phase == "steady"):
        return {}
    return {
        name: source
        for name, status in situation.replicas()
        if (source := status.source)
        and source.applier_running
        and status.logs_updates
        and not (source.delay or situation.is_stuck(name) or situation.is_away(name) or situation.is_quarantined(name))
    }


def has_applied_much(source: Source, since: tuple[str, int], limit: int) -> bool:
    applied = bytes_between(since, source.applied_to)
    return applied is None or applied > limit // _LOOKS_PER_FILE


async def run(
    settings: Callable[[], ClusterSettings], situation: Callable[[], Situation], databases: Mapping[str, Database]
) -> None:
    # By replica: how far it had applied when its files were last found small.
    small_at: dict[str, tuple[str, int]] = {}
    while True:
        await asyncio.sleep(settings().failure_timeout)
        limit = (settings().replica_log_size << 20) * settings().manages_replication
        replicas = replicas_to_keep_small(found := situation()) if limit else {}
        small_at = {name: place for name, place in small_at.items() if name in replicas}
        for name, source in replicas.items():
            if name not in databases or (name in small_at and not has_applied_much(source, small_at[name], limit)):
                continue
            small_at[name] = source.applied_to
            try:
                # MySQL deletes a relay log only at the rotation after the next, so look again soon.
                if await databases[name].rotate_large_logs(source, limit):
                    del small_at[name]
            except ServerError as error:
                log.warning("its logs could not be rotated", cluster=found.name, server=name, error=error)
