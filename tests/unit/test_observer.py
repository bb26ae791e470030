"""When the servers are looked at, under virtual time."""

import asyncio
from itertools import pairwise

import async_solipsism
import pytest

from tests.unit.clusters import cluster, primary, replica
from tillerman_controller.observe.pace import FailureElsewhere
from tillerman_controller.observe.servers import Observer
from tillerman_service.tasks import first_of, now


def looks_during(story, status=None, each_takes=0):
    failure_elsewhere, looks = FailureElsewhere(), []

    class Server:
        async def status(self):
            looks.append(round(now(), 3))
            await asyncio.sleep(each_takes)
            return status or primary().status

        async def idle(self):
            await asyncio.Event().wait()

    async def both():
        settings = cluster(settings={"timing": "steady"}).settings
        observer = Observer(settings, {"db1": Server()}, lambda: None, "main", failure_elsewhere)
        observer.take_in_members()
        await first_of(observer.run(), story(observer, failure_elsewhere))

    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        runner.run(both())
    return looks


def test_calm_cluster_leaves_out_one_look_at_a_time_and_never_two():
    async def another_cluster_fails_again_and_again(observer, failure_elsewhere):
        await asyncio.sleep(5)
        for _ in range(100):
            failure_elsewhere.note()
            await asyncio.sleep(0.1)

    looks = looks_during(another_cluster_fails_again_and_again)
    assert {round(later - earlier, 3) for earlier, later in pairwise(looks[1:])} == {1, 2}


def test_promotion_gets_the_looks_that_it_asks_for_and_the_others_follow_it():
    async def promotion(observer, failure_elsewhere):
        await asyncio.sleep(2)
        observer.put_off_routine_looks(0.15)
        observer.look_often(1)
        await asyncio.sleep(0.05)
        observer.look_again("db1")
        await asyncio.sleep(0.15)

    assert [at for at in looks_during(promotion) if at >= 2] == [2.05, 2.15, 2.17, 2.19]


@pytest.mark.parametrize(("each_takes", "resumes_at"), [(0.005, 2.15), (0.02, 2.45), (0.2, 2.75)])
def test_slow_looks_stand_back_for_longer(each_takes, resumes_at):
    async def promotion(observer, failure_elsewhere):
        await asyncio.sleep(2)
        observer.put_off_routine_looks(0.15)
        observer.look_often(1)
        observer.look_again("db1")
        await asyncio.sleep(1)

    assert next(at for at in looks_during(promotion, each_takes=each_takes) if at > 2) == resumes_at


@pytest.mark.parametrize(("each_takes", "rest"), [(0.005, 0.02), (0.015, 0.045), (0.2, 0.1)])
def test_server_that_is_slow_to_answer_rests_longer_between_hurried_looks(each_takes, rest):
    async def hurry(observer, failure_elsewhere):
        observer.look_often(2)
        await asyncio.sleep(1)

    looks = looks_during(hurry, each_takes=each_takes)
    assert {round(later - earlier - each_takes, 3) for earlier, later in pairwise(looks[1:])} == {rest}


def test_quiet_replica_is_asked_as_soon_as_its_answer_could_prove_a_silence():
    async def nothing_arrives(observer, failure_elsewhere):
        await asyncio.sleep(7)

    assert 5.001 in looks_during(nothing_arrives, replica("db2").status)


def test_server_that_is_being_timed_leaves_out_no_look():
    async def another_cluster_fails_again_and_again(observer, failure_elsewhere):
        await asyncio.sleep(7)
        for _ in range(100):
            failure_elsewhere.note()
            await asyncio.sleep(0.1)
        assert observer.tracks["db1"].quiet_since == pytest.approx(0.6)

    # With a look left out, this replica's answers would be too far apart to prove that it has heard nothing.
    looks = looks_during(another_cluster_fails_again_and_again, replica("db2").status, each_takes=0.6)
    assert {round(later - earlier, 3) for earlier, later in pairwise(looks) if earlier > 7} == {1.6}
