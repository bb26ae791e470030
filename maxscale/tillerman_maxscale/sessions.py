"""MaxScale's client sessions, and the state that a session would lose unnoticed if it moved to another writer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tillerman_maxscale.rest import Rest, making_sense

_LOCKING = re.compile(r"\b(GET_LOCK|RELEASE_LOCK|RELEASE_ALL_LOCKS)\s*\(|\b((?:UN)?LOCK)\s+TABLES?\b", re.IGNORECASE)
_STRING = re.compile(r"""'(?:[^'\\]|\\.|'')*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_VARIABLE, _NO_CONSTANT = r"(?<![@\w])@[\w$.`']+", r"(?!\s*(?:-?[\d.]+|''|NULL|TRUE|FALSE)\s*(?:[,;]|$))"
_COMPUTING = re.compile(
    rf"\bINTO\s+{_VARIABLE}|{_VARIABLE}\s*:={_NO_CONSTANT}|^\s*SET\b.*{_VARIABLE}\s*={_NO_CONSTANT}",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Session:
    id: int
    service: str
    client: str
    # Its connections, each as MaxScale's name for the server, and the connection's id there.
    connections: frozenset[tuple[str, int]]
    # How many session commands MaxScale has kept, to run them again on another server.
    kept_commands: int
    # The session's last few statements, oldest first.
    statements: tuple[str, ...]

    def connections_to(self, server_id: str) -> set[int]:
        return {connection for server, connection in self.connections if server == server_id}


async def read(rest: Rest, with_statements: bool = False) -> list[Session]:
    fields = "user,remote,port,client,connections,services" + ",queries" * with_statements
    with making_sense():
        return [
            Session(
                id=int(entry["id"]),
                service=entry["relationships"]["services"]["data"][0]["id"],
                # A session that has not logged in yet has no user.
                client="{user:.80}@{remote}:{port}".format_map({"user": ""} | entry["attributes"]),
                connections=frozenset(
                    (connection["server"], connection["connection_id"])
                    for connection in entry["attributes"]["connections"]
                ),
                kept_commands=entry["attributes"]["client"].get("sescmd_history_len", 0),
                statements=tuple(query.get("statement", "") for query in entry["attributes"].get("queries", ())),
            )
            for entry in await rest.get(f"sessions?fields[sessions]={fields}")
        ]


def cannot_be_set_again(session: Session, most_commands: int) -> tuple[str, ...]:
    """Describe the session's state that MaxScale could not restore by replaying its history of session commands."""
    found = []
    if session.kept_commands >= most_commands:
        found.append(f"run more different session commands than the {most_commands} of max_sescmd_history")
    if computes_a_user_variable(session.statements):
        found.append("a user variable whose value was computed")
    return tuple(found)


def computes_a_user_variable(statements: Iterable[str]) -> bool:
    """Whether a statement gives a user variable a value that a replay may change, as `SET @id = UUID()` does."""
    return any(_COMPUTING.search(_STRING.sub("''", statement)) for statement in statements if "@" in statement)


def may_hold_a_lock(statements: Iterable[str]) -> bool:
    """Whether the statements, oldest first, take a named lock or a table lock and do not release it."""
    named, tables = 0, False
    for match in _LOCKING.finditer("\n".join(statements)):
        word = (match[1] or match[2]).upper()
        named = {"GET_LOCK": named + 1, "RELEASE_LOCK": max(named - 1, 0), "RELEASE_ALL_LOCKS": 0}.get(word, named)
        tables = {"LOCK": True, "UNLOCK": False}.get(word, tables)
    return named > 0 or tables
