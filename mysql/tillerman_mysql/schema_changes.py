"""Looks for an online schema change on a server."""

import asyncio
import re

from tillerman_core import schema_changes
from tillerman_core.schema_changes import OnlineSchemaChange
from tillerman_mysql.dialect import Dialect

_GLANCES, _BETWEEN_GLANCES = 50, 0.02
_MOST_LISTED = 10


async def find(session: Dialect) -> list[OnlineSchemaChange]:
    """Find online schema changes by their copy tables in InnoDB's own list, which needs no privilege on them."""
    table = "INNODB_SYS_TABLES" if session.is_mariadb else "INNODB_TABLESPACES_BRIEF"
    rows = await session.connection.query(
        f"SELECT NAME AS name FROM information_schema.{table} WHERE NAME LIKE '%/!_%' ESCAPE '!'"
    )
    changes = schema_changes.by_their_tables({_table_of(row["name"]) for row in rows})[:_MOST_LISTED]
    for _ in range(_GLANCES):
        if all(change.seen_at_work for change in changes):
            break
        await asyncio.sleep(_BETWEEN_GLANCES)
        statements = [client.statement for client in await session.clients(whole_statements=True)]
        changes = schema_changes.with_those_at_work(changes, statements)
    return changes


def _table_of(file_name: str) -> tuple[str, str]:
    """Decode InnoDB's name into schema and table. A partition follows a #, and a hyphen, say, is written @002d."""
    schema, _, name = file_name.partition("#")[0].partition("/")
    schema, name = (re.sub(r"@([0-9a-f]{4})", lambda code: chr(int(code[1], 16)), part) for part in (schema, name))
    return schema, name
