"""Which former primary is rewound unasked."""

from dataclasses import replace
from datetime import timedelta

import pytest

from tests.unit.clusters import BOOT, NOW, WALL, A, C, failing, status, storing
from tests.unit.test_healing import returned
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.controls import Hold
from tillerman_controller.model.errant import Errant, ErrantNote, FormerPrimary
from tillerman_controller.model.members import Maintenance
from tillerman_controller.model.operation import AUTOMATIC, Operation
from tillerman_controller.replication.decide import conditions, errant_notes, former_primaries, healing, rewinds
from tillerman_core.observation import SemiSync
from tillerman_core.topology import BinlogReader


def crashed(own=f"{C}:1", former=None, state=None, rejoin="rewind", **found):
    stored = {"former": {"db3": former or FormerPrimary()}} | (state or {})
    return returned(own, stored, rejoin, **{"saved_to": "file"} | found)


def seen(situation, track):
    return replace(situation, snapshot=replace(situation.snapshot, servers=situation.snapshot.servers | {"db3": track}))


def answering(situation, **changes):
    track = situation.snapshot.servers["db3"]
    return seen(situation, replace(track, last=replace(track.last, status=replace(track.last.status, **changes))))


def test_saved_commits_of_a_former_primary_are_undone():
    assert decide(crashed()).rewind.candidate == "db3"


@pytest.mark.parametrize(
    ("boot", "since", "is_read"),
    [(BOOT - 60, WALL, True), (BOOT, WALL, False), (BOOT - 60, WALL - timedelta(seconds=1), False)],
    ids=["restarted", "still the same process", "written to since"],
)
def test_commits_of_a_crashed_primary_are_saved_at_first_sight(boot, since, is_read):
    note = ErrantNote(gtids=f"{C}:1", since=since, changed_at=WALL)
    situation = crashed(former=FormerPrimary(boot=boot), state={"errant_notes": {"db3": note}})
    assert bool(errant_notes.inspections(situation)) == is_read


@pytest.mark.parametrize(
    "situation",
    [
        crashed(saved_to=None),
        crashed(incomplete=True),
        crashed(rejoin="quarantine"),
        crashed(state={"former": {}}),
        crashed(f"{A}:11,{C}:1"),
        crashed(former=FormerPrimary(doubt="it released commits")),
        crashed(f"{C}:1-2", FormerPrimary(fence_begun=True, fenced_with=f"{C}:1")),
        crashed(state={"pause": Hold(by="dba", reason="", until=WALL + timedelta(hours=1))}),
        answering(crashed(), binlog_readers=(BinlogReader("debezium", "10.0.0.9"),)),
    ],
    ids=[
        "not saved",
        "partly purged",
        "not wanted",
        "never the primary",
        "another's commits",
        "in doubt",
        "written after the fence",
        "paused",
        "a consumer reads it",
    ],
)
def test_nothing_is_undone_unasked(situation):
    assert decide(situation).rewind is None


@pytest.mark.parametrize(
    ("undone_there", "effect", "is_rewound"),
    [(f"{A}:11-13", "data", True), (f"{A}:11", "data", False), ("", "data", False), ("", "housekeeping", True)],
)
def test_replica_that_was_ahead_is_rewound_of_what_no_client_knows(undone_there, effect, is_rewound):
    situation = crashed(f"{A}:11-12", FormerPrimary(received_from="db2", undone_there=undone_there), effect=effect)
    assert bool(rewinds.next_rewind(situation)) == is_rewound


def test_replica_that_had_diverged_before_the_failover_gets_no_record():
    before = Errant(quarantined=["db3"])
    after = Errant(quarantined=["db3", "db4"], former={"db1": FormerPrimary(doubt="no proof")})
    assert former_primaries.noting_receivers(before, after, "db1").former == after.former | {
        "db4": FormerPrimary(doubt="no proof", received_from="db1")
    }


@pytest.mark.parametrize(
    ("semi_sync", "is_doubted"),
    [
        (SemiSync(source_on=True, source_lossless=True), False),
        (SemiSync(source_on=True, source_lossless=True, unacknowledged_commits=1), True),
        (SemiSync(), True),
    ],
)
def test_commit_that_was_released_before_the_fence_casts_doubt(semi_sync, is_doubted):
    situation = answering(crashed(former=FormerPrimary(boot=status("db3", "").boot)), semi_sync=semi_sync)
    assert bool(former_primaries.review(situation).state.errant.former["db3"].doubt) == is_doubted


def rewinding(step, since=WALL):
    operation = Operation(
        id="x", cluster="main", kind="rewind", request=AUTOMATIC, old_primary="db1", target="db3", started_at=since
    )
    return operation.in_step(step, since)


@pytest.mark.parametrize("cannot_be_undone", [False, True])
def test_rewind_is_offered_again_unless_the_transactions_cannot_be_undone(cannot_be_undone):
    failed = rewinding("plan").ended("failed", WALL, "a reason", "a_code")
    advice = healing.advice(rewinds.ended(crashed(), failed, True, cannot_be_undone), "db3")
    assert ("`tillerman rewind" in advice, "`tillerman rebuild" in advice) == (not cannot_be_undone, True)


def test_each_consumer_of_the_failed_primary_is_paged_for():
    situation = crashed(former=FormerPrimary(consumers=["debezium@10.0.0.9"]))
    [page] = rewinds.page_for_consumers(situation, rewinding("compare"), f"{C}:1")
    assert (page.severity, "debezium@10.0.0.9" in page.message, f"{C}:1" in page.message) == ("page", True, True)


@pytest.mark.parametrize(
    ("step", "down_for", "alerts"), [("restart", 25, True), ("restart", 5, False), ("copy", 25, False)]
)
def test_work_that_waits_for_a_server_to_be_started_raises_an_alert(step, down_for, alerts):
    situation = storing(crashed(), rebuilds={"db3": rewinding(step, WALL - timedelta(minutes=1))})
    situation = seen(situation, replace(failing(situation.snapshot.servers["db3"]), failing_since=NOW - down_for))
    assert ("rebuild_waits" in [event.kind for event in conditions.of(situation)]) == alerts


@pytest.mark.parametrize(
    ("quarantined_for", "primary_in_sight_for", "is_paged"),
    [(15, None, False), (15, 1, False), (15, 15, True), (61, None, True), (61, 1, True)],
)
def test_page_waits_while_the_rewind_has_had_no_chance(quarantined_for, primary_in_sight_for, is_paged):
    situation, long_ago = crashed(), WALL - timedelta(seconds=quarantined_for)
    note = replace(situation.state.errant.notes["db3"], since=long_ago, changed_at=long_ago)
    situation = storing(situation, errant_notes={"db3": note}, opened_at=long_ago)
    track = situation.primary_track
    track = replace(track, watched_since=NOW - primary_in_sight_for) if primary_in_sight_for else failing(track)
    snapshot = replace(situation.snapshot, servers=situation.snapshot.servers | {"db1": track})
    assert ("quarantined" in [event.kind for event in conditions.of(replace(situation, snapshot=snapshot))]) == is_paged


@pytest.mark.parametrize("phase", ["away", "returning"])
@pytest.mark.parametrize("doubt", ["", "it released commits"])
def test_long_maintenance_of_a_former_primary_pages_only_if_no_rewind_will_follow(phase, doubt):
    situation, long_ago = crashed(former=FormerPrimary(doubt=doubt)), WALL - timedelta(hours=1)
    note = replace(situation.state.errant.notes["db3"], since=long_ago, changed_at=long_ago)
    maintenance = Maintenance(by="dba", reason="", until=WALL, phase=phase)
    situation = storing(situation, errant_notes={"db3": note}, opened_at=long_ago, maintenance={"db3": maintenance})
    assert ("quarantined" in [event.kind for event in conditions.of(situation)]) == bool(doubt)


@pytest.mark.parametrize(("fenced_with", "is_growing"), [(None, False), (f"{C}:1-2", False), (f"{C}:1", True)])
def test_commits_that_end_with_the_fence_are_no_sign_of_a_writer(fenced_with, is_growing):
    situation = crashed(former=FormerPrimary(boot=BOOT, fence_begun=True, fenced_with=fenced_with))
    note = replace(situation.state.errant.notes["db3"], since=WALL - timedelta(seconds=1))
    situation = errant_notes.review(storing(situation, errant={"db3": f"{C}:1-2"}, errant_notes={"db3": note}))
    assert errant_notes.is_growing(situation, "db3") == is_growing
