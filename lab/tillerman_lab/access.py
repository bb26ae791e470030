"""Talks to a lab's controller and servers from outside, through its client namespace."""

from typing import Any

import httpx
import pymysql
from pymysql.connections import Connection
from pymysql.cursors import DictCursor

from tillerman_core.errors import TillermanError
from tillerman_lab.model import Account, Lab
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

Document = dict[str, Any]
TIMEOUT = 30


def call(
    lab: Lab, method: str, path: str, body: Document | None = None, token: str | None = None, seconds: float = TIMEOUT
) -> httpx.Response:
    headers = {"Authorization": f"Bearer {token or lab.token}"}
    try:
        # The lab's API is plain HTTP, and loading the system's certificates for each call is slow.
        with inside(lab.client_netns), httpx.Client(trust_env=False, verify=False, timeout=seconds) as client:
            return client.request(method, lab.api[0] + path, json=body, headers=headers)
    except httpx.HTTPError as error:
        raise TillermanError(f"the lab's controller does not answer: {error}") from None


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

    def ask() -> httpx.Response | None:
        answer = call(lab, "POST", f"/v1/clusters/{lab.cluster}/{action}", body)
        return None if answer.is_error and answer.json()["code"] == "target_lagging" else answer

    response = wait_for("the target to catch up", ask, pause=0.5)
    if response.is_error:
        raise TillermanError(f"{action}: {response.json()['detail']}")
    operation = outcome(lab, response.json()["id"])
    if operation["state"] != "succeeded":
        raise TillermanError(f"{action}: {operation['error']}")
    return operation


def outcome(lab: Lab, operation_id: str) -> Document:
    def ended() -> Document | None:
        operation = get(lab, f"/v1/operations/{operation_id}")
        return None if operation["state"] == "running" else operation

    return wait_for(f"operation {operation_id} to end", ended)


def server(cluster: Document, name: str) -> Document:
    entry: Document = next(one for one in cluster["servers"] if one["name"] == name)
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


def have_equal_rows(lab: Lab, servers: list[str]) -> bool:
    return len({sql(lab, name, "CHECKSUM TABLE app.ledger")[0]["Checksum"] for name in servers}) == 1
