"""Takes a server that someone has promoted by hand as the primary, after the errant check."""

from tillerman_controller.operations import hooks, steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import adoption, errant
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY


async def run(cluster: Cluster) -> None:
    operation = steps.running(cluster)
    name = operation.target
    assert name is not None
    await hooks.before_promotion(cluster)
    # The old primary, if it lives, must find nobody to acknowledge its commits.
    await steps.revoke(cluster, cluster.situation())

    await cluster.observer.refresh(other for other in cluster.settings.servers if other != name)
    s = cluster.situation()
    status = await steps.ask(cluster, name, cluster.databases[name].stop_receiver())
    if status.read_only:
        raise Refused("target_not_eligible", f"{name} is read-only again")
    adoption.check_nothing_known_is_lost(s, operation.request, status)
    if status.flavor == "mariadb" and not operation.request.accept_data_loss:
        known, table = adoption.history_before(s, name), cluster.settings.heartbeat_table
        if gtid := await cluster.databases[name].first_overtaken_write(status, known, table):
            raise adoption.skipped_write_refusal(name, gtid)
    verdict = adoption.check_adopted(s, name, status)
    # What its followers got from it is history now.
    s = errant.with_verdicts(
        s,
        {
            other: EMPTY
            for other in s.state.errant
            if other != name and s.errant(other) <= status.executed - verdict.errant
        },
    )
    await steps.commit(cluster, s, status, verdict)
