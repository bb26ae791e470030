"""Five faults, one after another, on a lab with the checking client at work."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.access import Document
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for

# Time for a person to take in what has happened.
PAUSE = 2.0

Say = Callable[[str], None]


@dataclass(frozen=True)
class Scene:
    title: str
    write_outage: float
    read_outage: float
    failed_writes: int


def play(lab: Lab, client: CheckingClient, say: Say) -> list[Scene]:
    scenes = []
    client.wait_for_writes()
    for number, (title, act) in enumerate(_ACTS.items(), start=1):
        time.sleep(PAUSE)
        say(f"{number}. {title}")
        began, failed = time.monotonic(), client.failed_writes
        act(lab, client, lambda line: say(f"   {line}"))
        client.wait_for_writes()
        scenes.append(
            Scene(title, client.write_outage(began), client.read_outage(began), client.failed_writes - failed)
        )
    time.sleep(PAUSE)
    return scenes


def _until(lab: Lab, what: str, holds: Callable[[Document], object]) -> Document:
    return wait_for(what, lambda: cluster if holds(cluster := access.status(lab)) else None, pause=0.1)


def _last_replica(lab: Lab) -> str:
    primary = access.status(lab)["primary"]
    return [name for name in lab.names("database") if name != primary][-1]


def _kill_the_holders_proxy(lab: Lab, client: CheckingClient, say: Say) -> None:
    holder = access.holder(access.status(lab)) or ""
    faults.kill(lab, holder, "proxy")
    client.wait_for_writes()
    cluster = _until(lab, "the address to move", lambda cluster: access.holder(cluster) not in (holder, None))
    say(f"{lab.vip} moved from {holder} to {access.holder(cluster)}")
    time.sleep(PAUSE)
    lifecycle.start(lab, holder)
    lifecycle.wait_until_ready(lab)
    say(f"the proxy on {holder} was restarted, and the address is on {access.holder(access.status(lab))}")


def _make_a_replica_lag(lab: Lab, _client: CheckingClient, say: Say) -> None:
    replica = _last_replica(lab)
    with faults.lagging(lab, replica):
        _until(
            lab,
            f"{replica} to leave the readers",
            lambda cluster: not any(replica in agent["readers"] for agent in cluster["agents"]),
        )
        say(f"{replica} fell behind, and left the readers on every proxy host")
        time.sleep(PAUSE)
    lifecycle.wait_until_ready(lab)
    say(f"{replica} caught up, and serves reads again")


def _plant_an_errant_transaction(lab: Lab, _client: CheckingClient, say: Say) -> None:
    replica = _last_replica(lab)
    faults.plant_errant(lab, replica)
    say(f"someone ran FLUSH PRIVILEGES on {replica}")
    response = access.call(lab, "POST", f"/v1/clusters/{lab.cluster}/switchover", {"to": replica})
    refusal = response.json()
    if refusal["code"] != "errant_transactions":
        raise TillermanError(f"the switchover to {replica} was not refused as errant: {response.text}")
    say(f"its promotion was refused: {refusal['code']}, {refusal['errant']}")
    lifecycle.wait_until_ready(lab)
    say(f"that changed no data, so it was repaired unasked, and {replica} is a candidate again")


def _switch_over(lab: Lab, _client: CheckingClient, say: Say) -> None:
    operation = access.operate(lab, "switchover", to=_last_replica(lab))
    lifecycle.wait_until_ready(lab)
    say(f"{operation['target']} is the primary, and {operation['old_primary']} follows it")


def _kill_the_primary(lab: Lab, client: CheckingClient, say: Say) -> None:
    primary = access.status(lab)["primary"]
    faults.kill(lab, primary, "database")
    client.wait_for_writes()
    cluster = _until(lab, "the failover", lambda cluster: cluster["primary"] != primary and not cluster["operation"])
    say(f"{primary} died, and {cluster['primary']} was promoted")


_ACTS: dict[str, Callable[[Lab, CheckingClient, Say], None]] = {
    "Kill the proxy that holds the address": _kill_the_holders_proxy,
    "Make a replica lag": _make_a_replica_lag,
    "Plant an errant transaction": _plant_an_errant_transaction,
    "Switch over": _switch_over,
    "Kill the primary": _kill_the_primary,
}
