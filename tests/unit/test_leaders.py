from collections import Counter
from dataclasses import replace
from datetime import timedelta

import pytest

from tests.unit.clusters import WALL, cluster
from tillerman_controller.model.leaders import (
    HAND_OVER_AFTER,
    Member,
    Standing,
    first_choice,
    should_hand_over,
    should_stand,
)
from tillerman_controller.model.snapshot import Controllers
from tillerman_controller.rules import controllers

CLUSTERS = [f"shop{number}" for number in range(120)]
MEMBERS = {name: Member(f"http://{name}", CLUSTERS, 0) for name in "abc"}
CHOICE = first_choice(Standing("a", MEMBERS), "shop0")
OTHER = min(MEMBERS.keys() - {CHOICE})


def test_clusters_spread_and_only_a_lost_controllers_share_moves():
    before = {name: first_choice(Standing("a", MEMBERS), name) for name in CLUSTERS}
    after = {name: first_choice(Standing("a", {key: MEMBERS[key] for key in "ab"}), name) for name in CLUSTERS}
    assert min(Counter(before.values()).values()) >= 30
    assert {before[name] for name in CLUSTERS if before[name] != after[name]} == {"c"}


def test_controller_that_lacks_a_cluster_is_never_chosen_for_it():
    assert first_choice(Standing("a", MEMBERS | {CHOICE: Member(f"http://{CHOICE}", [], 0)}), "shop0") != CHOICE


@pytest.mark.parametrize(
    ("me", "leader", "vacant_for", "stands"),
    [
        (CHOICE, None, 0, True),
        (OTHER, None, 0.5, False),
        (OTHER, None, 1, True),
        (CHOICE, OTHER, 9, False),
        (None, None, 9, False),
    ],
)
def test_who_stands(me, leader, vacant_for, stands):
    assert should_stand(Standing(me, MEMBERS, {"shop0": leader} if leader else {}), "shop0", vacant_for) == stands


@pytest.mark.parametrize(
    ("me", "now", "hands_over"), [(OTHER, HAND_OVER_AFTER, True), (OTHER, 5, False), (CHOICE, 999, False)]
)
def test_cluster_goes_back_only_to_a_controller_that_has_stayed(me, now, hands_over):
    assert should_hand_over(Standing(me, MEMBERS), "shop0", now, 0) == hands_over


def controllers_after(*moments):
    """Each moment is the seconds since the first, and the controllers that run. Returns the alerts of the last."""
    state = cluster().state
    for seconds, running in moments:
        situation = cluster(snapshot={"controllers": Controllers(frozenset(running))}).with_state(state)
        later = replace(situation.snapshot, wall=WALL + timedelta(seconds=seconds))
        situation = controllers.review(replace(situation, snapshot=later))
        state = situation.state
    return [event.condition for event in controllers.conditions(situation)]


def test_controller_that_stays_away_is_missed_until_it_returns_is_replaced_or_is_long_gone():
    died = [(0, "abc"), (1, "ab")]
    assert controllers_after(*died, (30, "ab")) == []
    assert controllers_after(*died, (70, "ab")) == ["controller_down:c"]
    for end in [(71, "abc"), (71, "abd"), (71, ""), (90_000, "ab")]:
        assert controllers_after(*died, (70, "ab"), end) == []
