"""Whether the cluster could fail over right now, to whom, and if not, why not."""

from dataclasses import replace

from tillerman_controller.model.events import Event
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Forecast
from tillerman_controller.routing import hosts
from tillerman_controller.rules import membership, permission
from tillerman_core.conditions import Condition
from tillerman_core.errors import Refused

# In units of failure_timeout. This is longer than a barrier or the restart of a receiver takes.
_ALERT_WHEN_NOT_READY_FOR = 2


def forecast(situation: Situation) -> Forecast:
    if situation.state.primary is not None and situation.state.primary not in situation.settings.servers:
        return Forecast(faults=["the stored primary is not in the settings"])
    try:
        permission.check_may_operate(situation)
    except Refused as refusal:
        return Forecast(choices=[str(refusal)])
    faults = list(filter(None, [membership.identity_clash(situation)]))
    choices = ["the mode is manual, so a failover has to be asked for"] * (situation.settings.mode == "manual")
    if hindrance := permission.hindrance_to_automatic(situation):
        (faults if hindrance.code == "cooldown" else choices).append(hindrance.cause)
    if (stuck := hosts.would_not_follow(situation)) and stuck.keys() >= situation.live_agents().keys():
        choices.append(f"no proxy would follow: {' and '.join(stuck.values())}")
    return situation.topology.forecast(situation, Forecast(faults=faults, choices=choices))


def review(situation: Situation) -> tuple[Situation, list[Event]]:
    """Raise the `not_ready` condition once faults have prevented a failover for long enough."""
    faults = forecast(situation).faults
    since = (situation.state.announced.not_ready_since or situation.snapshot.wall) if faults else None
    situation = situation.with_parts(replace(situation.state.announced, not_ready_since=since))
    if since is None or situation.seconds_since(since) < _ALERT_WHEN_NOT_READY_FOR * situation.settings.failure_timeout:
        return situation, []
    return situation, [situation.report(Condition.NOT_READY, faults="; ".join(faults))]
