"""The problems that the agent sees on the database servers, each under a stable key."""

from collections.abc import Mapping
from dataclasses import dataclass

from tillerman_agent.policy import lag
from tillerman_agent.policy.lag import ServerReading
from tillerman_core.route import Route

# In units of failure_timeout. A controller that this host merely cannot hear has acted by then.
_PAGE_AFTER = 3


@dataclass(frozen=True)
class Look:
    now: float
    route: Route
    primary: str | None
    primary_since: float
    seen: Mapping[str, ServerReading]

    @property
    def of_primary(self) -> ServerReading:
        return self.seen.get(self.primary or "", ServerReading())


def of_servers(look: Look) -> dict[str, str]:
    route, problems = look.route, {}
    denied = {name: one.error for name, one in look.seen.items() if one.error and one.error.kind == "denied"}
    if denied:
        problems["agent_login_refused"] = (
            f"the agent cannot log in to {min(denied)}: {denied[min(denied)]}; "
            f"check user and password in [clusters.{route.cluster}]"
        )
    reading = look.of_primary.reading
    if reading is None or not look.of_primary.writable:
        return problems
    if reading.journal_problem and route.mode in ("manual", "auto"):
        problems["journal_unreadable"] = (
            "cut off from the controller, the agent could not follow a failover; "
            f"grant its account SELECT on tillerman.*: {reading.journal_problem}"
        )
    if len(gaps := look.of_primary.gaps) == lag.GAPS_KEPT and min(gaps) > 0.75 * route.tightest_lag:
        problems["heartbeat_too_slow"] = (
            f"pt-heartbeat beats every {min(gaps):.2g} s, too seldom for a max_lag of {route.tightest_lag:g} s; "
            "lower its --interval to half of that, or raise max_lag"
        )
    age, watched_for = lag.heartbeat_age(route, look.primary, look.seen, look.now), look.now - look.primary_since
    if (watched_for if age is None else min(age, watched_for)) > 3 * route.tightest_lag:
        cause = reading.problem or f"check that pt-heartbeat runs there, and writes {route.heartbeat_table}"
        cause = "its commits wait for an acknowledgement" if reading.commits_wait_under else cause
        cause = f"Galera may be forming a new view. If not, {cause}" if route.topology == "galera" else cause
        problems["heartbeat_stale"] = (
            f"the heartbeat of {look.primary} has stopped, so lag is taken from the GTIDs; {cause}"
        )
    return problems


def without_controller(look: Look, closed_for: float) -> dict[str, str]:
    """The problems to page when no controller answers. The primary was last writable `closed_for` seconds ago."""
    route, name, primary = look.route, look.primary, look.of_primary
    patience = _PAGE_AFTER * route.failure_timeout
    if route.mode == "observe" or name is None or (primary.error and primary.error.answered):
        return {}
    if primary.writable and primary.reading and primary.waiting_since and look.now - primary.waiting_since > patience:
        return {
            "writes_blocked": (
                f"commits on {name} wait for a replica's acknowledgement, and no controller answers. Start a "
                "controller, or bring a replica back. Failing both, run SET GLOBAL "
                f"{primary.reading.commits_wait_under} = 0 on {name}: writes are then acknowledged without a replica"
            )
        }
    if closed_for <= patience:
        return {}
    if all(reading.error and reading.error.kind == "silent" for reading in look.seen.values()):
        return {"no_server": "no database server answers, and no controller. Most likely this host is cut off"}
    by_hand = "make sure that it stays down, make the replica with the most transactions writable"
    if route.topology == "galera":
        synced = [
            other
            for other, reading in look.seen.items()
            if reading.writable and reading.reading and reading.reading.galera == "synced"
        ]
        by_hand = f"take a synced member ({', '.join(synced) or 'there is none: restore the quorum first'})"
    elif primary.reachable:
        by_hand = f"find the server with the most transactions, which may be {name}, make that one writable"
    return {
        "no_writer": (
            f"the primary, {name}, is {'not writable' if primary.reachable else 'unreachable'}, and no controller "
            f"answers. Start a controller: only that loses nothing. Failing that, {by_hand}, and run "
            f"`tillerman agent pin-writer {route.cluster} SERVER` on each proxy host"
        )
    }
