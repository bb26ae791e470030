"""Talks to a lab's controller and servers from outside, through its client namespace."""

import contextlib
from typing import Any

import httpx
import pymysql
from pymysql.connections import Connection
from pymysql.cursors import DictCursor

from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_core.trust import client_context
from tillerman_lab.model import PROXY_ADMIN_PORT, Account, Lab
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

Document = dict[str, Any]
TIMEOUT = 30


def operator_token(lab: Lab) -> str:
    """Once an unmanaged lab is adopted, it is the one that `init` made."""
    made = lab.folder / "ctl1" / "operator.token"
    return made.read_text().strip() if made.exists() else lab.token


def variables(lab: Lab) -> dict[str, str]:
    """What the commands read from their environment."""
    logins = {"ADMIN": lab.admin, "PROXY": lab.proxy_admin, "REPLICATION": lab.replication}
    passwords = {f"TILLERMAN_{word}_PASSWORD": account.password for word, account in logins.items() if account}
    return passwords | {
        "TILLERMAN_URL": ",".join(lab.api),
        **({"TILLERMAN_CA": str(lab.ca)} if lab.ca else {}),
        "TILLERMAN_TOKEN": operator_token(lab),
        "TILLERMAN_ADMIN_USER": lab.admin.user,
    }


def call(
    lab: Lab, method: str, path: str, body: Document | None = None, token: str | None = None, seconds: float = TIMEOUT
) -> httpx.Response:
    """From the first controller that takes it. Of several, one that is frozen or cut off is passed over."""
    headers = {"Authorization": f"Bearer {token or operator_token(lab)}"}
    for url in lab.api[:-1]:
        with contextlib.suppress(TillermanError):
            request(lab, "HEAD", f"{url}/v1/", None, {}, seconds=0.5)
            return request(lab, method, url + path, body, headers, seconds)
    return request(lab, method, lab.api[-1] + path, body, headers, seconds)


def request(
    lab: Lab, method: str, url: str, body: Document | None, headers: dict[str, str], seconds: float
) -> httpx.Response:
    try:
        verify = client_context(lab.ca) if lab.ca else False
        with inside(lab.client_netns), httpx.Client(trust_env=False, verify=verify, timeout=seconds) as client:
            return client.request(method, url, json=body, headers=headers)
    except (httpx.HTTPError, OSError) as error:
        raise TillermanError(f"the lab's controller does not answer: {error}") from None


def leader(lab: Lab) -> str:
    """The node whose controller leads the cluster."""
    return lab.names("controller")[lab.api.index(wait_for("a leader", lambda: status(lab)["leader"]))]


def get(lab: Lab, path: str) -> Document:
    response = call(lab, "GET", path)
    if response.is_error:
        raise TillermanError(f"GET {path}: {response.text}")
    document: Document = response.json()
    return document


def status(lab: Lab) -> Document:
    return get(lab, f"/v1/clusters/{lab.cluster}")


def operate(lab: Lab, action: str, **body: object) -> Document:
    """Ask for an operation, and wait for its success."""
    operation = outcome(lab, ask_for(lab, action, **body))
    if operation["state"] != "succeeded":
        raise TillermanError(f"{action}: {operation['error']}")
    return operation


def ask_for(lab: Lab, action: str, **body: object) -> str:
    """Returns the operation's id."""

    def ask() -> httpx.Response | None:
        answer = call(lab, "POST", f"/v1/clusters/{lab.cluster}/{action}", body)
        return None if answer.is_error and answer.json()["code"] == "target_lagging" else answer

    response = wait_for("the target to catch up", ask, pause=0.5)
    if response.is_error:
        raise TillermanError(f"{action}: {response.json()['detail']}")
    return str(response.json()["id"])


def outcome(lab: Lab, operation_id: str) -> Document:
    def ended() -> Document | None:
        operation = get(lab, f"/v1/operations/{operation_id}")
        return None if operation["state"] == "running" else operation

    return wait_for(f"operation {operation_id} to end", ended)


def server(cluster: Document, name: str) -> Document:
    entry: Document = next(member for member in cluster["servers"] if member["name"] == name)
    return entry


def describe_drained(cluster: Document, name: str) -> str:
    lag = server(cluster, name)["lag_seconds"]
    busy = f": it is {lag:.1f} s behind, so this machine may be too busy for the lab" if lag else ""
    return f"{name} serves no reads{busy}"


def holder(cluster: Document) -> str | None:
    holders = [agent["name"] for agent in cluster["agents"] if agent["holds_vip"]]
    return holders[0] if len(holders) == 1 else None


def connect(lab: Lab, host: str, port: int, account: Account, seconds: float = TIMEOUT) -> "Connection[DictCursor]":
    try:
        with inside(lab.client_netns):
            return pymysql.connect(
                host=host,
                port=port,
                user=account.user,
                password=account.password,
                autocommit=True,
                cursorclass=DictCursor,
                connect_timeout=2,
                read_timeout=seconds,
                write_timeout=seconds,
            )
    except pymysql.MySQLError as error:
        raise TillermanError(f"{host}:{port}: {error}") from None


def as_admin(lab: Lab, server: str, seconds: float = TIMEOUT) -> "Connection[DictCursor]":
    node = lab.node(server, "database")
    return connect(lab, node.address, node.port or 0, lab.admin, seconds)


def execute(connection: "Connection[DictCursor]", *statements: str) -> list[Document]:
    """Run statements in turn, and return the last one's rows."""
    try:
        with connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall())
    except pymysql.MySQLError as error:
        raise TillermanError(f"{connection.host}: {error}") from None


def sql(lab: Lab, server: str, *statements: str) -> list[Document]:
    with as_admin(lab, server) as connection:
        return execute(connection, *statements)


def have_equal_rows(lab: Lab, servers: list[str], table: str = "app.ledger") -> bool:
    return len({sql(lab, name, f"CHECKSUM TABLE {table}")[0]["Checksum"] for name in servers}) == 1


def proxysql_admin(lab: Lab, node: str, *statements: str) -> list[Document]:
    inner = lab.model_copy(update={"client_netns": lab.nodes[node].netns})
    with connect(inner, "127.0.0.1", PROXY_ADMIN_PORT, lab.accounts["proxy_admin"]) as connection:
        return execute(connection, *statements)


def writer_behind(lab: Lab, address: Address | None = None) -> str:
    """Asked in a transaction that has written, since a rule may send a plain read to a replica.

    It locks no row: if the address moves meanwhile, a peer's proxy keeps the transaction open.
    """
    address = address or Address(lab.vip, lab.write_port)
    with connect(lab, address.host, address.port, lab.app) as writer:
        [row] = execute(writer, "BEGIN", "DELETE FROM app.ledger WHERE FALSE", "SELECT @@server_id AS id")
    return f"db{row['id']}"


def who_serves(lab: Lab, node: str, port: int, clients: int = 6) -> set[str]:
    """The servers that really answer new clients of this proxy host."""
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(connect(lab, lab.nodes[node].address, port, lab.app)) for _ in range(clients)]
        return {f"db{execute(connection, 'SELECT @@server_id AS id')[0]['id']}" for connection in opened}
