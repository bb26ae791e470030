"""A cluster as a person reads it."""

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from tillerman_cli.talk import Document, show_time

_EFFECTS = {
    "no_data": ("no data changed", "green"),
    "housekeeping": ("housekeeping", "green"),
    "data": ("changed data", "red"),
}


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
        (f"ready to fail over to {readiness['candidate']}", "green")
        if readiness["ready"]
        else ("not ready to fail over", "yellow"),
    )
    notes = [Text(f"Not ready: {reason}", "yellow") for reason in readiness["reasons"]]
    notes += [Text(f"Problem: {problem}", "red") for problem in cluster["problems"]]
    if pause := cluster["pause"]:
        notes.append(Text(f"Paused: {_describe_hold(pause)}", "yellow"))
    for server in cluster["servers"]:
        left_out = [
            agent["name"]
            for agent in cluster["agents"]
            if agent["proxy_healthy"] and server["name"] not in agent["readers"]
        ]
        if (
            left_out
            and server["role"] == "replica"
            and server["lag_seconds"]
            and not (server["spare"] or server["maintenance"])
        ):
            notes.append(
                Text(
                    f"Lagging: {server['name']} is {server['lag_seconds']:.1f} s behind, "
                    f"and serves no reads on {', '.join(left_out)}"
                )
            )
        if entry := server["maintenance"]:
            where = _describe_hold(entry) if entry["phase"] == "away" else f"{entry['phase']} ({entry['reason']})"
            notes.append(Text(f"Out of service: {server['name']}, {where}"))
    added = [server["name"] for server in cluster["servers"] if server["added"]]
    for label, names in (("Added", added), ("Removed", cluster["removed"])):
        notes += [Text(f"{label} at run time: {', '.join(names)}")] if names else []
    for operation in filter(None, [cluster["operation"], *(server["rebuild"] for server in cluster["servers"])]):
        step = operation["steps"][-1]
        notes.append(Text(f"Running: {operation['kind']} {operation['id']}, at {step['name']} {step['detail']}"))
    agents: list[Table | str] = [_agents(cluster["agents"]), ""] if cluster["agents"] else []
    return Group(heading, "", _servers(cluster["servers"]), "", *agents, *notes)


def _describe_hold(hold: Document) -> str:
    return f"by {hold['by']} until {show_time(hold['until'])}" + (f": {hold['reason']}" if hold["reason"] else "")


def errant_view(found: Document) -> Group:
    if not found["errant"]:
        return Group(f"{found['server']} has no errant transactions.")
    listed = table("GTID", "time", "effect", "tables", "statements")
    for one in found["transactions"]:
        listed.add_row(
            one["gtid"],
            show_time(one["time"]),
            Text(*_EFFECTS[one["effect"]]),
            "\n".join(one["tables"]),
            "\n".join(one["statements"]),
        )
    notes = {
        f"The first {len(found['transactions'])} of {found['count']} are shown.": found["count"]
        > len(found["transactions"]),
        f"The content of {found['gone']} is gone, so its promotion would break the other replicas.": found["gone"],
        "The set still grows: something writes to this server.": found["growing"],
        "It is acknowledged, and raises no alert.": found["acknowledged"],
        f"They are saved in {found['saved_to']} on the controller's host; mysqlbinlog reads that file.": found[
            "saved_to"
        ],
    }
    heading = Text(f"{found['cluster']} {found['server']}: {found['errant']}", "bold")
    return Group(
        heading, *([listed] if found["transactions"] else []), *(note for note, holds in notes.items() if holds), ""
    )


def _servers(servers: list[Document]) -> Table:
    result = table("server", "address", "role", "state", "lag", "acker", "errant")
    for server in servers:
        if server["stalled"]:
            state = Text("stalled", "red")
        elif server["reachable"]:
            state = Text("read-only" if server["read_only"] else "writable")
        else:
            state = Text("unreachable", "red")
        lag = server["lag_seconds"]
        result.add_row(
            server["name"],
            server["address"],
            Text(
                "spare" if server["spare"] and server["role"] == "replica" else server["role"],
                "bold" if server["role"] == "primary" else "",
            ),
            state,
            "" if lag is None or server["role"] == "primary" else f"{lag:.1f} s",
            "yes" if server["acker"] else "evicted" if server["evicted"] else "",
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
