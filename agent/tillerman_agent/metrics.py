"""The agent's metrics."""

from tillerman_core.route import Report
from tillerman_service.chat import Chat
from tillerman_service.metrics import Scrape


def scrape(host: str, report: Report, linked: bool, chat: Chat) -> bytes:
    found = Scrape("agent", chat)
    found.add("agent_linked", "Whether a controller answers", linked, host=host)
    found.add("agent_proxy_up", "Whether the proxy answers", report.proxy_healthy, host=host)
    found.add("agent_fit", "Whether the host is as fit for the floating IP as can be", report.unfit is None, host=host)
    if report.vip:
        meaning = "Whether the host holds the floating IP"
        found.add("agent_holds_address", meaning, report.holds_vip, host=host, address=report.vip)
    for name, cluster in report.clusters.items():
        of = {"host": host, "cluster": name}
        found.add("agent_route_epoch", "The epoch of the route that the proxy has", cluster.epoch, **of)
        found.add("agent_has_writer", "Whether the proxy has a writer", cluster.writer is not None, **of)
        found.add("agent_problems", "What the agent finds wrong", len(cluster.problems) + len(report.problems), **of)
        found.add("agent_heartbeat_age_seconds", "Since the primary's heartbeat advanced", cluster.heartbeat_age, **of)
        for group, readers in cluster.readers.items():
            found.add("agent_readers", "Servers that get new reads", len(readers), **of, group=group)
        for server, view in cluster.servers.items():
            found.add("agent_server_up", "Whether the host reaches the server", view.reachable, **of, server=server)
            found.add(
                "agent_lag_seconds", "The server's lag, as this host sees it", view.lag_seconds, **of, server=server
            )
    return found.text()
