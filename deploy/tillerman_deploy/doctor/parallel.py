"""Checks that a server applies in parallel. A failover waits for the candidate to apply its relay log.

The primary is checked too, since it will be a replica.
"""

from collections.abc import Iterator

from tillerman_deploy import appliers
from tillerman_deploy.appliers import COMMIT_ORDER, MODE, THREADS, TYPE, WORKERS
from tillerman_deploy.doctor.findings import Finding, set_for_good
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step
from tillerman_mysql.inspection import Inspection

_APPLIERS = "8"
_SLOW = "so a failover to it waits longer for its relay log to be applied"
_TRACKING, _EXTRACTION = "binlog_transaction_dependency_tracking", "transaction_write_set_extraction"


def _lacking(server: Inspection) -> dict[str, str]:
    """The values to set, in the order of `appliers.VARIABLES`."""
    if server.is_mysql:
        rules = [
            (TYPE, "LOGICAL_CLOCK", server.value(TYPE) == "DATABASE"),
            (COMMIT_ORDER, "ON", server.value(COMMIT_ORDER) == "OFF"),
            (WORKERS, _APPLIERS, server.value(WORKERS) in ("0", "1")),
        ]
    else:
        rules = [
            (MODE, "optimistic", server.value(MODE) in ("none", "minimal")),
            (THREADS, _APPLIERS, server.value(THREADS) == "0"),
        ]
    return {variable: wanted for variable, wanted, is_lacking in rules if is_lacking}


def parallel_appliers(estate: Estate) -> Iterator[Finding]:
    """One finding for each server, since the values depend on each other and one restart serves them all."""
    for name, server in estate.servers.items():
        values, check = _lacking(server), "parallel_appliers"
        found = " and ".join(f"{server.variables[variable].name} = {server.value(variable)}" for variable in values)
        if COMMIT_ORDER in values and WORKERS not in values:
            # Only a warning: a failover compares whole GTID sets and waits for all that was received, gaps included.
            check = "commit_order"
            problem = (
                f"with {found} it commits out of order as a replica. No write is lost by that, but readers may see "
                "states that the primary never had, and the heartbeat may understate the lag"
            )
        elif values:
            problem = f"with {found} it does not apply in parallel, {_SLOW}"
        elif server.running_workers == 1:
            problem = f"its applier started before {WORKERS} was raised and does not apply in parallel, {_SLOW}"
        else:
            continue
        fix = [appliers.change(name, server, values, "PERSIST" if server.is_mysql else "GLOBAL")]
        if obstacle := appliers.obstacle(estate, name, values):
            fix = [step("by_hand", name, f"{obstacle}; then run doctor again")]
        if not server.is_mysql:
            lines = (f"{server.variables[variable].name} = {value}" for variable, value in values.items())
            fix.append(step("options", name, *lines))
        yield Finding(check, "warning", name, problem, fix, safe=not obstacle, variables=tuple(values))


def dependency_tracking(estate: Estate) -> Iterator[Finding]:
    """MySQL 8.0 only. Later versions always track write sets."""
    for name, server in estate.servers.items():
        if (found := server.value(_TRACKING)) in (None, "WRITESET"):
            continue
        problem = (
            f"with {_TRACKING} = {found} its binlog lets replicas apply less in parallel, so a failover from it "
            "waits longer"
        )
        fix = set_for_good(name, server, _TRACKING, "WRITESET")
        # MySQL refuses WRITESET while it extracts no write sets.
        if server.value(_EXTRACTION) == "OFF":
            fix = [step("options", name, f"{_EXTRACTION} = XXHASH64", f"{_TRACKING} = WRITESET"), step("restart", name)]
        yield Finding("dependency_tracking", "warning", name, problem, fix, fix[0].can_be_run, (_TRACKING,))


CHECKS = (dependency_tracking, parallel_appliers)
