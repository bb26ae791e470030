import pytest

from tests.unit.clusters import NOW, WALL, A, bereaved, cluster, failing, orphan, primary, replica
from tillerman_controller.model.operation import Operation, Request
from tillerman_controller.model.snapshot import AgentContact, Sample
from tillerman_controller.replication.decide.death import evidence_of_death, source_may_be_silent
from tillerman_core.observation import ServerError
from tillerman_core.route import ClusterReport, Report

SILENT = failing(primary(), "silent")


def quiet(seconds, **source):
    return [replica(name, quiet=seconds, **source) for name in ("db2", "db3")]


def agent_saw_a_beat(ago):
    report = Report(proxy_healthy=True, holds_vip=True, clusters={"main": ClusterReport(heartbeat_age=ago)})
    return {"agents": {"proxy1": AgentContact(report, NOW)}}


DEAD = {
    "it refuses, and every receiver has lost it": bereaved(),
    "an unreachable replica has no say": bereaved(db3=failing(replica("db3"))),
    "receivers say Yes but hear nothing": cluster(SILENT, *quiet(1.1)),
    "the agents lost its heartbeat too": cluster(SILENT, *quiet(1.1), snapshot=agent_saw_a_beat(1.2)),
    "the beats show that it fell silent just before a poll": cluster(
        SILENT, *quiet(0.95), snapshot=agent_saw_a_beat(1.03)
    ),
    "it has refused since its last beat": cluster(
        primary().failed(NOW - 0.05, ServerError("refused", ""), NOW - 0.05), *quiet(9), snapshot=agent_saw_a_beat(0.1)
    ),
    "its port takes connections and closes them": cluster(failing(primary(), "closed"), *quiet(1.1)),
    "it restarted without what a replica outside the set received": cluster(
        primary(f"{A}:1-9", read_only=True, boot=8), settings={"durability": "async"}, ackers={}
    ),
    "it restarted without what a replica received": cluster(primary(f"{A}:1-9", read_only=True, boot=8)),
}
ALIVE = {
    "healthy": cluster(),
    "one receiver is still connected": bereaved(db3=replica("db3")),
    "only the controller is cut off": cluster(SILENT),
    "not quiet for long enough": cluster(SILENT, *quiet(0.9)),
    "the beats ended long before the silence began": cluster(SILENT, *quiet(0.95), snapshot=agent_saw_a_beat(9)),
    "one replica still hears it": cluster(SILENT, replica("db2", quiet=5)),
    "heartbeats too rare to prove anything": cluster(SILENT, *quiet(9, heartbeat_period=30)),
    "the receivers were stopped by hand": cluster(SILENT, *quiet(9, receiver="stopped")),
    "an agent sees its heartbeat": cluster(SILENT, *quiet(9), snapshot=agent_saw_a_beat(0.1)),
    "it refuses only the controller": cluster(failing(primary()), *quiet(9), snapshot=agent_saw_a_beat(0.1)),
    "too many connections": cluster(failing(primary(), "error"), orphan("db2", quiet=9), orphan("db3", quiet=9)),
    "a wrong password": cluster(failing(primary(), "denied"), orphan("db2", quiet=9), orphan("db3", quiet=9)),
    "the controller reaches nobody": cluster(SILENT, *(failing(one, "silent") for one in quiet(9))),
    "it restarted with everything": cluster(primary(read_only=True, boot=8)),
}


@pytest.mark.parametrize("name", DEAD)
def test_dead(name):
    assert "db1" in evidence_of_death(DEAD[name])


@pytest.mark.parametrize("name", ALIVE)
def test_alive(name):
    assert evidence_of_death(ALIVE[name]) is None


@pytest.mark.parametrize(("pause", "quiet_since"), [(0.1, NOW - 5.01), (3, NOW + 3)])
def test_quiet_counts_only_while_the_controller_was_listening(pause, quiet_since):
    before = replica("db2", quiet=5)
    after = before.answered(Sample(NOW + pause, NOW + pause, before.status), longest_gap=0.5)
    assert after.quiet_since == pytest.approx(quiet_since)


@pytest.mark.parametrize(
    ("kind", "db2", "may_be"),
    [
        ("failover", replica("db2"), True),
        ("failover", orphan("db2"), False),
        ("switchover", replica("db2"), False),
        ("switchover", replica("db2", quiet=0.6), True),
    ],
)
def test_receiver_is_stopped_with_care_unless_its_source_is_gone_or_heard(kind, db2, may_be):
    running = Operation(id="1", cluster="main", kind=kind, request=Request(by="a"), old_primary="db1", started_at=WALL)
    assert source_may_be_silent(cluster(db2=db2, operation=running), "db2") == may_be
