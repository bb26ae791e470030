"""Clears a replica's errant transactions. It changes the record of them, and no row."""

import asyncio

from tillerman_controller.operations import steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import errant, protection
from tillerman_controller.rules import announce
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_service.tasks import now


async def run(cluster: Cluster) -> None:
    operation = steps.running(cluster)
    name, gtids = operation.target, GtidSet.parse(operation.request.accept_errant or "")
    s = cluster.situation()
    status, primary = s.status(name), s.primary
    if name is None or status is None or primary is None or s.state.primary is None:
        raise Refused("server_unreachable", f"{name} or the primary has stopped answering")

    if gtids.flavor == "mysql":
        await steps.begin(cluster, "commit_empty_transactions", f"{gtids} on {s.state.primary}")
        await cluster.databases[s.state.primary].commit_empty_transactions(gtids)
    else:
        s = protection.without_proof(s, [name]).storing(interrupted=s.state.interrupted | {name: True})
        await steps.begin(cluster, "reset_binlog_state", f"{gtids} on {name}", s)
        detached = not s.follows_primary(status)
        await cluster.databases[name].replace_binlog_state(gtids, primary.executed, detached=detached)

    await steps.begin(cluster, "verify")
    await _look_twice(cluster, name)
    s = cluster.situation()
    # A quarantined server's verdict outlasts a comparison, and this is the word that lifts it.
    s = errant.review(errant.with_verdicts(s, {name: s.errant(name) - gtids}))
    if left := s.errant(name):
        raise Refused("errant_transactions", f"{name} still has errant transactions: {left}")
    ended = steps.running(cluster).ended("succeeded", cluster.wall_clock())
    await cluster.save(s.state.but(operation=None), [announce.outcome(ended, s.state)], ended)


async def _look_twice(cluster: Cluster, name: str) -> None:
    """The comparison may use a server's last answer but one. And a server is often silent while its threads stop."""
    repaired_at = now()
    while now() - repaired_at < 2 * cluster.settings.failure_timeout:
        await cluster.look_afresh()
        track = cluster.observer.tracks[name]
        if track.status and track.previous and track.previous.asked_at >= repaired_at:
            return
        await asyncio.sleep(cluster.settings.poll_interval / 10)
