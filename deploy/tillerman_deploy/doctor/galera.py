"""Checks of a Galera cluster."""

import re
from collections import Counter
from collections.abc import Iterator

from tillerman_deploy.doctor.findings import Finding, listed
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step
from tillerman_mysql import statements

_UNSAFE_OPTIONS = ("pc.ignore_sb", "pc.ignore_quorum")


def member(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        own = server.status.galera
        if own is None:
            fix = step("by_hand", name, "set wsrep_on and wsrep_provider, or take it out of the settings")
            yield Finding("galera_member", "error", name, "it is no member of Galera, and gets no traffic", [fix])
        elif own.state != "synced":
            fix = step("sql", name, "SET GLOBAL wsrep_desync = OFF")
            fix = fix if own.state == "desynced" else step("shell", "the controller", f"tillerman status {estate.name}")
            yield Finding("galera_member", "warning", name, f"it is {own.state}, and gets no traffic", [fix])
        elif server.status.read_only:
            fix = step("sql", name, statements.set_variable(server, "read_only", "OFF"))
            yield Finding("galera_member", "warning", name, "it is read-only, so it is never the writer", [fix])


def quorum(estate: Estate) -> Iterator[Finding]:
    view = estate.servers[estate.primary].status.galera if estate.primary else None
    if view and len(view.addresses) < 3:
        problem = f"its view has {len(view.addresses)} member(s), so the loss of one ends the quorum"
        advice = f"start {listed(list(estate.failures))}" if estate.failures else "add a member, or garbd"
        yield Finding("galera_quorum", "error", estate.name, problem, [step("by_hand", estate.name, advice)])


def split_brain(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        for option in _UNSAFE_OPTIONS:
            if re.search(rf"{option} = (true|yes|on|1)\b", server.value("wsrep_provider_options") or "", re.IGNORECASE):
                fix = [
                    step("sql", name, f"SET GLOBAL wsrep_provider_options = '{option}=false'"),
                    step("by_hand", name, f"take {option} out of its option file"),
                ]
                yield Finding(
                    "galera_split_brain", "error", name, f"with {option}, it takes writes when it is cut off", fix
                )
        if server.value("wsrep_cluster_address") == "gcomm://":
            fix = [
                step("by_hand", name, "list the members in wsrep_cluster_address, in its option file"),
                step("restart", name),
            ]
            yield Finding("galera_split_brain", "error", name, "it starts a cluster of its own at each restart", fix)


def transfer_method(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        if (method := server.value("wsrep_sst_method")) in ("rsync", "rsync_wan", "mysqldump") and server.status.galera:
            problem = f"a state transfer by {method} blocks the donor's writes, and the donor may be the writer"
            fix = [
                step("sql", name, "SET GLOBAL wsrep_sst_method = mariabackup"),
                step("options", name, "wsrep_sst_method = mariabackup"),
            ]
            fix = [step("by_hand", name, "use xtrabackup-v2")] if server.is_mysql else fix
            yield Finding("galera_transfer", "warning", name, problem, fix)


def keys(estate: Estate) -> Iterator[Finding]:
    if estate.primary and (tables := estate.servers[estate.primary].tables_without_a_key):
        problem = f"{listed(tables)}: without a primary key, the members' rows can come to differ"
        yield Finding(
            "galera_keys",
            "warning",
            estate.primary,
            problem,
            [step("by_hand", estate.primary, "give each a primary key")],
        )


def server_ids(estate: Estate) -> Iterator[Finding]:
    counts = Counter(server.status.server_id for server in estate.servers.values())
    if twins := [name for name, server in estate.servers.items() if counts[server.status.server_id] > 1]:
        problem = "they share a server id, so their pt-heartbeats fight over one row, and lag is not seen"
        fix = step("by_hand", listed(twins), "give each a server_id of its own")
        yield Finding("galera_server_id", "warning", listed(twins), problem, [fix])


CHECKS = (member, quorum, split_brain, transfer_method, keys, server_ids)
