"""A cluster as a person reads it."""

from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

Document = dict[str, Any]


def console() -> Console:
    """What a server said is shown as text, never as markup."""
    shown = Console(markup=False, highlight=False, emoji=False)
    if not shown.is_terminal:
        shown.width = 200
    return shown


def table(*columns: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        # A GTID set that is cut short is worse than one that is folded.
        result.add_column(column, overflow="fold")
    return result


def cluster_view(cluster: Document) -> Group:
    readiness = cluster["failover_ready"]
    heading = Text.assemble(
        (cluster["name"], "bold"),
        f"  primary {cluster['primary'] or 'unknown'}, epoch {cluster['epoch']}, {cluster['mode']} mode, ",
        ("protected", "green") if cluster["protected"] else ("unprotected", "yellow"),
        ", ",
        ("ready to fail over", "green") if readiness["ready"] else ("not ready to fail over", "yellow"),
    )
    notes = [Text(f"Not ready: {reason}", "yellow") for reason in readiness["reasons"]]
    notes += [Text(f"Problem: {problem}", "red") for problem in cluster["problems"]]
    if operation := cluster["operation"]:
        step = operation["steps"][-1]
        notes.append(Text(f"Running: {operation['kind']} {operation['id']}, at {step['name']} {step['detail']}"))
    agents: list[Table | str] = [_agents(cluster["agents"]), ""] if cluster["agents"] else []
    return Group(heading, "", _servers(cluster["servers"]), "", *agents, *notes)


def _servers(servers: list[Document]) -> Table:
    result = table("server", "address", "role", "state", "lag", "acker", "errant")
    for server in servers:
        if server["reachable"]:
            state = Text("read-only" if server["read_only"] else "writable")
        else:
            state = Text("unreachable", "red")
        lag = server["lag_seconds"]
        result.add_row(
            server["name"],
            server["address"],
            Text(server["role"], "bold" if server["role"] == "primary" else ""),
            state,
            "" if lag is None or server["role"] == "primary" else f"{lag:.1f} s",
            "yes" if server["acker"] else "",
            Text(server["errant"], "red"),
        )
    return result


def _agents(agents: list[Document]) -> Table:
    result = table("proxy host", "proxy", "floating IP", "epoch", "writer", "readers")
    for agent in agents:
        proxy = Text("up") if agent["proxy_healthy"] else Text("down" if agent["connected"] else "no agent", "red")
        holds = Text("holds it" if agent["holds_vip"] else "", "green")
        result.add_row(
            agent["name"], proxy, holds, str(agent["epoch"]), agent["writer"] or "", ", ".join(agent["readers"])
        )
    return result
