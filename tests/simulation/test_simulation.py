from dataclasses import replace

import pytest

from tests.simulation.__main__ import failures
from tests.simulation.run import simulate, until, what_is_not_whole
from tillerman_agent import cluster as agent
from tillerman_controller.model.snapshot import Barrier
from tillerman_controller.replication.act import steps
from tillerman_controller.replication.decide import barriers, errant
from tillerman_controller.replication.topology import Replication
from tillerman_controller.store import elections
from tillerman_core.gtid import EMPTY
from tillerman_mysql.sessions import Sessions

SEEDS, DEPOSING_SEEDS = range(800), range(-200, 0)
# Each of these has shown a fault that the others miss.
RARE_SEEDS = [114, 127, 227, 511, 868, 938, 1197, 1227, 1358, 1532, 6580, 9697, 17743]
# Where a search for a fault is likely to end. They only save time.
LIKELY_SEEDS = {
    "revocation": [14],
    "barriers": [181],
    "the errant check": [20],
    "a true forecast": [10],
    "the lease's check": [-153],
    "ousting its connections": [-189],
}


def breaks(promise, safeguard, seeds):
    in_order = [*LIKELY_SEEDS.get(safeguard, ()), *seeds]
    return any(getattr(simulate(seed)[0], "promise", None) == promise for seed in in_order)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("every", [4, pytest.param(1, marks=pytest.mark.soak)], ids=["a quarter", "all"])
def test_no_seed_breaks_a_promise(every):
    assert list(failures([*SEEDS[::every], *DEPOSING_SEEDS[::every], *RARE_SEEDS])) == [], (
        "replay one with `python -m tests.simulation --replay SEED`"
    )


def test_a_seed_replays_the_same_story():
    assert simulate(7)[1] == simulate(7)[1] != simulate(8)[1]


@pytest.mark.parametrize("seed", range(10))
def test_write_of_a_hook_that_takes_no_time_is_found_errant(seed):
    async def play(world):
        async def hook(_arguments, variables, *_):
            candidate = world.servers[variables["TILLERMAN_NEW_PRIMARY"]]
            world.planted.append((candidate, candidate.commit("app", row=next(world.rows))))

        world.settings, world.run_command = world.settings.model_copy(update={"before_promotion": ["hook"]}), hook
        world.start_controller()
        await until(world, lambda: what_is_not_whole(world))
        world.primary.crash()
        await until(world, lambda: not (world.planted and world.planted[0][0].name in world.stored.errant.sets))

    assert simulate(seed, play)[0] is None


async def leave_receivers_running(run, names):
    return {name: await run.cluster.databases[name].status() for name in names}


def barrier_that_everyone_has(s):
    return Barrier(s.state.protection.barrier_round, s.state.epoch, 0, EMPTY)


TAKEN_OUT = {
    "revocation": ("lost", [(steps, "stop_receivers", leave_receivers_running)]),
    "barriers": ("lost", [(barriers, "current_barrier", barrier_that_everyone_has)]),
    "the errant check": (
        "errant",
        [(errant, f"against_{state}_primary", lambda *_: EMPTY) for state in ("live", "dead")],
    ),
    "a true forecast": ("ready", [(Replication, "forecast", lambda _, s, so_far: replace(so_far, candidate="db2"))]),
    "the epoch check": ("route", [(agent, "is_older", lambda *_: False)]),
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("safeguard", TAKEN_OUT)
def test_it_fails_without(safeguard, monkeypatch):
    promise, patches = TAKEN_OUT[safeguard]
    for patch in patches:
        monkeypatch.setattr(*patch)
    assert breaks(promise, safeguard, SEEDS)


async def oust_nobody(*_):
    pass


AGAINST_A_FORMER_LEADER = {
    "the lease's check": (elections._Term, "check", lambda _: None),
    "ousting its connections": (Sessions, "_oust_others", oust_nobody),
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("safeguard", AGAINST_A_FORMER_LEADER)
def test_former_leader_changes_a_server_without(safeguard, monkeypatch):
    monkeypatch.setattr(*AGAINST_A_FORMER_LEADER[safeguard])
    assert breaks("deposed", safeguard, DEPOSING_SEEDS)
