"""Reads whether a server has what it would need as the primary: the replicas' accounts, and a pt-heartbeat."""

from collections.abc import Awaitable, Callable, Collection

from tillerman_core.database import LoginResult, Upstream
from tillerman_core.topology import AccountFault, Preparedness
from tillerman_mysql import accounts
from tillerman_mysql.connection import Row, quote
from tillerman_mysql.dialect import Dialect


class Examination:
    def __init__(self, try_login: Callable[[Upstream], Awaitable[LoginResult]]) -> None:
        self._try_login = try_login
        # A refused login is logged, and many may block the account. So each is tried once, until the account changes.
        self._logins: dict[tuple[str, str, str], LoginResult] = {}

    async def run(self, session: Dialect, followers: Collection[Upstream], heartbeat_table: str) -> Preparedness:
        rows = await _read_accounts(session, [follower.user for follower in followers])
        faults: dict[str, AccountFault] = {}
        logins = {}
        for follower in followers:
            own = [row for row in rows if row["user"] == follower.user]
            if fault := await _fault_of(session, follower.user, own):
                faults[follower.user] = fault
            elif [row["host"] for row in own] == ["%"]:
                # From any other account, a refusal of this host would say nothing about the replica's.
                key = (follower.user, follower.password, repr(own))
                logins[key] = self._logins.get(key) or await self._try_login(follower)
                if logins[key] == "refused":
                    faults[follower.user] = "password"
        self._logins = {key: result for key, result in logins.items() if result != "unknown"}
        return Preparedness(faults, await _has_heartbeat_writer(session, heartbeat_table))


async def _read_accounts(session: Dialect, users: list[str]) -> list[Row]:
    source, locked = "mysql.user", "account_locked = 'Y'"
    if session.is_mariadb:
        source = "mysql.user JOIN mysql.global_priv USING (User, Host)"
        locked = "JSON_VALUE(Priv, '$.account_locked') IN ('1', 'true')"
    return await session.connection.query(
        f"SELECT User AS user, Host AS host, {locked} AS locked, Repl_slave_priv = 'Y' AS may_replicate, ssl_type,"
        f" SHA2(authentication_string, 256) AS secret FROM {source} WHERE User IN ({', '.join(map(quote, users))})"
    )


async def _fault_of(session: Dialect, user: str, rows: list[Row]) -> AccountFault | None:
    if not rows:
        return "missing"
    if all(row["locked"] for row in rows):
        return "locked"
    if any(row["may_replicate"] for row in rows):
        return None
    # A role may give it the privilege.
    everyone = await accounts.read(session.connection, not session.is_mariadb)
    [grant] = accounts.of_replica()
    return None if any(account.user == user and account.has(grant) for account in everyone) else "privilege"


async def _has_heartbeat_writer(session: Dialect, table: str) -> bool:
    """Whether another account that was granted INSERT on the heartbeat table is connected from the server's host."""
    schema, name = map(quote, table.split(".", 1))
    granted = await session.connection.query(
        f"SELECT User AS user FROM mysql.tables_priv WHERE Db = {schema} AND Table_name = {name}"
        f" AND FIND_IN_SET('Insert', Table_priv) UNION SELECT User FROM mysql.db WHERE {schema} LIKE Db"
        " AND Insert_priv = 'Y'"
    )
    writers = {row["user"] for row in granted} - {await session.own_user()}
    local = ("localhost", "127.0.0.1", "::1")
    return any(thread.user in writers and thread.host.startswith(local) for thread in await session.threads())
