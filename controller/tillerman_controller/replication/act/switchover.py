"""A switchover, up to its commit point. It never turns into a failover."""

import asyncio
import contextlib

from tillerman_controller.operations import hooks, steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import candidates, errant, feeds, scheduled_events
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_controller.routing import hosts, routes
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.route import MAX_NAMED_CLIENTS
from tillerman_service.tasks import first_of, now

_CUT_PATIENCE, _DROP_PATIENCE = 0.5, 0.1


async def run(cluster: Cluster) -> None:
    operation = steps.running(cluster)
    old, new = operation.old_primary, operation.target
    assert old is not None and new is not None

    await hooks.before_promotion(cluster)
    # A source reads its newest binlog from the start for each new replica, and the first commit waits for that.
    await cluster.databases[new].rotate_binlog()
    await _check_can_lead(cluster, new)
    await _stop_scheduled_events(cluster, old)
    await hold_writes(cluster, old)

    await steps.begin(cluster, "read_only", old)
    closed = await steps.ask(cluster, old, cluster.databases[old].make_read_only())
    _check_has_logged_everything(old, closed)

    await steps.begin(cluster, "apply", new)
    deadline = now() + cluster.settings.drain_timeout
    if (await steps.apply(cluster, new, closed.executed, deadline)).replicated_temporary_tables:
        await _end_sessions_with_temporary_tables(cluster, old, new, deadline)

    fed = feeds.of_primary(cluster.situation())
    stopped = await (_revoke_while_fed(cluster, new) if fed else steps.revoke(cluster, cluster.situation()))
    if new not in stopped:
        raise Refused("target_not_eligible", f"the receiver of {new} could not be stopped")
    # The candidate was read first and the primary second, so the difference either way is exact.
    status = stopped[new]
    await _check_can_lead(cluster, new)
    primary = await steps.ask(cluster, old, cluster.databases[old].make_read_only())
    if primary.boot != closed.boot or not status.has_applied(primary.executed.without_origins(feeds.origins(fed))):
        raise Refused("primary_still_written", f"{old} restarted or took a write after it was made read-only")
    verdict = ErrantVerdict(new, status.executed, errant.against_live_primary(status.executed, primary))
    await steps.commit(cluster, cluster.situation(), status, verdict)


def _check_has_logged_everything(name: str, status: ServerStatus) -> None:
    """A candidate with all the primary's GTIDs still lacks what that committed without one."""
    if status.binlog_closed:
        raise Refused(
            "primary_unavailable", f"{name} has stopped writing its binlog, so no replica has its last writes"
        )


async def _check_can_lead(cluster: Cluster, name: str) -> None:
    if obstacle := await steps.obstacle_to_leading(cluster, name):
        raise Refused("target_not_eligible", f"{name} {obstacle}", server=name)


async def _stop_scheduled_events(cluster: Cluster, old: str) -> None:
    """On MariaDB an event writes through read_only if its definer may. Repair enables them again later."""
    status = await cluster.databases[old].read_schedule_afresh()
    s = cluster.situation()
    s = scheduled_events.recording(s, status) if s.primary_is_open else s
    if status.schedule.running:
        await cluster.save(scheduled_events.to_be_started(s).state)
        # Repair tries again on the former primary, and reports a privilege that is missing.
        with contextlib.suppress(ServerError):
            await cluster.databases[old].switch_events(status.schedule.running, on=False)
    else:
        await cluster.save(s.state)


async def _end_sessions_with_temporary_tables(cluster: Cluster, old: str, new: str, deadline: float) -> None:
    """Each logs a DROP when it ends, in spite of read_only. That has to come before the commit point."""
    emptied = await steps.ask(cluster, old, cluster.databases[old].close_clients())
    # A session that has just hung up by itself is in no list. The wait is short, since a crash leaves tables for good.
    gives_up_at = now() + _DROP_PATIENCE
    while (await steps.apply(cluster, new, emptied.executed, deadline)).replicated_temporary_tables:
        if now() > gives_up_at:
            return
        await asyncio.sleep(_DROP_PATIENCE / 20)
        emptied = await steps.ask(cluster, old, cluster.databases[old].make_read_only())


async def _revoke_while_fed(cluster: Cluster, new: str) -> dict[str, ServerStatus]:
    """A feed writes through read_only. So the candidate stops last, once it has all that the others received."""
    deadline = now() + cluster.settings.drain_timeout
    stopped = await steps.revoke(cluster, cluster.situation(), but_for=new)
    s = cluster.situation()
    for name in stopped:
        await steps.apply(cluster, new, candidates.received(s, name), deadline)
    if last := (await steps.stop_receivers(cluster, [new])).get(new):
        stopped[new] = await steps.apply(cluster, new, s.clean_received(new, last), deadline)
    return stopped


async def hold_writes(cluster: Cluster, old: str) -> None:
    """Returns when the open transactions have ended."""
    await steps.begin(cluster, "hold", s=routes.publish(cluster.situation(), writer=old, hold=True))
    seconds = cluster.settings.drain_timeout
    if not (clients := "; ".join(await _let_transactions_end(cluster, old, seconds))):
        return
    if not steps.running(cluster).request.cut_clients:
        message = f"after {seconds:g} s, clients still use {old}: {clients}. End them, or add --cut-clients"
        raise Refused("drain_timeout", message)
    await steps.begin(cluster, "cut", clients, routes.publish(cluster.situation(), writer=old, hold=True, cut=True))
    # One that the proxy cannot find gets an error at its next statement.
    await _let_transactions_end(cluster, old, min(seconds, _CUT_PATIENCE))


async def _let_transactions_end(cluster: Cluster, old: str, seconds: float) -> list[str]:
    """Who is left. A host that does not confirm the hold cannot make it unsafe: read-only comes next."""
    started = now()
    while True:
        steps.stop_if_cancelled(cluster, steps.running(cluster))
        hold, waited = hosts.hold_of(cluster.situation()), now() - started
        settled = not hold.clients and (hold.confirmed or waited >= cluster.settings.failure_timeout)
        if settled and not hold.hides_transactions:
            return []
        clients = hold.clients
        if settled:
            clients = (await cluster.databases[old].open_transactions())[:MAX_NAMED_CLIENTS]
            # A transaction that was in a statement just then shows at its proxy.
            if not (clients or hosts.hold_of(cluster.situation()).clients):
                return []
        if waited >= seconds:
            return clients
        await first_of(cluster.agents.next_report(), timeout=cluster.settings.poll_interval)
