"""A lab's three members of etcd. With TLS they also ask for a password."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from tillerman_lab import access
from tillerman_lab.model import ETCD_PORT, Lab
from tillerman_lab.processes import wait_for

_PEER_PORT = 2380


def urls(lab: Lab) -> list[str]:
    return [f"{lab.options.scheme}://{lab.nodes[name].address}:{ETCD_PORT}" for name in lab.names("store")]


def command(lab: Lab, name: str) -> list[str | Path]:
    peers = {member: f"http://{lab.nodes[member].address}:{_PEER_PORT}" for member in lab.names("store")}
    own = urls(lab)[lab.names("store").index(name)]
    options: dict[str, object] = {
        "name": name,
        "data-dir": lab.folder / name / "data",
        "initial-cluster": ",".join(f"{peer}={url}" for peer, url in peers.items()),
        "initial-advertise-peer-urls": peers[name],
        "listen-peer-urls": peers[name],
        "advertise-client-urls": own,
        "listen-client-urls": own,
        # As its own manual advises for a local network. A lease of 3 s has to outlast an election.
        "heartbeat-interval": 50,
        "election-timeout": 500,
        "pre-vote": "true",
        "bcrypt-cost": 4,
    }
    if lab.ca:
        options |= {"cert-file": lab.ca.with_name(f"{name}.pem"), "key-file": lab.ca.with_name(f"{name}.key")}
    return [lab.programs["etcd"], *(f"--{key}={value}" for key, value in options.items())]


def call(lab: Lab, path: str, body: dict[str, Any]) -> bool:
    return access.request(lab, "POST", f"{urls(lab)[0]}/v3/{path}", body, {}, seconds=2).is_success


def has_quorum(lab: Lab) -> bool:
    """A login needs one too."""
    if lab.ca:
        return call(lab, "auth/authenticate", {"name": "root", "password": lab.admin.password})
    return call(lab, "kv/range", {"key": "AA=="})


def prepare(lab: Lab) -> None:
    wait_for("etcd", lambda: call(lab, "kv/range", {"key": "AA=="}))
    if not lab.ca:
        return
    account, prefix = (
        lab.accounts["etcd"],
        {"key": b64encode(b"/tillerman/").decode(), "range_end": b64encode(b"/tillerman0").decode()},
    )
    steps: list[tuple[str, dict[str, Any]]] = []
    for user, password in (("root", lab.admin.password), (account.user, account.password)):
        steps += [("user/add", {"name": user, "password": password}), ("role/add", {"name": user})]
        steps.append(("user/grant", {"user": user, "role": user}))
    steps += [("role/grant", {"name": account.user, "perm": {"permType": "READWRITE", **prefix}}), ("enable", {})]
    for path, body in steps:
        wait_for(f"etcd's {path}", lambda: call(lab, f"auth/{path}", body))  # noqa: B023
