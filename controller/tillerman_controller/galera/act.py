"""Moves the writer of a Galera cluster. Only the route changes, and no member."""

from tillerman_controller.galera.decide import view, writer
from tillerman_controller.operations import hooks, steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.act.switchover import hold_writes
from tillerman_controller.routing import routes
from tillerman_core.errors import Refused


async def run(cluster: Cluster) -> None:
    operation = steps.running(cluster)
    old, new = operation.old_primary, operation.target
    assert old is not None and new is not None
    if operation.kind == "failover":
        await steps.begin(cluster, "bar_writes", s=routes.publish(cluster.situation(), writer=None))
    await hooks.before_promotion(cluster)
    if operation.kind == "switchover":
        await hold_writes(cluster, old)

    # So that a client reads on the new writer what it has written on the old.
    await steps.begin(cluster, "apply", new)
    status = await steps.ask(cluster, new, cluster.databases[new].catch_up_with_galera(cluster.settings.drain_timeout))
    s = cluster.situation()
    if obstacle := writer.obstacle(s, new, operation.request):
        raise Refused("target_not_eligible", f"{new} {obstacle}")
    assert status.galera is not None
    lossless = s.state.history_doubt is None and not view.is_split(s)
    await steps.store_commit(cluster, writer.promote(s, new), f"{new} at {status.galera.committed}", lossless)
