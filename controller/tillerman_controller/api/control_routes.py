"""The REST routes that change how tillerman treats a cluster or a server."""

from collections.abc import Callable
from dataclasses import replace

from tillerman_controller.api import bodies
from tillerman_controller.api.audit import changing_router
from tillerman_controller.api.context import By, TheCluster, TheServer
from tillerman_controller.api.views import ChangeDocument, describe_cluster
from tillerman_controller.cluster import controls, members, plans, requests
from tillerman_controller.model.operation import Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.routing import limits
from tillerman_controller.rules import membership
from tillerman_core.gtid import GtidSet
from tillerman_core.route import DEFAULT_GROUP

router = changing_router("Controls")

_SERVER = "/clusters/{name}/servers/{server}"


async def _control(
    cluster: Cluster,
    dry_run: bool,
    change: Callable[[Situation], controls.Outcome],
    effect: str | Callable[[Situation], str],
) -> ChangeDocument:
    before, after = await requests.control(cluster, change, dry_run)
    after = replace(after, settings=membership.in_force(cluster.from_file, after.state))
    plan = [effect if isinstance(effect, str) else effect(after), *plans.consequences(before, after)]
    document = describe_cluster(cluster.situation(), cluster.wrong, cluster.dependencies.leader)
    return ChangeDocument(**dict(document), dry_run=dry_run, plan=plan)


@router.post("/clusters/{name}/pause")
async def pause(cluster: TheCluster, by: By, body: bodies.PauseBody) -> ChangeDocument:
    """Stop failover and repair for a while. Routing goes on."""
    return await _control(
        cluster, body.dry_run, lambda situation: controls.pause(situation, by, body.reason, body.duration), plans.PAUSE
    )


@router.post("/clusters/{name}/resume")
async def resume(cluster: TheCluster, by: By, body: bodies.Body | None = None) -> ChangeDocument:
    """End a pause, and allow automatic failover after one was cancelled."""
    return await _control(
        cluster, bool(body and body.dry_run), lambda situation: controls.resume(situation, by), plans.RESUME
    )


@router.post("/clusters/{name}/cooldown/clear")
async def clear_cooldown(cluster: TheCluster, by: By, body: bodies.Body | None = None) -> ChangeDocument:
    """Allow the next automatic failover now."""
    dry_run = bool(body and body.dry_run)
    return await _control(
        cluster, dry_run, lambda situation: controls.clear_cooldown(situation, by), plans.CLEAR_COOLDOWN
    )


@router.post("/clusters/{name}/silence")
async def silence(cluster: TheCluster, by: By, body: bodies.SilenceBody) -> ChangeDocument:
    """Hold the cluster's alerts back for a while. Whatever is still wrong afterwards is told then."""
    return await _control(
        cluster,
        body.dry_run,
        lambda situation: controls.silence(situation, by, body.reason, body.duration, body.pages),
        plans.of_silence,
    )


@router.delete("/clusters/{name}/silence")
async def end_silence(cluster: TheCluster, by: By, dry_run: bool = False) -> ChangeDocument:
    """End a silence."""
    return await _control(cluster, dry_run, lambda situation: controls.end_silence(situation, by), plans.END_SILENCE)


@router.patch("/clusters/{name}/limits")
async def change_limits(cluster: TheCluster, by: By, body: bodies.LimitsBody) -> ChangeDocument:
    """Change a reader group's lag limits on every proxy host. They outlast a restart."""
    return await _control(
        cluster,
        body.dry_run,
        lambda situation: limits.change(situation, cluster.from_file, by, body.group, body.limits()),
        lambda after: plans.of_limits(after, body.group),
    )


@router.delete("/clusters/{name}/limits")
async def reset_limits(
    cluster: TheCluster, by: By, group: str = DEFAULT_GROUP, dry_run: bool = False
) -> ChangeDocument:
    """Go back to the limits of the settings file."""
    return await _control(
        cluster,
        dry_run,
        lambda situation: limits.reset(situation, by, group),
        lambda situation: plans.of_limits(situation, group),
    )


@router.post("/clusters/{name}/errant/ack")
async def acknowledge_errant(cluster: TheCluster, by: By, body: bodies.ErrantAckBody) -> ChangeDocument:
    """Silence the alert for an errant set that is meant. It still bars promotion."""
    gtids = GtidSet.parse(body.gtids)
    return await _control(
        cluster, body.dry_run, lambda situation: controls.silence_errant(situation, by, gtids), plans.ACKNOWLEDGE
    )


@router.post(f"{_SERVER}/maintenance")
async def begin_maintenance(
    cluster: TheCluster, server: TheServer, by: By, body: bodies.MaintenanceBody
) -> ChangeDocument:
    """Drain a replica's reads, take it out of the ackers and the candidates, and suspend its repair and alerts."""
    request = Request(by=by, to=server, accept_data_loss=body.accept_data_loss)
    return await _control(
        cluster,
        body.dry_run,
        lambda situation: members.begin_maintenance(situation, request, body.reason, body.duration),
        lambda after: plans.of_leaving(after, server),
    )


@router.delete(f"{_SERVER}/maintenance")
async def end_maintenance(cluster: TheCluster, server: TheServer, by: By, dry_run: bool = False) -> ChangeDocument:
    """Let a replica return, once it has caught up."""
    return await _control(
        cluster,
        dry_run,
        lambda situation: members.end_maintenance(situation, by, server),
        lambda situation: plans.of_leaving(situation, server),
    )


@router.delete(_SERVER, status_code=202)
async def remove_server(
    cluster: TheCluster, server: TheServer, by: By, accept_data_loss: bool = False, dry_run: bool = False
) -> ChangeDocument:
    """Drain a replica, stop its receiver, and forget it. It is gone from the cluster's document once it has left."""
    request = Request(by=by, to=server, accept_data_loss=accept_data_loss)
    return await _control(
        cluster,
        dry_run,
        lambda situation: members.remove_server(situation, request),
        lambda situation: plans.of_leaving(situation, server),
    )
