"""What a replica lacks that it would need as the primary.

A dead primary is replaced all the same if no other replica has received as much. So these only warn, rank the
candidates, and stop a switchover that a person asks for.
"""

from tillerman_controller.model.situation import Situation
from tillerman_core.topology import AccountFault

_FAULTS: dict[AccountFault, str] = {
    "missing": "has no account {account}",
    "locked": "has locked the account {account}",
    "privilege": "has not granted REPLICATION SLAVE to the account {account}",
    "password": "has another password for the account {account}",
}


def refused_followers(situation: Situation, name: str) -> str | None:
    """Why another server could not replicate from this one, or None."""
    found = situation.snapshot.preparedness.get(name)
    on_primary = situation.snapshot.preparedness.get(situation.primary_name)
    # A lock of tillerman's own is lifted by repair.
    locked_out = situation.state.protection.locks.get(name, {})
    for follower in (other for other in situation.settings.servers if other != name and other not in locked_out):
        account = situation.settings.replication_account(follower)
        fault = found.account_faults.get(account) if found else None
        # If the primary refuses it too, then the settings are behind, or the account needs a client certificate.
        is_as_on_primary = fault == "password" and (
            on_primary is None or on_primary.account_faults.get(account) == fault
        )
        if fault and not is_as_on_primary and follower not in situation.struck:
            return f"{_FAULTS[fault].format(account=account)}, so {follower} could not replicate from it"
    return None


def lacks_heartbeat(situation: Situation, name: str) -> bool:
    """Whether the primary has a pt-heartbeat beside it, and this server has none."""
    found, on_primary = (situation.snapshot.preparedness.get(server) for server in (name, situation.primary_name))
    return bool(found and on_primary and on_primary.runs_heartbeat and not found.runs_heartbeat)


def shortcoming(situation: Situation, name: str) -> str | None:
    no_beats = (
        "runs no pt-heartbeat, so the proxies could not measure lag" if lacks_heartbeat(situation, name) else None
    )
    return refused_followers(situation, name) or no_beats
