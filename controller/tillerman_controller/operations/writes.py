"""Ends the clients' writes gently, for a switchover."""

import math

from tillerman_controller.model.operation import Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import Run
from tillerman_controller.routing import hosts, routes
from tillerman_core.observation import ServerError
from tillerman_core.refusals import Refusal
from tillerman_core.route import MAX_NAMED_CLIENTS
from tillerman_service.tasks import first_of, now

_CUT_PATIENCE = 0.5


async def check_primary_is_free(cluster: Cluster, situation: Situation, request: Request) -> None:
    try:
        longer_than = math.inf if request.cut_clients else situation.settings.drain_timeout
        blockers = await cluster.databases[situation.primary_name].switchover_blockers(longer_than)
    except ServerError as error:
        raise Refusal.PRIMARY_DOES_NOT_ANSWER(situation, error=error) from None
    if blockers:
        raise Refusal.PRIMARY_BUSY(situation, blockers="; ".join(blockers))


async def hold(run: Run) -> None:
    """Have the proxies hold new writes, and return when the open transactions have ended or have been cut."""
    old, seconds = run.old_primary, run.cluster.settings.drain_timeout
    is_cut_off = run.operation.request.cannot_drain
    run.state = routes.publish(run.look(), writer=old, hold=True, cut=is_cut_off).state
    await run.begin("hold")
    if is_cut_off:
        return  # No proxy reaches the primary, so no transaction through one can end.
    if not (clients := "; ".join(await _let_transactions_end(run, seconds))):
        return
    if not run.operation.request.cut_clients:
        raise Refusal.DRAIN_TIMEOUT(seconds=seconds, server=old, clients=clients)
    run.state = routes.publish(run.look(), writer=old, hold=True, cut=True).state
    await run.begin("cut", clients)
    # A client that the proxy cannot find gets an error at its next statement.
    await _let_transactions_end(run, min(seconds, _CUT_PATIENCE))


async def _let_transactions_end(run: Run, seconds: float) -> list[str]:
    """Wait, and return the clients that remain. An unconfirmed hold is still safe, because read_only comes next."""
    cluster, started = run.cluster, now()
    while True:
        run.stop_if_cancelled()
        progress, waited = hosts.hold_of(run.look()), now() - started
        clients = progress.clients
        if not clients and (progress.confirmed or waited >= cluster.settings.failure_timeout):
            if not progress.hides_transactions:
                return []
            clients = (await cluster.databases[run.old_primary].open_transactions())[:MAX_NAMED_CLIENTS]
            # Ask the proxies again, because they show a transaction that was running a statement just then.
            if not (clients or hosts.hold_of(run.look()).clients):
                return []
        if waited >= seconds:
            return clients
        await first_of(cluster.agents.next_report(), timeout=cluster.settings.poll_interval)
