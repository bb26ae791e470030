"""The lab's timings of what people wait for."""

import pytest

from tillerman_controller.store.interface import KEPT_EVENTS
from tillerman_lab import access, waits


@pytest.mark.whole_matrix
def test_every_wait_is_timed(make_lab, database):
    lab = make_lab(database, timing="steady", rejoin="quarantine")
    lines = list(waits.measure(lab, clusters=3, runs=1, megabytes=2))
    assert sum(line.startswith("  store import") for line in lines) == 3
    assert lines[-1].startswith("  errant show lab db3: a median of")
    assert access.get(lab, "/v1/events?limit=1")["events"][0]["id"] > KEPT_EVENTS
