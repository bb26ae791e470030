"""Sorts the statements that a binlog holds as text. No I/O."""

import re
from typing import Literal

from tillerman_core.transactions import effect_of
from tillerman_mysql.rewind.tables import TableName

StatementKind = Literal["begin", "commit", "rollback", "xa", "no_data", "housekeeping", "dml", "ddl"]

_LEADING_COMMENTS = re.compile(r"(?:\s|/\*(?!M?!).*?\*/)*+", re.DOTALL)
_NAME = r"`(?:[^`]|``)++`|[\w$]++"
_TABLE = rf"(?:(?P<schema>{_NAME})\.)?(?P<table>{_NAME})"
# Only forms that can write to no table but the one that they name first.
_SINGLE_TABLE_WRITES = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"(?:INSERT|REPLACE)\s+(?:IGNORE\s+)?INTO\s+{_TABLE}",
        rf"UPDATE\s+{_TABLE}\s+SET\s",
        rf"DELETE\s+FROM\s+{_TABLE}\s*(?:WHERE\s|/\*|$)",
        rf"TRUNCATE\s+(?:TABLE\s+)?{_TABLE}",
        rf"CREATE\s+TABLE\s+IF\s+NOT\s+EXISTS\s+{_TABLE}",
    )
]
# The table has gone with its session. A SELECT could call a function that writes.
_CREATES_TEMPORARY_TABLE = re.compile(
    r"CREATE\s+(?:OR\s+REPLACE\s+)?TEMPORARY\s+TABLE\s(?!.*\b(?:SELECT|VALUES)\b)", re.IGNORECASE | re.DOTALL
)
_OWN_SCHEMA = "tillerman"
_CREATES_OWN_SCHEMA = f"CREATE DATABASE IF NOT EXISTS {_OWN_SCHEMA}"
_KINDS_BY_VERB: dict[str, StatementKind] = {
    "BEGIN": "begin",
    "COMMIT": "commit",
    "ROLLBACK": "rollback",
    "XA": "xa",
    "SAVEPOINT": "no_data",
}
# A call of a stored function that writes is logged as a SELECT.
_DML_VERBS = ("INSERT", "REPLACE", "UPDATE", "DELETE", "LOAD", "SELECT", "WITH", "DO")


def is_housekeeping(table: TableName, heartbeat_table: str) -> bool:
    return table.schema == _OWN_SCHEMA or str(table) == heartbeat_table


def verb_of(statement: str) -> str:
    """The first word, which is all that is shown of a statement, since the rest may hold a password."""
    word = re.search(r"[A-Za-z]{2,20}", _without_leading_comments(statement))
    return word[0].upper() if word else ""


def kind_of(statement: str, default_schema: str, heartbeat_table: str) -> StatementKind:
    statement, verb = _without_leading_comments(statement), verb_of(statement)
    if verb in _KINDS_BY_VERB:
        return _KINDS_BY_VERB[verb]
    if effect_of([], [statement], heartbeat_table) == "no_data" or _CREATES_TEMPORARY_TABLE.match(statement):
        return "no_data"
    table = _only_table_written(statement, default_schema)
    if statement == _CREATES_OWN_SCHEMA or (table and is_housekeeping(table, heartbeat_table)):
        return "housekeeping"
    return "dml" if verb in _DML_VERBS else "ddl"


def may_name(statement: str, table: TableName) -> bool:
    spellings = "|".join(re.escape(name) for name in (table.name, table.name.replace("`", "``")))
    return bool(re.search(rf"(?<![\w$])(?:{spellings})(?![\w$])", statement, re.IGNORECASE))


def may_drop_a_foreign_key(statement: str) -> bool:
    return bool(re.search(r"\bDROP\s+(?:FOREIGN|CONSTRAINT)\b", statement, re.IGNORECASE))


def _without_leading_comments(statement: str) -> str:
    return _LEADING_COMMENTS.sub("", statement, count=1)


def _only_table_written(statement: str, default_schema: str) -> TableName | None:
    for form in _SINGLE_TABLE_WRITES:
        if match := form.match(statement):
            schema = _unquoted(match["schema"]) if match["schema"] else default_schema
            return TableName(schema, _unquoted(match["table"]))
    return None


def _unquoted(name: str) -> str:
    return name[1:-1].replace("``", "`") if name.startswith("`") else name
