"""The commands that a person has set to run before and after a promotion."""

from dataclasses import replace

from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import Run
from tillerman_controller.rules import announce
from tillerman_core.refusals import Refusal
from tillerman_service.commands import CommandError


async def before_promotion(run: Run) -> None:
    """Run the hook. Its failure aborts a switchover, but must not keep a failover or adoption from giving a writer."""
    if (command := run.cluster.settings.before_promotion) is None:
        return
    await run.begin("before_promotion")
    if error := await _run(run.cluster, "before_promotion", command, run.operation):
        if run.operation.kind == "switchover":
            raise Refusal.HOOK_FAILED(error=error)
        await run.show_progress(f"failed: {error}", [announce.hook_failure(run.operation, "before_promotion", error)])


def is_after_promotion_due(situation: Situation) -> bool:
    """Whether to run the hook now: the promoted server is the route's writer, or has been replaced in turn."""
    state = situation.state
    if not state.hooks_due or state.operation:
        return False
    # Wait for the channel's reset, which would erase a feed that the hook sets up.
    if situation.may_repair and state.unfinished and state.primary and _awaits_its_reset(situation, state.primary):
        return False
    promoted = state.hooks_due[0].target
    return promoted != state.primary or (state.route is not None and state.route.writer == promoted)


def _awaits_its_reset(situation: Situation, name: str) -> bool:
    last = situation.snapshot.servers[name].last
    return last is not None and last.status.has_disarmed_channel


async def after_promotion(cluster: Cluster) -> None:
    """Run the hook for the oldest promotion. It stays due until it ends, so a restarted controller runs it again."""
    operation, events = cluster.state.hooks_due[0], []
    if command := cluster.settings.after_promotion:
        message = f"after_promotion has run for the {operation.kind} to {operation.target}"
        events = [Event(kind="hook", severity="info", message=message, operation=operation.id)]
        if error := await _run(cluster, "after_promotion", command, operation):
            events = [announce.hook_failure(operation, "after_promotion", error)]
    async with cluster.turn:
        due = [other for other in cluster.state.hooks_due if other.id != operation.id]
        await cluster.save(replace(cluster.state, hooks_due=due), events)


async def _run(cluster: Cluster, hook: str, command: list[str], operation: Operation) -> str | None:
    """Run a hook, and return its error, or None if it succeeded."""
    facts = {
        "HOOK": hook,
        "OPERATION": operation.id,
        "KIND": operation.kind,
        "BY": operation.request.by,
        "REASON": operation.request.reason,
    }
    servers = {"OLD_PRIMARY": operation.old_primary, "NEW_PRIMARY": operation.target}
    try:
        # No server's name begins with a dot, so this lock cannot clash with a server's.
        await cluster.run_with(command, servers, facts, f".{hook}", cluster.settings.hook_timeout)
    except CommandError as error:
        return str(error)
    return None
