"""Whether the cluster could fail over right now, to whom, and if not, why not."""

from dataclasses import replace

from tillerman_controller.model.events import Event, condition
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Forecast
from tillerman_controller.routing import hosts
from tillerman_controller.rules import membership, permission
from tillerman_core.errors import Refused

# In units of failure_timeout. A barrier or a restarted receiver takes less.
_ALERT_WHEN_NOT_READY_FOR = 2


def forecast(s: Situation) -> Forecast:
    if s.state.primary is not None and s.state.primary not in s.settings.servers:
        return Forecast(faults=["the stored primary is not in the settings"])
    try:
        permission.check_may_operate(s)
    except Refused as refusal:
        return Forecast(choices=[str(refusal)])
    faults = list(filter(None, [membership.identity_clash(s)]))
    choices = ["the mode is manual, so a failover has to be asked for"] * (s.settings.mode == "manual")
    if hindrance := permission.hindrance_to_automatic(s):
        (faults if hindrance.code == "cooldown" else choices).append(hindrance.cause)
    if (stuck := hosts.would_not_follow(s)) and stuck.keys() >= s.live_agents().keys():
        choices.append(f"no proxy would follow: {' and '.join(stuck.values())}")
    return s.topology.forecast(s, Forecast(faults=faults, choices=choices))


def review(s: Situation) -> tuple[Situation, list[Event]]:
    """A fault is a condition only once it has lasted."""
    faults = forecast(s).faults
    since = (s.state.announced.not_ready_since or s.snapshot.wall) if faults else None
    s = s.storing(replace(s.state.announced, not_ready_since=since))
    if since is None or s.seconds_since(since) < _ALERT_WHEN_NOT_READY_FOR * s.settings.failure_timeout:
        return s, []
    return s, [condition("not_ready", "warning", f"the cluster could not fail over now: {'; '.join(faults)}")]
