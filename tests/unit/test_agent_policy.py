import itertools
from datetime import datetime, timedelta

import pytest

from tests.unit.clusters import cluster
from tillerman_agent.policy import lag, troubles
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


def routing(db2, db3, was=("db2", "db3"), stale=False, settling=False, limits=None, writer="db1", since=50, **live):
    groups = {"default": ROUTE.groups["default"].model_copy(update=limits)}
    route = ROUTE.model_copy(update={"writer": writer, "groups": groups})
    evidence = Evidence(100, "db1", {"db2": db2, "db3": db3}, stale, settling, LiveRouting(**live))
    fit_since = {name: since if name == "db3" else 50 for name in was}
    return choose(route, evidence, Choice(fit_since={"default": fit_since})).routing.readers["default"]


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
        (routing(0, 5, parked={"default": frozenset({"db2"})}), ["db3"]),
    ],
)
def test_readers(chosen, serving):
    assert [name for name, reader in chosen.items() if not reader.draining] == serving
    assert chosen.keys() == {"db1", "db2", "db3"}
    assert chosen["db1"].backstop == 0


@pytest.mark.parametrize(
    ("chosen", "backstop"),
    [
        (routing(0, 0), TRIAL_BACKSTOP),
        (routing(0, 0, lag_readings={"db2": LagReading(0, age=1)}), 3),
        (routing(0, 0, lag_readings={"db2": LagReading(0, age=1)}, lag_interval=9.5), 10),
        (routing(5, 9, lag_readings={"db2": LagReading(5, age=1)}), 62),
        (routing(0, 0, lag_readings={"db2": LagReading(7200, age=1)}), 0),
        (routing(0, 0, lag_readings={"db2": LagReading(-18000, age=1)}), 0),
        (routing(0, 0, was=[], lag_readings={"db2": LagReading(30, age=1)}), TRIAL_BACKSTOP),
        (routing(0, 0, stale=True, lag_readings={"db2": LagReading(0, age=1)}), 0),
    ],
)
def test_backstop(chosen, backstop):
    assert chosen["db2"].backstop == backstop


@pytest.mark.parametrize(("back_for", "weights"), [(0, (4, 1)), (1.1, (4, 2)), (2.9, (4, 3)), (3, (1, 1))])
def test_returning_reader_takes_its_share_in_steps(back_for, weights):
    chosen = routing(0, 0, since=100 - back_for)
    assert (chosen["db2"].weight, chosen["db3"].weight) == weights


def test_each_group_has_its_own_members_and_limit():
    reports = {"reports": {"members": ["db3"], "max_lag": "5m", "read_from_primary": "never"}}
    route = cluster(settings={"reader_groups": reports}).state.route

    def serving(lag):
        choice = choose(route, Evidence(100, "db1", {"db2": 0, "db3": lag}, False, False, LiveRouting()), Choice())
        groups = choice.routing.readers.items()
        return [[name for name, one in readers.items() if not one.draining] for _, readers in groups], list(
            choice.problems
        )

    assert serving(200) == ([["db2"], ["db3"]], [])
    assert serving(400) == ([["db2"], []], ["no_fit_reader:reports"])


@pytest.mark.parametrize("earlier", [(5, False, False), (0, True, False), (5, False, True)])
def test_reading_from_before_a_reader_caught_up_does_not_turn_the_backstop_off(earlier):
    def evidence(now, lag, stale, settling):
        live = LiveRouting(lag_readings={"db2": LagReading(5, age=now - 99.5)})
        return Evidence(now, "db1", {"db2": lag, "db3": 50}, stale, settling, live)

    before = choose(ROUTE, evidence(100, *earlier), Choice(fit_since={"default": {"db2": 50}}))
    after = choose(ROUTE, evidence(103, 0, False, False), before)
    assert (after.routing.readers["default"]["db2"].backstop, after.problems) == (TRIAL_BACKSTOP, {})


def test_one_late_beat_does_not_turn_the_backstop_off():
    live = LiveRouting(lag_readings={"db2": LagReading(8, age=0)})
    stale = choose(ROUTE, Evidence(100, "db1", {"db2": 0}, True, False, live), Choice())
    problems = [
        choose(ROUTE, Evidence(now, "db1", {"db2": 0}, False, False, live), stale).problems for now in (100.5, 103)
    ]
    assert [list(one) for one in problems] == [[], ["backstop_off"]]


def test_heartbeat_that_comes_and_goes_changes_nothing_and_is_named():
    choice, routings, seen = Choice(), [], lag.Sighting()
    for tick in range(20):
        evidence = Evidence(100 + tick, "db1", {"db2": 0, "db3": 0}, tick % 2 == 0, False, LiveRouting())
        choice = choose(ROUTE, evidence, choice)
        routings.append(choice.routing)
        seen = seen.after(HeartbeatReading(True, {1: BEAT + timedelta(seconds=tick // 2 * 2)}), 100 + tick)
    assert routings == [routings[0]] * 20
    assert "every 2 s" in troubles.of_servers(troubles.Look(119, ROUTE, "db1", 0, {"db1": seen}))["heartbeat_too_slow"]


def test_replica_that_cannot_be_reached_is_not_kept_for_min_readers():
    evidence = Evidence(100, "db1", {"db2": 9, "db3": 900}, False, False, LiveRouting(), frozenset({"db2"}))
    readers = choose(ROUTE, evidence, Choice()).routing.readers["default"]
    assert [name for name, one in readers.items() if not one.draining] == ["db1"]


def test_backstop_that_never_gets_a_reading_is_named():
    def evidence(now):
        return Evidence(now, "db1", {"db2": 0, "db3": 0}, False, now == 100, LiveRouting(lag_interval=1))

    first = choose(ROUTE, evidence(100), Choice())
    assert [list(choose(ROUTE, evidence(now), first).problems) for now in (110, 140)] == [[], ["backstop_off"]]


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
    steps = [
        [track.offset(one, holds=h, calling=c, new_epoch=n) for h, c, n in itertools.product((True, False), repeat=3)]
        for one in list(Fitness)[:-1]
    ]
    assert all(min(better) - track.HOLDER_BONUS > max(worse) for better, worse in itertools.pairwise(steps))
    assert 0 < track.BASE_PRIORITY + min(steps[-1]) < track.BASE_PRIORITY + max(steps[0]) < 255


def test_who_outbids_whom():
    def bid(holds=False, calling=False, new_epoch=False):
        return track.offset(Fitness.FIT, holds=holds, calling=calling, new_epoch=new_epoch)

    assert bid(calling=True) > bid(holds=True, new_epoch=True) > bid(holds=True) > bid(new_epoch=True)
    assert bid(new_epoch=True) > bid(holds=True) - track.HOLDER_BONUS == bid()
    assert bid(holds=True, calling=True) == bid(holds=True)
