"""A switchover, up to its commit point. It never turns into a failover."""

from tillerman_controller.act import steps
from tillerman_controller.cluster import Cluster
from tillerman_controller.decide import errant, routing
from tillerman_controller.decide.errant import ErrantVerdict
from tillerman_core.errors import Refused
from tillerman_service.tasks import first_of, now


async def run(cluster: Cluster) -> None:
    operation = steps.running(cluster)
    old, new = operation.old_primary, operation.target
    assert old is not None and new is not None

    await steps.begin(cluster, "hold", s=routing.publish(cluster.situation(), writer=old, hold=True))
    await _let_transactions_end(cluster)

    await steps.begin(cluster, "read_only", old)
    closed = await steps.ask(cluster, old, cluster.databases[old].make_read_only())

    await steps.begin(cluster, "apply", new)
    await steps.apply(cluster, new, closed.executed, deadline=now() + cluster.settings.drain_timeout)

    stopped = await steps.revoke(cluster, cluster.situation())
    if new not in stopped:
        raise Refused("target_not_eligible", f"the receiver of {new} could not be stopped")
    # The candidate was read first and the primary second, so the difference either way is exact.
    status = stopped[new]
    primary = await steps.ask(cluster, old, cluster.databases[old].make_read_only())
    if primary.boot != closed.boot or not status.has_applied(primary.executed):
        raise Refused("primary_still_written", f"{old} restarted or took a write after it was made read-only")
    verdict = ErrantVerdict(new, status.executed, errant.against_live_primary(status.executed, primary))
    await steps.commit(cluster, cluster.situation(), status, verdict)


async def _let_transactions_end(cluster: Cluster) -> None:
    """An agent that does not confirm the hold cannot make it unsafe: read-only comes next."""
    started = now()
    while True:
        steps.stop_if_cancelled(cluster, steps.running(cluster))
        s = cluster.situation()
        assert s.state.route is not None
        reports = {
            name: sighting.report.clusters[s.name]
            for name, sighting in s.live_agents().items()
            if sighting.report.proxy_healthy
        }
        confirmed = {name: one for name, one in reports.items() if (one.epoch, one.revision) == s.state.route.version}
        busy = [f"{one.writer_busy} on {name}" for name, one in confirmed.items() if one.writer_busy]
        waited = now() - started
        patience = min(s.settings.failure_timeout, s.settings.drain_timeout)
        if not busy and (len(confirmed) == len(reports) or waited >= patience):
            return
        if waited >= s.settings.drain_timeout:
            raise Refused(
                "drain_timeout",
                f"after {s.settings.drain_timeout:g} s, connections still use {s.state.primary}: {', '.join(busy)}",
            )
        await first_of(cluster.agents.next_report(), timeout=s.settings.poll_interval)
