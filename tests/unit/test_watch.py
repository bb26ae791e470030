from dataclasses import replace
from unittest.mock import AsyncMock, create_autospec

from tests.unit.clusters import replica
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
