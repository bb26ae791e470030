from datetime import datetime, timedelta

import pytest

from tests.unit.clusters import cluster
from tillerman_agent.policy import lag
from tillerman_agent.policy.fitness import Claim, Condition, next_claim
from tillerman_agent.policy.readers import TRIAL_BACKSTOP, Choice, Evidence, choose
from tillerman_core.fitness import Fitness
from tillerman_core.observation import HeartbeatReading
from tillerman_core.proxy import LagReading, LiveRouting
from tillerman_keepalived import track

ROUTE = cluster().state.route
# Nothing like the agent's clock.
BEAT = datetime(1999, 12, 31, 23, 59, 59)


def sighting(behind, advanced_at=100.0, reported_lag=None):
    beats = {1: BEAT - timedelta(seconds=behind), 9: BEAT + timedelta(days=1)}
    return lag.Sighting(HeartbeatReading(False, beats, reported_lag), advanced_at={1: advanced_at})


def test_lag_is_the_difference_of_the_primarys_own_row():
    sightings = {"db1": sighting(0), "db2": sighting(2.5), "db3": lag.Sighting()}
    assert lag.measure(ROUTE, "db1", sightings, now=100.1) == {"db1": 0, "db2": 2.5, "db3": None}


def test_stale_heartbeat_falls_back_on_the_replicas_figure():
    sightings = {"db1": sighting(0, advanced_at=90), "db2": sighting(0, reported_lag=7)}
    assert lag.measure(ROUTE, "db1", sightings, now=100)["db2"] == 7


def test_first_reading_shows_no_advance():
    first = lag.Sighting().after(HeartbeatReading(True, {1: BEAT}), now=1)
    second = first.after(HeartbeatReading(True, {1: BEAT + timedelta(seconds=1)}), now=2)
    assert (first.advanced_at, second.advanced_at) == ({}, {1: 2})


def routing(db2, db3, was=("db2", "db3"), stale=False, settling=False, limits=None, writer="db1", **live):
    route = ROUTE.model_copy(update={"writer": writer, "limits": ROUTE.limits.model_copy(update=limits)})
    evidence = Evidence(100, "db1", {"db2": db2, "db3": db3}, stale, settling, LiveRouting(**live))
    return choose(route, evidence, Choice(fit_since=dict.fromkeys(was, 50))).routing


@pytest.mark.parametrize(
    ("chosen", "serving"),
    [
        (routing(0, 1.0), ["db2", "db3"]),
        (routing(0, 1.1), ["db2"]),
        (routing(0, 0.8, was=["db2"]), ["db2"]),
        (routing(0, 0.4, was=["db2"]), ["db2", "db3"]),
        (routing(9, 5), ["db3"]),
        (routing(5.2, 5, was=["db2"]), ["db2"]),
        (routing(9, 5, limits={"min_readers": 2}), ["db2", "db3"]),
        (routing(61, 70), ["db1"]),
        (routing(61, 70, limits={"read_from_primary": "never"}), []),
        (routing(61, 70, writer=None), []),
        (routing(None, None, stale=True), ["db2", "db3"]),
        (routing(0, None), ["db2"]),
        (routing(None, 9000, settling=True), ["db2", "db3"]),
        (routing(0, 5, parked=frozenset({"db2"})), ["db3"]),
    ],
)
def test_readers(chosen, serving):
    assert [name for name, reader in chosen.readers.items() if not reader.draining] == serving
    assert chosen.readers.keys() == {"db1", "db2", "db3"}
    assert chosen.readers["db1"].backstop == 0


@pytest.mark.parametrize(
    ("chosen", "backstop"),
    [
        (routing(0, 0), TRIAL_BACKSTOP),
        (routing(0, 0, lag_readings={"db2": LagReading(0, age=1)}), 3),
        (routing(5, 9, lag_readings={"db2": LagReading(5, age=1)}), 62),
        (routing(0, 0, lag_readings={"db2": LagReading(7200, age=1)}), 0),
        (routing(0, 0, lag_readings={"db2": LagReading(-18000, age=1)}), 0),
        (routing(0, 0, was=[], lag_readings={"db2": LagReading(30, age=1)}), TRIAL_BACKSTOP),
        (routing(0, 0, stale=True, lag_readings={"db2": LagReading(0, age=1)}), 0),
    ],
)
def test_backstop(chosen, backstop):
    assert chosen.readers["db2"].backstop == backstop


def claim(before, now=0.0, holds=True, serves=True, in_force=True, lost=0.0):
    return next_claim(Condition(now, holds, serves, in_force, lost), before)


FIT = Claim(Fitness.FIT, 0)


def test_holder_with_a_dead_proxy_hands_over_and_then_stays_in_the_election():
    first = claim(FIT, serves=False)
    assert first.fitness is Fitness.HANDING_OVER
    later = claim(first, now=1, serves=False)
    assert later.fitness is claim(later, now=2, serves=False).fitness is Fitness.DEAD
    assert claim(FIT, holds=False, serves=False).fitness is Fitness.DEAD


def test_holder_is_last_to_lower_its_claim_and_first_to_raise_it():
    assert claim(FIT, lost=2.5).fitness is Fitness.FIT
    assert claim(FIT, lost=2.5, holds=False).fitness is Fitness.NO_WRITER
    low = Claim(Fitness.NO_WRITER, 0)
    assert claim(low, now=5).fitness is Fitness.FIT
    waiting = claim(low, now=5, holds=False)
    assert (waiting.fitness, claim(waiting, now=6, holds=False).fitness) == (Fitness.NO_WRITER, Fitness.FIT)


def test_no_bonus_outweighs_a_step_of_fitness():
    bonuses = [(False, True), (True, False), (False, False)]
    offsets = [track.offset(one, holds=h, preferred=p) for one in list(Fitness)[:-1] for h, p in bonuses]
    assert offsets == sorted(set(offsets), reverse=True)
    assert 0 < track.BASE_PRIORITY + offsets[-1] < track.BASE_PRIORITY + offsets[0] < 255
