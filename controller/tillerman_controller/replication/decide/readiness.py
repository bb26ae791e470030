"""Whether the cluster could fail over right now, to whom, and if not, why not."""

from dataclasses import dataclass

from tillerman_controller.galera.decide import health
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import candidates, eviction, feeds, promotion
from tillerman_controller.routing import hosts
from tillerman_core.errors import Refused


@dataclass(frozen=True)
class Readiness:
    candidate: str | None
    # What is wrong with the cluster, and what its mode or a person has ruled.
    faults: list[str]
    rulings: list[str]

    @property
    def reasons(self) -> list[str]:
        return self.rulings + self.faults


def assess(s: Situation) -> Readiness:
    if s.state.primary is not None and s.state.primary not in s.settings.servers:
        return Readiness(None, ["the stored primary is not in the settings"], [])
    try:
        promotion.check_may_operate(s)
    except Refused as refusal:
        return Readiness(None, [], [str(refusal)])
    faults: list[str] = []
    rulings, candidate = [], None
    if s.settings.mode == "manual":
        rulings.append("the mode is manual, so a failover has to be asked for")
    if hindrance := promotion.hindrance_to_automatic(s):
        (faults if hindrance[0] == "cooldown" else rulings).append(hindrance[1])
    if (stuck := hosts.would_not_follow(s)) and stuck.keys() >= s.live_agents().keys():
        rulings.append(f"no proxy would follow: {' and '.join(stuck.values())}")
    if s.is_galera:
        candidate, found = health.outlook(s)
        return Readiness(candidate, faults + found, rulings)
    if (effect := feeds.stranding(s)) and not s.settings.strand_feeds:
        faults.append(f"{effect}; to allow that, set strand_feeds")
    if doubt := promotion.doubt_about_data(s):
        (faults if s.lossless else rulings).append(doubt[1])
    for name in sorted(s.state.ackers.keys() & set(s.others)):
        if s.status(name) is None:
            if doubt and eviction.shares_account(s, name):
                faults.append(f"{name} cannot be evicted, since it has no replication account of its own")
        elif obstacle := candidates.cannot_pass_on(s, name, promotion.AUTOMATIC):
            faults.append(f"{name} could be the only holder of an acknowledged write, and it {obstacle}")
    try:
        candidate, _ = candidates.choose(s, promotion.AUTOMATIC, by_received=False)
    except Refused as refusal:
        faults.append(str(refusal))
    return Readiness(candidate, faults, rulings)
