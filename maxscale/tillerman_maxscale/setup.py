"""What in MaxScale's set-up is unsafe, or fights the agent."""

import re

from tillerman_core.route import Route
from tillerman_maxscale.rest import Document

_MUST_BE_OFF = (
    "auto_failover",
    "auto_rejoin",
    "enforce_read_only_slaves",
    "enforce_read_only_servers",
    "enforce_writable_master",
    "enforce_simple_topology",
    "switchover_on_low_disk_space",
)
# By release series: the first release that does not send a statement in flight again.
_RETRY_IS_SAFE_FROM = {(23, 2): 12, (23, 8): 8, (24, 2): 4}
_OF_THE_WRITER_SERVICE = {
    "transaction_replay": (True, "its clients would get errors in a switchover"),
    "transaction_replay_safe_commit": (True, "it could commit a transaction twice"),
    "strict_tmp_tables": (True, "a session could lose its temporary tables unnoticed"),
    # Only with this does a repeated command, such as SET autocommit, count once in the history.
    "prune_sescmd_history": (True, "a pooled session would hang in a switchover, and then get an error"),
}


def unsafe_pairing(route: Route) -> str | None:
    for name, server in route.servers.items():
        if server.flavor == "mysql" and server.series >= (8, 4):
            return (
                f"{name} runs MySQL 8.4 or later, whose replication MaxScale's monitor cannot read: it would go on "
                "writing to a demoted primary. The agent does not drive it; use ProxySQL or HAProxy"
            )
    return None


def of_monitor(name: str, monitor: Document) -> list[str]:
    if monitor["module"] != "mariadbmon":
        return [f"the monitor {name} is a {monitor['module']}, and the agent needs a mariadbmon"]
    problems = []
    off = [f"{key}=false" for key in _MUST_BE_OFF if monitor["parameters"].get(key) not in (None, False, "false")]
    off += ["write_test_fail_action=log"] * (monitor["parameters"].get("write_test_fail_action") == "failover")
    if settings := " ".join(off):
        problems.append(
            f"MaxScale would change the servers' roles itself, with no errant check; "
            f"run `maxctrl alter monitor {name} {settings}`"
        )
    return problems


def of_writer_service(name: str, service: Document, version: str) -> list[str]:
    parameters = service["parameters"]
    if service["router"] != "readwritesplit":
        return [
            f"the service {name} is a {service['router']}, which holds no write in a switchover; use readwritesplit"
        ]
    problems = [
        f"{harm}; run `maxctrl alter service {name} {key}={str(value).lower()}`"
        for key, (value, harm) in _OF_THE_WRITER_SERVICE.items()
        if parameters.get(key, value) != value
    ]
    release = [int(number) for number in re.findall(r"\d+", version)] + [0, 0, 0]
    series = (release[0], release[1])
    resends = series <= max(_RETRY_IS_SAFE_FROM) and release[2] < _RETRY_IS_SAFE_FROM.get(series, 1000)
    if resends and (parameters.get("delayed_retry") or parameters.get("transaction_replay")):
        problems.append(f"MaxScale {version} sends a write in flight again, so it may run twice; upgrade to 24.02.4")
    return problems
