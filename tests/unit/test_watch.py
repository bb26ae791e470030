from dataclasses import replace
from unittest.mock import AsyncMock, create_autospec

import pytest

from tests.unit.clusters import replica
from tillerman_core.observation import DiskSyncs
from tillerman_mysql.disk import SyncTime
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.watch import Watch


async def test_replication_thread_that_is_listed_late_still_marks_the_relay_log():
    session, watch = create_autospec(Mariadb, instance=True), Watch(timeout=60)
    session.connection = AsyncMock(is_outdated=False)
    session.status.return_value = replace(replica("db2").status, flavor="mariadb")
    session.has_gained_semi_sync.return_value = False
    session.replication_threads.side_effect = [frozenset({"applier"}), frozenset({"applier", "receiver"})]
    looks = [await watch.look(session) for _ in range(3)]
    assert looks[-1].source.relay_log_marks == {"applier", "receiver"}


@pytest.mark.parametrize(
    ("syncs_a_look", "pending", "seconds"),
    [(5, [2] * 6, 0.1), (250, [1] * 6, 0.001), (1, [0, 0, 0, 0, 0, 3], 0), (1, [0, 0, 1, 0, 0, 0], 0), (5, [2] * 2, 0)],
)
def test_disk_is_slow_only_if_it_was_so_at_most_of_the_last_commits(syncs_a_look, pending, seconds):
    sync_time = SyncTime()
    for look, count in enumerate(pending):
        sync_time.note_commit(DiskSyncs(look * syncs_a_look, count), look / 4)
    assert sync_time.seconds == pytest.approx(seconds)
