"""An answer about many clusters leaves the event loop free for a failover."""

import asyncio
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.unit.clusters import cluster
from tillerman_controller.api import metrics, overview, pacing, views
from tillerman_controller.operations.cluster import Cluster, Dependencies
from tillerman_core.settings.values import AlertSettings
from tillerman_service.chat import Chat

NAMES = ["one", "two", "three"]


def led(name):
    situation = replace(cluster(), name=name)
    made = Cluster(name, situation.settings, situation.topology, Dependencies(None, None, None, Path()))
    made.situation = lambda: situation
    return made


async def find_leader(name):
    return led(name)


LEADERSHIP = SimpleNamespace(
    alarm=SimpleNamespace(cause=lambda *_: None),
    chat=Chat(AlertSettings()),
    led=NAMES,
    news=SimpleNamespace(counts=Counter()),
)


def list_clusters():
    context = SimpleNamespace(leadership=LEADERSHIP, find_leader=find_leader)
    return overview.documents(context, SimpleNamespace(headers={}), NAMES)


def scrape():
    return metrics.scrape([led(name) for name in NAMES], LEADERSHIP)


@pytest.mark.parametrize("ask", [list_clusters, scrape])
@pytest.mark.parametrize(
    ("turn", "expected"), [(0, ["one", "other work", "two", "other work", "three"]), (float("inf"), NAMES)]
)
async def test_other_work_runs_after_each_turn_and_no_sooner(ask, turn, expected, monkeypatch):
    order, describe = [], views.describe_cluster

    def noting(situation, *rest):
        order.append(situation.name)
        asyncio.get_running_loop().call_soon(order.append, "other work")
        return describe(situation, *rest)

    monkeypatch.setattr(views, "describe_cluster", noting)
    monkeypatch.setattr(pacing, "TURN", turn)
    await ask()
    assert order[: len(expected)] == expected
