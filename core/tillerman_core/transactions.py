"""Transactions as read from a binlog, and what kind of change they made."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from tillerman_core.gtid import EMPTY, GtidSet

# housekeeping: only pt-heartbeat's table, or tillerman's own.
Effect = Literal["no_data", "housekeeping", "data"]
WORST_LAST: tuple[Effect, ...] = ("no_data", "housekeeping", "data")
OWN_TABLES = ("tillerman.journal", "tillerman.barrier")
LONGEST_STATEMENT = 500

_CHANGES_NO_DATA = re.compile(
    # The last is what MariaDB logs when a session ends.
    r"\s*(FLUSH|(ANALYZE|OPTIMIZE)\s+TABLES?|DROP (/\*!40005 )?TEMPORARY (\*/ )?TABLE)\s",
    re.IGNORECASE,
)
_SECRET_FOLLOWS = re.compile(r"IDENTIFIED|PASSWORD|PASSWD|SECRET|CONNECTION\s*=|_ENCRYPT", re.IGNORECASE)


@dataclass(frozen=True)
class Transaction:
    gtid: str
    time: datetime
    tables: tuple[str, ...]
    # As far as they were logged, and safe to show.
    statements: tuple[str, ...]
    effect: Effect


@dataclass(frozen=True)
class Extract:
    """What a server's binlogs say about a set of transactions."""

    # The first transactions, of `count` in all.
    transactions: tuple[Transaction, ...] = ()
    count: int = 0
    # The worst of all of them. What cannot be read counts as a change of data.
    effect: Effect = "no_data"
    # The part of the set that is not, or not wholly, in the binlogs.
    gone: GtidSet = EMPTY


def effect_of(tables: list[str], statements: list[str], heartbeat_table: str) -> Effect:
    """Classify a transaction by the `tables` with row events and the `statements` logged in place of rows."""
    if not all(map(_CHANGES_NO_DATA.match, statements)) or set(tables) - {heartbeat_table, *OWN_TABLES}:
        return "data"
    return "housekeeping" if tables else "no_data"


def safe_to_show(statement: str) -> str:
    """Shorten a statement, and cut it where a password could begin, since a binlog holds passwords as typed."""
    secret = _SECRET_FOLLOWS.search(statement)
    end = min(secret.end() if secret else len(statement), LONGEST_STATEMENT)
    shown = " ".join("".join(char if char.isprintable() else " " for char in statement[:end]).split())
    return shown + (" ..." if end < len(statement) else "")


def summarise(extract: Extract) -> str:
    """Summarise the transactions in one line for chat, without the text of any statement."""
    tables = sorted({table for transaction in extract.transactions for table in transaction.tables})
    verbs = sorted(
        {
            " ".join(text.upper().split()[: 2 if transaction.effect == "no_data" else 1])
            for transaction in extract.transactions
            if not transaction.tables
            for text in transaction.statements
        }
    )
    parts = [f"{extract.count} transaction(s)"] if extract.count else []
    parts += [f"rows in {', '.join(tables[:5])}{' and more' if len(tables) > 5 else ''}"] if tables else []
    parts += [", ".join(verbs[:5])] if verbs else []
    if extract.gone:
        parts.append(
            f"the content of {extract.gone} is gone from its binlogs, so promoting it would break the other replicas"
        )
    return "; ".join(parts)
