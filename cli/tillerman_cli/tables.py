"""A cluster as a person reads it."""

from collections.abc import Iterator

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from tillerman_cli.output import Document, printable
from tillerman_cli.talk import show_limits, show_time

COLOURS = {"info": "dim", "notice": "cyan", "warning": "yellow", "page": "bold red"}
_STALE_AFTER = 10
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


def cell(text: str | None, style: str = "") -> Text:
    return Text(printable(text or ""), style)


def clusters_view(document: Document) -> Group:
    """Of the API's answer for one cluster, or for all."""
    views = [cluster_view(cluster) for cluster in document.get("clusters", [document])]
    return Group(*[part for view in views for part in ("", view)][1:])


def cluster_view(cluster: Document) -> Group:
    readiness = cluster["failover_ready"]
    outage = readiness["expected_outage_seconds"] or 0
    heading = Text.assemble(
        (cluster["name"], "bold"),
        f"  primary {cluster['primary'] or 'unknown'}, epoch {cluster['epoch']}, {cluster['mode']} mode, ",
        {"galera": "Galera, ", "group_replication": "Group Replication, "}.get(cluster["topology"], ""),
        ("no quorum, " * any(condition["kind"] == "no_quorum" for condition in cluster["conditions"]), COLOURS["page"]),
        ("protected", "green") if cluster["protected"] else ("unprotected", "yellow"),
        ", ",
        (f"ready to fail over to {readiness['candidate']}" + f" in about {outage:.1f} s" * bool(outage), "green")
        if readiness["ready"]
        else ("not ready to fail over", "yellow"),
    )
    hosts: list[Table | str] = ["", _hosts_tree(cluster["agents"])] if cluster["agents"] else []
    notes = [*_troubles(cluster), *_rulings(cluster)]
    return Group(heading, *hosts, "", servers_tree(cluster), *[""] * bool(notes), *notes)


def _troubles(cluster: Document) -> Iterator[Text]:
    if (cluster["age_seconds"] or 0) > _STALE_AFTER:
        yield cell(f"Stale: the controller last looked {cluster['age_seconds']:.0f} s ago", COLOURS["page"])
    for condition in cluster["conditions"]:
        if condition["kind"] != "not_ready":
            yield cell(f"{condition['severity'].capitalize()}: {condition['message']}", COLOURS[condition["severity"]])
    yield from (cell(f"Not ready: {reason}", "yellow") for reason in cluster["failover_ready"]["reasons"])
    for server in cluster["servers"]:
        left_out = [
            agent["name"]
            for agent in cluster["agents"]
            if agent["proxy_healthy"]
            and not any(server["name"] in names for names in agent["reader_groups"].values())
            and agent["site"] in (None, server["site"])
        ]
        should_serve = server["role"] == "replica" and not (server["spare"] or server["maintenance"])
        if left_out and should_serve and server["lag_seconds"] and server["member_state"] in (None, "synced", "online"):
            behind = f"{server['name']} is {server['lag_seconds']:.1f} s behind"
            yield cell(f"Lagging: {behind}, and serves no reads on {', '.join(left_out)}")


def _rulings(cluster: Document) -> Iterator[Text]:
    """What people have set, or started."""
    for label, hold in (("Paused", cluster["pause"]), ("Silenced", cluster["silence"])):
        if hold:
            yield cell(f"{label}: {_describe_hold(hold)}", "yellow")
    for server in cluster["servers"]:
        if since := server["transfer_since"]:
            yield cell(f"State transfer: to {server['name']}, since {show_time(since)}")
        if entry := server["maintenance"]:
            where = _describe_hold(entry) if entry["phase"] == "away" else f"{entry['phase']} ({entry['reason']})"
            yield cell(f"Out of service: {server['name']}, {where}")
    for name, group in cluster["reader_groups"].items():
        if group["overridden"]:
            yield cell(
                f"Set at run time: {', '.join(group['overridden'])} of reader group {name} ({show_limits(group)})"
            )
    added = [server["name"] for server in cluster["servers"] if server["added"]]
    for label, names in (("Added", added), ("Removed", cluster["removed"])):
        if names:
            yield cell(f"{label} at run time: {', '.join(names)}")
    for operation in filter(None, [cluster["operation"], *(server["rebuild"] for server in cluster["servers"])]):
        step = operation["steps"][-1]
        yield cell(f"Running: {operation['kind']} {operation['id']}, at {step['name']} {step['detail']}")


def _describe_hold(hold: Document) -> str:
    return f"by {hold['by']} until {show_time(hold['until'])}" + (f": {hold['reason']}" if hold["reason"] else "")


def errant_view(found: Document) -> Group:
    if not found["errant"]:
        return Group(f"{found['server']} has no errant transactions.")
    listed = table("GTID", "time", "effect", "tables", "statements")
    for transaction in found["transactions"]:
        listed.add_row(
            transaction["gtid"],
            show_time(transaction["time"]),
            Text(*_EFFECTS[transaction["effect"]]),
            cell("\n".join(transaction["tables"])),
            cell("\n".join(transaction["statements"])),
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


def as_tree(servers: list[Document]) -> Iterator[tuple[str, Document]]:
    """Each server under its source, the primary first, with the lines that lead to it."""
    left = sorted(servers, key=lambda member: (member["role"] != "primary", member["source"] is not None))

    def under(source: str, indent: str) -> Iterator[tuple[str, Document]]:
        followers = [member for member in left if member["source"] == source]
        left[:] = [member for member in left if member["source"] != source]
        for follower in followers:
            is_last = follower is followers[-1]
            yield indent + ("└─ " if is_last else "├─ "), follower
            yield from under(follower["name"], indent + ("   " if is_last else "│  "))

    while left:
        root = left.pop(0)
        yield "", root
        yield from under(root["name"], "")


def _with_outsiders(servers: list[Document]) -> list[Document]:
    """A consumer of the binlog hangs under its server, like a replica."""
    return servers + [
        {"name": consumer, "role": "consumer", "source": server["name"]}
        for server in servers
        for consumer in server["consumers"]
    ]


def servers_tree(cluster: Document) -> Table:
    has_sites = any(server["site"] for server in cluster["servers"])
    result = table("server", "address", "role", "state", "lag", "acker", "errant", *["site"] * has_sites)
    for branch, server in as_tree(_with_outsiders(cluster["servers"])):
        name = Text.assemble((branch, "dim"), printable(server["name"]))
        if server["role"] == "consumer":
            result.add_row(name, "", "consumer", "left alone", style="dim")
            continue
        role, lag = _role_of(server), server["lag_seconds"]
        result.add_row(
            name,
            server["address"],
            Text(role, {"primary": "bold", "quarantined": "red"}.get(role, "")),
            _state_of(server),
            "" if lag is None or role == "primary" else f"{lag:.1f} s",
            "yes" if server["acker"] else "evicted" if server["evicted"] else "",
            Text(server["errant"], "red"),
            *[server["site"]] * has_sites,
        )
        indent = branch.replace("├─", "│ ").replace("└─", "  ")
        for channel in server["outside_channels"]:
            state = "running" if channel["running"] else "stopped"
            result.add_row(
                cell(f"{indent}← {channel['name'] or 'unnamed'}"), cell(channel["source"]), "feed", state, style="dim"
            )
    return result


def _role_of(server: Document) -> str:
    if server["role"] in ("replica", "unknown") and server["member_state"]:
        return "member"
    return "spare" if server["spare"] and server["role"] == "replica" else str(server["role"])


def _state_of(server: Document) -> Text:
    if state := server["member_state"]:
        is_expected = server["transfer_since"] or state in ("donor", "desynced", "joining", "recovering")
        return Text(state, "" if state in ("synced", "online") else "cyan" if is_expected else "red")
    if server["stalled"]:
        return Text("stalled", "red")
    if server["reachable"]:
        return Text("read-only" if server["read_only"] else "writable")
    return Text("unreachable", "red")


def _hosts_tree(agents: list[Document]) -> Table:
    has_sites = any(agent["site"] for agent in agents)
    result = table("proxy host", "proxy", "floating IP", "epoch", "writer", "readers", *["site"] * has_sites)
    for vip in dict.fromkeys(agent["vip"] for agent in agents):
        hosts = [agent for agent in agents if agent["vip"] == vip]
        if vip:
            result.add_row(cell(vip, "bold"))
        for agent in hosts:
            branch = ("└─ " if agent is hosts[-1] else "├─ ") * bool(vip)
            result.add_row(
                Text.assemble((branch, "dim"), agent["name"]), *_host_cells(agent), *[cell(agent["site"])] * has_sites
            )
    return result


def _host_cells(agent: Document) -> list[Text]:
    proxy = Text("up") if agent["proxy_healthy"] else Text("down" if agent["connected"] else "no agent", "red")
    proxy.append(", paused" * agent["paused"], "yellow")
    holds = Text("holds it" if agent["holds_vip"] else "", "green")
    holds.append(f"{', ' * agent['holds_vip']}drained" * agent["drained"], "yellow")
    writer = (agent["writer"] or "") + " (pinned)" * bool(agent["pinned"])
    groups = agent["reader_groups"].items()
    readers = "; ".join(f"{group}: " * (group != "default") + ", ".join(names) for group, names in groups)
    if draining := agent.get("draining"):
        readers += f" (sessions remain on {', '.join(draining)})"
    return [proxy, holds, cell(str(agent["epoch"])), cell(writer), cell(readers)]
