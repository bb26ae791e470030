"""Whether the binlog of a crashed primary shows that its last commits may have been answered with OK."""

import contextlib
import struct
from dataclasses import dataclass, field

from tillerman_core.gtid import GtidSet
from tillerman_core.rewind import RewindPlan
from tillerman_mysql import binlog_events
from tillerman_mysql.binlog_events import Event
from tillerman_mysql.dialect import AnotherSession
from tillerman_mysql.rewind import dump, events
from tillerman_mysql.rewind.reading import Selection

_STOP, _HAS_COMMIT_ID = 3, 2
# While one of MariaDB's commit groups waits for its acknowledgement, only the next can get into the binlog.
_MOST_WAITING_GROUPS = 2


@dataclass
class _Commits:
    # MySQL logs the connection of each transaction, and MariaDB its commit group.
    connections: list[int] = field(default_factory=list)
    groups: set[object] = field(default_factory=set)

    def begin_on_mariadb(self, gtid: Event) -> None:
        # A transaction that committed alone has no group id, and its own number stands in.
        self.groups.add(gtid.body[13:21] if gtid.body[12] & _HAS_COMMIT_ID else (gtid.body[:8],))

    def sign_of_an_answer(self) -> str:
        if len(set(self.connections)) < len(self.connections):
            return "one connection made several of them, so it was told OK"
        if len(self.groups) > _MOST_WAITING_GROUPS:
            return f"they were committed in {len(self.groups)} groups, and only the last two can have been waiting"
        return ""


async def sign_of_an_answer(another_session: AnotherSession, plan: RewindPlan) -> str:
    """Return the sign, or "" if the crash ended the binlog just after them, and they could all have been waiting."""
    selection = Selection(*map(GtidSet.parse, (plan.gtids, plan.known, plan.executed_before)))
    is_mariadb, start = selection.gtids.flavor == "mariadb", dump.Position(plan.binlog_file, plan.binlog_position)
    commits, count, checksums, is_begun = _Commits(), 0, False, False
    async with contextlib.aclosing(dump.events_from(another_session, start)) as stream:
        async for raw in stream:
            kind = binlog_events.kind_of(raw)
            if kind == binlog_events.FORMAT_DESCRIPTION and count:
                return commits.sign_of_an_answer() if count >= plan.transactions else "some came after its restart"
            if kind == binlog_events.FORMAT_DESCRIPTION:
                checksums = binlog_events.has_checksums(raw)
            elif kind == _STOP and count:
                return "it was shut down while they may have been waiting, and did not crash"
            # The rotation that the server makes up for a reader has no time.
            elif kind == binlog_events.ROTATE and count and binlog_events.decode(raw, checksums).time:
                return "it went on to its next binlog after them"
            elif kind in binlog_events.BEGINS_TRANSACTION:
                count += (is_begun := selection.holds(*binlog_events.gtid_of(raw)))
                if is_begun and is_mariadb:
                    commits.begin_on_mariadb(binlog_events.decode(raw, checksums))
            elif is_begun and not is_mariadb:
                is_begun, first = False, next(events.uncompressed(binlog_events.decode(raw, checksums)))
                commits.connections += struct.unpack_from("<I", first.body) if first.kind == events.QUERY else ()
    return "they are in the binlog that it is still writing, so no crash came after them"
