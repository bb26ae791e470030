"""Rewinding: undoing a server's last few transactions from its own binlogs, so that it can rejoin with no copy."""

from dataclasses import dataclass
from typing import Literal, Protocol, Self

from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet

Obstacle = Literal[
    "purged",
    "unreadable",
    "too_large",
    "ddl",
    "xa",
    "statement_format",
    "partial_rollback",
    "row_image",
    "partial_json",
    "sequence",
    "system_versioned",
    "not_innodb",
    "no_primary_key",
    "column_type",
    "cascade",
    "foreign_key_dropped",
    "triggers_enforced",
    "table_altered",
    "later_change",
    "later_statement",
    "other_channel",
    "gtids_changed",
    "row_changed",
    "rejected",
    "not_undone",
]
_REASONS: dict[Obstacle, str] = {
    "purged": "its binlogs no longer hold all of {gtids}",
    "unreadable": "its binlogs cannot be read: {cause}",
    "too_large": "the transactions are too large to undo: {excess}",
    "ddl": "{gtid} is DDL or an administrative statement ({verb}), which cannot be undone",
    "xa": "{gtid} is an XA transaction",
    "statement_format": "{gtid} was logged as a statement ({verb}), so the old rows are not in the binlog",
    "partial_rollback": "{gtid} was logged with a ROLLBACK in it, so its row events are not what it changed",
    "row_image": "{gtid} logged only some columns of {table}, because binlog_row_image was not FULL",
    "partial_json": "{gtid} logged a partial JSON update of {table}, because of binlog_row_value_options",
    "sequence": "{gtid} changed the sequence {table}",
    "system_versioned": "{gtid} changed {table}, which is system-versioned",
    "not_innodb": "{gtid} changed {table}, whose engine is {engine} and not InnoDB",
    "no_primary_key": "{gtid} changed {table}, which has no primary key",
    "column_type": "{table} has a column whose storage format (binlog type {code}) is too old or too new to be read",
    "cascade": "{gtid} changed {table}, and the foreign key {foreign_key} may have cascaded, which is not logged",
    "foreign_key_dropped": "{gtid} later dropped a constraint, which may have been a foreign key that had cascaded",
    "triggers_enforced": "slave_run_triggers_for_rbr is ENFORCE, so undoing a row would fire triggers",
    "table_altered": "{table} has been altered or dropped since it was changed: {evidence}",
    "later_change": "{gtid}, which is to be kept, later changed the same rows of {table}",
    "later_statement": "{gtid}, which is to be kept, came later, and its binlog events do not say which rows changed",
    "other_channel": "it has another replication channel, {channel}, which relies on its GTID state",
    "gtids_changed": "its GTID state has changed to {gtids} since the rewind was planned",
    "row_changed": "a row of {table} is not as the binlog left it, so something changed it with no binlog entry",
    "rejected": "the old rows of {table} could not be put back: {cause}",
    "not_undone": "it has no record that these transactions were undone",
}


class CannotRewind(Refused):
    """Trying again will not help, and the call has changed no data. `cause` quotes no value of any row."""

    def __init__(self, obstacle: Obstacle, /, **facts: str) -> None:
        super().__init__("cannot_rewind", _REASONS[obstacle].format(**facts))
        self.obstacle = obstacle


@dataclass(frozen=True)
class RewindPlan:
    """What a rewind will do. It can be stored as JSON, and holds no value of any row."""

    # A digest of the transactions' events. Their GTIDs would not do, since a server may use those again.
    id: str
    gtids: str
    # MariaDB: the last GTID that is kept of each stream in `gtids`.
    known: str
    executed_before: str
    executed_after: str
    # Where in the binlogs to begin reading.
    binlog_file: str
    binlog_position: int
    heartbeat_table: str
    transactions: int
    row_changes: int
    tables: tuple[str, ...]
    # Whether they also wrote to pt-heartbeat's table or tillerman's own. Those writes are not undone.
    skips_housekeeping: bool


@dataclass(frozen=True)
class RowComparison:
    """How the rows that a rewind touched compare with the primary's."""

    # behind: the replica did not catch up in time, so ask again.
    verdict: Literal["equal", "different", "behind"]
    # The table in which a row differs.
    table: str = ""
    # Tables that could not be compared, because they have been dropped or have another primary key by now.
    skipped_tables: tuple[str, ...] = ()


class Rewindable(Protocol):
    """The steps of a rewind, in order. Each has a deadline, and is safe to repeat after a crash of either side.

    `ServerError` means that the step may be tried again, and `CannotRewind` that the server needs a rebuild.
    """

    async def plan_rewind(self, gtids: GtidSet, known: GtidSet, heartbeat_table: str) -> RewindPlan:
        """Check that `gtids` can be undone, changing nothing. On MariaDB, `known` says where they begin."""

    async def sign_of_an_answer(self, plan: RewindPlan) -> str:
        """After a crash: what in the binlog shows that a client may have been told OK for these. "" if nothing does."""

    async def undo_transactions(self, plan: RewindPlan) -> None:
        """Put the old rows back in one unlogged transaction, unless that is done. The server forgets its source."""

    async def rewind_gtid_state(self, plan: RewindPlan) -> None:
        """Erase the binlogs and set the GTID state to `plan.executed_after`, unless that is done."""

    async def compare_rewound_rows(self, plan: RewindPlan, primary: Self) -> RowComparison:
        """Compare the rows that were undone with the primary's. This server has to be replicating from it."""

    async def forget_rewind(self) -> None:
        """Drop what the rewind kept on this server. Of the steps above, only the first can follow."""
