"""The query rules that decide which sessions ProxySQL ties to a server.

A tied session holds up a switchover, and stays on a drained reader. ProxySQL ties each one that has read an `@@`
variable, as most drivers do when they connect, and overlooks some real state. The rules set no hostgroup, and come
before all others, so every query still goes where the user's rules send it.
"""

from tillerman_mysql.connection import Row
from tillerman_proxysql import unloaded
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.rows import insert, quote
from tillerman_proxysql.setup import TAKE_OVER, Fault

_TABLE = "mysql_query_rules"
_COPIES = (f"main.{_TABLE}", f"runtime_{_TABLE}", f"disk.{_TABLE}")
_MARK = "tillerman: "
_OURS = f"IFNULL(comment, '') LIKE {quote(_MARK + '%')}"
_IGNORE_VARIABLES, _TIE = 2, 0
_OF_THE_LAST_STATEMENT = "identity|insert_id|last_insert_id|last_gtid|warning_count|error_count"
_TRACKING = ",session_track_system_variables = CONCAT[(]@@global[.]session_track_system_variables,"
# ProxySQL has two regular-expression engines, and these patterns suit both.
_RULES: tuple[Row, ...] = (
    {
        "match_digest": "^ ?SELECT[^@;]*(@@[^@;]+)+;? ?$",
        "multiplex": _IGNORE_VARIABLES,
        "comment": f"{_MARK}a SELECT of system variables leaves no state",
    },
    {
        "match_digest": "^ ?(CREATE OR REPLACE TEMPORARY |CREATE TEMPORARY SEQUENCE |HANDLER "
        f"|(SELECT|DO).*(GET_LOCK [(]|@@(session[.]|local[.])?({_OF_THE_LAST_STATEMENT})))",
        "multiplex": _TIE,
        "comment": f"{_MARK}these leave or need state on the server",
    },
    {
        # ProxySQL passes no tracked variable on to a client, so the driver loses nothing.
        "match_digest": f"^SET [^;]*{_TRACKING}[?][)],NAMES ",
        "match_pattern": f"{_TRACKING}'[a-z_,]*'[)],NAMES ",
        "replace_pattern": ",NAMES ",
        "comment": f"{_MARK}MariaDB Connector/J sets a variable that ProxySQL does not know",
    },
)
_COLUMNS = ("match_digest", "match_pattern", "replace_pattern", "multiplex", "comment")


def rules(before: int = 1) -> list[Row]:
    """tillerman's rules, with ids below `before`. Users' ids usually start at 1, and ProxySQL takes negative ids."""
    numbered = enumerate(_RULES, before - len(_RULES))
    return [{"rule_id": number, "active": 1, **dict.fromkeys(_COLUMNS), **rule} for number, rule in numbered]


async def faults(admin: Admin) -> list[Fault]:
    if await _are_first_in(admin, f"runtime_{_TABLE}"):
        if await _are_first_in(admin, f"disk.{_TABLE}"):
            return []
        harm = "tillerman's query rules are not saved, and after a restart"
    else:
        harm = "tillerman's query rules are missing, changed, or not the first, so"
    harm += " a pooled client that has read a variable would hold up a switchover"
    return [Fault("pool_rules", harm, advice=TAKE_OVER)]


async def _are_first_in(admin: Admin, table: str) -> bool:
    columns = ", ".join(_COLUMNS)
    found = await admin.query(f"SELECT {columns} FROM {table} WHERE active = 1 ORDER BY rule_id LIMIT {len(_RULES)}")
    return found == [{column: str(rule[column]) if column in rule else None for column in _COLUMNS} for rule in _RULES]


async def install(admin: Admin) -> bool:
    """Install tillerman's query rules, and return whether anything had to change."""
    if not await faults(admin):
        return False
    lowest = [await admin.query(f"SELECT MIN(rule_id) AS id FROM {table} WHERE NOT {_OURS}") for table in _COPIES]
    await _replace_ours(admin, rules(before=min([1, *(int(row["id"]) for [row] in lowest if row["id"] is not None)])))
    return True


async def remove(admin: Admin) -> bool:
    """Remove tillerman's query rules, and return whether there were any."""
    if not any([await admin.query(f"SELECT 1 FROM {table} WHERE {_OURS}") for table in _COPIES]):
        return False
    await _replace_ours(admin, [])
    return True


async def _replace_ours(admin: Admin, wanted: list[Row]) -> None:
    """Replace tillerman's rules in memory, at runtime and on disk, without loading or saving others' edits."""

    def edits(table: str) -> list[str]:
        return [f"DELETE FROM {table} WHERE {_OURS}", *([insert(table, *wanted)] if wanted else [])]

    swap = unloaded.of_table(_TABLE, *await admin.differences(_TABLE, f"NOT {_OURS}"))
    swap += unloaded.of_table(f"{_TABLE}_fast_routing", *await admin.differences(f"{_TABLE}_fast_routing"))
    async with admin.set_aside(swap):
        await admin.run([*edits(f"main.{_TABLE}"), "LOAD MYSQL QUERY RULES TO RUNTIME"])
    await admin.run(edits(f"disk.{_TABLE}"))
