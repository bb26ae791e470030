"""How long a primary that crashed with unacknowledged commits takes to be in service again."""

import time

from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.bench.contender import PRIMARY
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for

_PATIENCE = 3600


def crash_and_return(lab: Lab, client: CheckingClient) -> float:
    """Return the seconds from the start of its mysqld until it is in service."""
    # A beat alone would be put right with no rewind.
    faults.kill(lab, PRIMARY, "heartbeat")
    # Only this way, or a commit could get through and lack just its acknowledgement.
    for name in lab.names("database"):
        if name != PRIMARY:
            faults.deafen(lab, name, [PRIMARY])
    waiting = "SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%_wait_sessions'"
    wait_for("a commit to wait", lambda: int(access.sql(lab, PRIMARY, waiting)[0]["Value"]))
    # Some commit waits at any moment, so let those that had got through end.
    time.sleep(0.3)
    faults.kill(lab, PRIMARY)
    wait_for("a failover", lambda: access.status(lab)["primary"] != PRIMARY)
    # Any earlier, its host would still deliver what it had sent.
    faults.heal(lab)
    client.wait_for_writes()
    began = time.monotonic()

    def is_in_service() -> bool:
        # A clone ends with the server stopping.
        lifecycle.start(lab, PRIMARY)
        return lifecycle.is_ready(lab)

    wait_for("the old primary to be in service", is_in_service, _PATIENCE)
    seconds = time.monotonic() - began
    if access.get(lab, "/v1/operations")["operations"][0]["kind"] != lab.options.rejoin:
        raise TillermanError(f"{PRIMARY} rejoined with no {lab.options.rejoin}, so that was not measured")
    return seconds
