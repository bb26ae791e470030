"""Which servers the proxy hosts cannot reach, although the controller can."""

from tillerman_controller.model.situation import Situation
from tillerman_core.route import ClusterReport

# In units of failure_timeout.
_HIDDEN_AFTER = 2


def hosts_cut_from(situation: Situation, server: str) -> list[str]:
    """The hosts that have not reached the server for a while, in which it has been answering the controller."""
    patience, track = _HIDDEN_AFTER * situation.settings.failure_timeout, situation.snapshot.servers[server]
    # A controller that was paused has an old answer, which says nothing about the time since.
    answering_since = max(track.watched_since, situation.snapshot.listening_since)
    if track.status is None or situation.snapshot.now - answering_since < patience:
        return []
    views = {host: report.servers.get(server) for host, report in _witnesses(situation).items()}
    return sorted(host for host, view in views.items() if view and view.silent_for >= patience)


def is_cut_from_every_host(situation: Situation, server: str) -> bool:
    """Whether no client gets to it. A silent agent's proxy may still reach it, unless another host has the address."""
    live = situation.live_agents()
    are_all = len(live) == len(situation.snapshot.agents) or any(agent.report.holds_vip for agent in live.values())
    return are_all and 0 < len(hosts_cut_from(situation, server)) == len(_witnesses(situation))


def no_host_hears(situation: Situation, server: str) -> bool:
    """Whether every serving host has just failed to reach the server. That is enough for status, and not for a move."""
    views = [report.servers.get(server) for report in situation.serving_reports().values()]
    return bool(views) and all(view and view.silent_for >= situation.settings.failure_timeout for view in views)


def _witnesses(situation: Situation) -> dict[str, ClusterReport]:
    """A host that reaches no server at all is cut off itself, and says nothing about any one server."""
    return {
        host: report
        for host, report in situation.serving_reports().items()
        if any(view.reachable and not view.silent_for for view in report.servers.values())
    }
