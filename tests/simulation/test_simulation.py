import pytest

from tests.simulation.__main__ import failures
from tests.simulation.run import simulate
from tillerman_agent import cluster as agent
from tillerman_controller.act import steps
from tillerman_controller.decide import errant, protection
from tillerman_controller.decide.snapshot import Barrier
from tillerman_core.gtid import EMPTY

SEEDS = range(1000)


@pytest.mark.timeout(1200)
def test_no_seed_breaks_a_promise():
    assert list(failures(SEEDS)) == [], "replay one with `python -m tests.simulation --replay SEED`"


def test_a_seed_replays_the_same_story():
    assert simulate(7)[1] == simulate(7)[1] != simulate(8)[1]


async def leave_receivers_running(cluster, names):
    return {name: await cluster.databases[name].status() for name in names}


def barrier_that_everyone_has(s):
    return Barrier(s.state.barrier_round, s.state.epoch, 0, EMPTY)


TAKEN_OUT = {
    "revocation": ("lost", [(steps, "_stop_receivers", leave_receivers_running)]),
    "barriers": ("lost", [(protection, "current_barrier", barrier_that_everyone_has)]),
    "the errant check": (
        "errant",
        [(errant, f"against_{state}_primary", lambda *_: EMPTY) for state in ("live", "dead")],
    ),
    "the epoch check": ("route", [(agent, "is_older", lambda *_: False)]),
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("safeguard", TAKEN_OUT)
def test_it_fails_without(safeguard, monkeypatch):
    promise, patches = TAKEN_OUT[safeguard]
    for patch in patches:
        monkeypatch.setattr(*patch)
    assert any(getattr(simulate(seed)[0], "promise", None) == promise for seed in SEEDS)
