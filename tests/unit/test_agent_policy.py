import itertools
from datetime import datetime, timedelta

import pytest

from tests.unit.clusters import A, cluster, gtids
from tillerman_agent.policy import lag, troubles
from tillerman_agent.policy.fitness import Claim, Condition, next_claim
from tillerman_agent.policy.readers import TRIAL_BACKSTOP, Choice, Evidence, choose, past_their_grace
from tillerman_core.fitness import Fitness
from tillerman_core.observation import HeartbeatReading, ServerError
from tillerman_core.proxy import LagReading, LiveRouting
from tillerman_keepalived import track

ROUTE = cluster().state.route
# Nothing like the agent's clock.
BEAT = datetime(1999, 12, 31, 23, 59, 59)


def contact(behind, advanced_at=100.0, reported_lag=None):
    beats = {1: BEAT - timedelta(seconds=behind), 9: BEAT + timedelta(days=1)}
    return lag.ServerReading(HeartbeatReading(False, beats, reported_lag), advanced_at={1: advanced_at})


def test_lag_is_the_difference_of_the_primarys_own_row():
    contacts = {"db1": contact(0), "db2": contact(2.5), "db3": lag.ServerReading()}
    assert lag.measure(ROUTE, "db1", contacts, now=100.1) == {"db1": 0, "db2": 2.5, "db3": None}


def test_stale_heartbeat_falls_back_on_the_replicas_figure():
    contacts = {"db1": contact(0, advanced_at=90), "db2": contact(0, reported_lag=7)}
    assert lag.measure(ROUTE, "db1", contacts, now=100)["db2"] == 7


def test_first_reading_shows_no_advance():
    first = lag.ServerReading().after(HeartbeatReading(True, {1: BEAT}), now=1)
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
    choice, routings, seen = Choice(), [], lag.ServerReading()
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


class Watch:
    """An agent that reads db1, db2 and db3 five times a second. max_lag is 1 s, and the grace 5 s."""

    def __init__(self, flavor="mysql"):
        self.flavor, self.now, self.primary, self.choice = flavor, 100.0, "db1", Choice()
        self.seen = {name: lag.ServerReading() for name in ROUTE.servers}
        self.beats = {name: {} for name in ROUTE.servers}
        self.applied = dict.fromkeys(ROUTE.servers, 1)

    def run(self, seconds, following=("db2", "db3"), beating=True, writing=True, waits="", clock=0):
        for _ in range(round(seconds * 5)):
            self.now += 0.2
            self.applied[self.primary] += writing or beating
            if beating:
                self.beats[self.primary][int(self.primary[-1])] = BEAT + timedelta(seconds=self.now + clock)
            for name in following:
                self.beats[name], self.applied[name] = dict(self.beats[self.primary]), self.applied[self.primary]
            self._read(waits)
        return self

    def _read(self, waits):
        route = ROUTE.model_copy(update={"readers": {name: 1 for name in ROUTE.servers if name != self.primary}})
        late = lag.is_late(route, lag.heartbeat_age(route, self.primary, self.seen, self.now))
        for name, number in self.applied.items():
            position = gtids(f"{A}:1-{number}" if self.flavor == "mysql" else f"0-1-{number}")
            # Like a real one, a replica that hears nothing reports no lag.
            asked = {"reported_lag": 0, "gtids": position, "commits_wait_under": waits} if late else {}
            reading = HeartbeatReading(name == self.primary, dict(self.beats[name]), **asked)
            self.seen[name] = self.seen[name].after(reading, self.now)
        self.seen = lag.with_progress(route, self.primary, self.seen)
        self.lags = lag.measure(route, self.primary, self.seen, self.now)
        stale = lag.is_stale(route, lag.heartbeat_age(route, self.primary, self.seen, self.now))
        shows = self.seen[self.primary].shows_its_gtids
        evidence = Evidence(
            self.now, self.primary, self.lags, stale, self.now < 101, LiveRouting(), primary_shows_gtids=shows
        )
        self.choice = choose(route, evidence, self.choice)
        self.serving = [name for name, one in self.choice.routing.readers["default"].items() if not one.draining]
        self.closed = past_their_grace(route, self.choice, self.now)["default"]


@pytest.mark.parametrize("flavor", ["mysql", "mariadb"])
@pytest.mark.parametrize("writing", [True, False])
def test_stopped_heartbeat_alone_drains_nobody_even_for_a_moment(flavor, writing):
    watch = Watch(flavor).run(3)
    for _ in range(30):
        assert watch.run(0.2, beating=False, writing=writing).serving == ["db2", "db3"]


@pytest.mark.parametrize("flavor", ["mysql", "mariadb"])
@pytest.mark.parametrize("heartbeat_stopped_before", [0, 5])
def test_replica_that_hears_nothing_leaves_without_a_heartbeat_and_returns(flavor, heartbeat_stopped_before):
    watch = Watch(flavor).run(3).run(heartbeat_stopped_before, beating=False)
    assert watch.run(1.4, ["db2"], beating=False).serving == ["db2"]
    assert watch.run(100, ["db2"], beating=False).lags == pytest.approx({"db1": 0, "db2": 0, "db3": 101.4})
    assert len(watch.seen["db1"].positions) <= lag.POSITIONS_KEPT
    assert watch.run(0.2, beating=False).serving == ["db2", "db3"]


def test_agent_that_starts_without_a_heartbeat_keeps_only_the_replica_that_shows_progress():
    watch = Watch().run(2, ["db2"], beating=False)
    assert (watch.serving, watch.lags["db3"]) == (["db2"], None)


def test_commits_that_wait_for_an_acknowledgement_make_no_replica_late():
    watch = Watch("mariadb").run(3).run(0.2, [], beating=False)
    assert watch.run(9, [], beating=False, writing=False, waits="the switch").serving == ["db2", "db3"]


def test_lag_is_not_counted_from_a_servers_earlier_term_as_primary():
    watch = Watch().run(3)
    watch.primary = "db2"
    watch.run(180, ["db1", "db3"]).run(1, ["db1"])
    watch.primary = "db1"
    assert watch.run(5, ["db2"]).lags == pytest.approx({"db1": 0, "db2": 0, "db3": 6})


@pytest.mark.parametrize("step", [-3600, 3600])
def test_step_of_the_primarys_clock_neither_hides_lag_nor_invents_it(step):
    assert Watch().run(3).run(4, ["db2"], clock=step).lags == pytest.approx({"db1": 0, "db2": 0, "db3": 4})


def test_replica_that_is_restored_from_a_backup_is_as_late_as_the_backup():
    watch = Watch().run(3)
    backup = dict(watch.beats["db3"])
    watch.run(100).beats["db3"] = backup
    assert watch.run(0.2, ["db2"]).lags["db3"] == pytest.approx(100.2)


def test_sessions_on_a_drained_reader_get_the_grace_anew_each_time():
    watch = Watch().run(3).run(5, ["db2"])
    assert (watch.serving, watch.closed) == (["db2"], set())
    assert watch.run(0.2).run(5, ["db2"]).closed == set()
    assert watch.run(1.6, ["db2"]).closed == {"db3"}


@pytest.mark.parametrize(
    ("weight", "seconds", "parked", "closed"),
    [(1, 0, False, False), (1, 0, True, False), (1, 9, True, True), (0, 0, False, True), (None, 0, True, True)],
)
def test_whose_sessions_are_closed(weight, seconds, parked, closed):
    route = ROUTE.model_copy(update={"readers": {"db2": 1} | ({} if weight is None else {"db3": weight})})
    live = LiveRouting(parked={"default": frozenset({"db1", "db3"} if parked else ())})
    choice = choose(route, Evidence(100, "db1", {"db2": 0, "db3": seconds}, False, False, live), Choice())
    assert past_their_grace(route, choice, 105) == {"default": {"db3"} if closed else set()}


@pytest.mark.parametrize(
    ("kinds", "is_told"),
    [("error", False), ("error error error", True), ("error refused error", False), ("denied denied", False)],
)
def test_server_turns_clients_away_once_it_has_refused_two_logins_in_a_row(kinds, is_told):
    seen = contact(0)
    for kind in kinds.split():
        seen = seen.after_login(ServerError(kind, "no"), 100.0).after(seen.reading, 100.1)
    assert (seen.refusal, seen.after_login(None, 101.0).refusal) == ("no" * is_told, "")
