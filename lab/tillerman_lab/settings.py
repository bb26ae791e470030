"""The settings files of a lab's proxy hosts and controller."""

from pathlib import Path
from typing import Any

import tomlkit

from tillerman_core.settings.agent import AgentSettings
from tillerman_core.settings.controller import hash_of
from tillerman_core.settings.load import load_settings
from tillerman_core.settings.values import Address
from tillerman_deploy.files import REBUILD_MARIADB, render
from tillerman_keepalived import render as keepalived
from tillerman_lab import etcd, relay
from tillerman_lab.model import API_PORT, CHECK_PORT, PROXY_ADMIN_PORT, READER_HOSTGROUP, WRITER_HOSTGROUP, Lab


def write_controller(lab: Lab, name: str) -> None:
    servers = {
        server: {"host": lab.nodes[server].address, "replication_user": lab.accounts[f"repl_{server}"].user}
        | _site(lab, server)
        for server in lab.names("database")
    }
    settings = {
        "api": {
            "listen": f"{lab.nodes[name].address}:{API_PORT}",
            "tokens": [
                {"name": "dba", "role": "operator", "hash": hash_of(lab.token)},
                *({"name": host, "role": "agent", "hash": hash_of(token)} for host, token in lab.agent_tokens.items()),
            ],
            **_http(lab, name),
        },
        "store": {"path": "controller.db", **_etcd(lab)},
        "alerts": _alerts(lab),
        "clusters": {
            lab.cluster: {
                "mode": "follow" if lab.options.topology == "group-replication" else "auto",
                **({"topology": "galera"} if lab.options.topology == "galera" else {}),
                "timing": lab.options.timing,
                **({"failure_timeout": seconds} if (seconds := lab.options.failure_timeout) else {}),
                "failover_cooldown": "0s",
                **lab.accounts["tillerman"].model_dump(),
                "replication_password": lab.accounts["repl_db1"].password,
                "acks": lab.options.acks,
                "rejoin": lab.options.rejoin,
                "errant_repair": lab.options.errant_repair,
                **({"rebuild_command": rebuild_command(lab, name)} if lab.options.database == "mariadb" else {}),
                "servers": servers,
                "tls": _tls(lab),
                **({"replication_ca": str(lab.ca)} if lab.ca else {}),
            }
        },
    }
    _write_toml(lab.folder / name / "controller.toml", settings)


def _site(lab: Lab, name: str) -> dict[str, str]:
    return {"site": site} if (site := lab.nodes[name].site) else {}


def _http(lab: Lab, node: str | None = None) -> dict[str, Any]:
    return {"tls": _tls(lab, node)} if lab.ca else {"allow_plain_http": True}


def _tls(lab: Lab, node: str | None = None) -> dict[str, Any] | bool:
    if lab.ca is None:
        return False
    own = {"certificate": str(lab.ca.with_name(f"{node}.pem")), "key": str(lab.ca.with_name(f"{node}.key"))}
    return {"ca": str(lab.ca), **(own if node else {})}


def _etcd(lab: Lab) -> dict[str, Any]:
    login = lab.accounts["etcd"].model_dump() if lab.ca else {}
    return {"etcd": {"urls": etcd.urls(lab), **login, **_http(lab)}} if lab.names("store") else {}


def _alerts(lab: Lab) -> dict[str, list[str]]:
    url = lab.options.alert_url
    return {"urls": [relay.URL if relay.is_needed(url) else url] if url else []}


def rebuild_command(lab: Lab, name: str) -> list[str]:
    """It also writes the login that the command reads."""
    login = lab.folder / name / "rebuild.cnf"
    login.parent.mkdir(exist_ok=True)
    login.write_text(f"[client]\nuser = {lab.admin.user}\npassword = {lab.admin.password}\n")
    return ["bash", str(REBUILD_MARIADB), str(login)]


def write_proxy_host(lab: Lab, name: str) -> None:
    folder = lab.folder / name
    write = {"proxysql": write_proxysql, "maxscale": _write_maxscale, "haproxy": _write_haproxy}
    proxy, groups = write[lab.options.proxy](lab, folder)
    settings = {
        "name": name,
        **_site(lab, name),
        "timing": lab.options.timing,
        "state_dir": "state",
        "controller": {"urls": lab.api, "token": lab.agent_tokens[name], **_http(lab)},
        lab.options.proxy: proxy | {"client": f"127.0.0.1:{lab.write_port}"},
        "keepalived": {"address": f"{lab.vip}/24", "interface": "eth0", "router_id": 77, "run_dir": "run"}
        | ({"preferred_holder": "proxy1"} if lab.nodes[name].site else {}),
        "checks": {"listen": f"{lab.nodes[name].address}:{CHECK_PORT}"},
        "alerts": _alerts(lab),
        "clusters": {lab.cluster: lab.accounts["agent"].model_dump() | groups | {"tls": _tls(lab)}},
    }
    _write_toml(folder / "agent.toml", settings)
    (folder / "run").mkdir()
    keepalived.write(load_settings(folder / "agent.toml", AgentSettings), folder)
    (folder / "keepalived.conf").write_text(
        f"global_defs {{\n    script_user root\n}}\ninclude {keepalived.INCLUDE_NAME}\n"
    )


def write_proxysql(lab: Lab, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    admin, probe = lab.accounts["proxy_admin"], lab.accounts["probe"]
    groups = {"writer_hostgroup": WRITER_HOSTGROUP, "reader_hostgroup": READER_HOSTGROUP}
    text = render(
        "proxysql.cnf",
        admin=admin,
        admin_port=PROXY_ADMIN_PORT,
        monitor=lab.accounts["monitor"],
        users=[lab.app, probe],
        flavor=lab.options.database,
        server_version="8.0.11" if lab.options.database == "mysql" else "5.5.30",
        bind="0.0.0.0",
        write_port=lab.write_port,
        read_port=lab.read_port,
        **groups,
    )
    (folder / "proxysql").mkdir(parents=True)
    (folder / "proxysql.cnf").write_text(text)
    logins = {"admin_user": admin.user, "admin_password": admin.password}
    return logins | {"probe_user": probe.user, "probe_password": probe.password}, groups


def _write_maxscale(lab: Lab, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    groups = {"monitor": "monitor", "writer_service": "writer", "reader_service": "readers"}
    servers = {name: Address(lab.nodes[name].address, 3306) for name in lab.names("database")}
    ports = {"admin_port": PROXY_ADMIN_PORT, "write_port": lab.write_port, "read_port": lab.read_port}
    (folder / "maxscale").mkdir(parents=True)
    text = render("maxscale.cnf", servers=servers, account=lab.accounts["monitor"], bind="0.0.0.0", **ports, **groups)
    if lab.ca:
        own = lab.ca.with_name(folder.name)
        text = text.replace("[maxscale]\n", f"[maxscale]\nadmin_ssl_cert = {own}.pem\nadmin_ssl_key = {own}.key\n")
    (folder / "maxscale.cnf").write_text(text)
    # MaxScale's built-in account. Only the node's own namespace reaches that port.
    admin = f"{lab.options.scheme}://127.0.0.1:{PROXY_ADMIN_PORT}"
    return {"admin": admin, "admin_user": "admin", "admin_password": "mariadb", **_http(lab)}, groups


def _write_haproxy(lab: Lab, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    groups = {"writer_backend": "writer", "reader_backend": "readers"}
    admin = f"127.0.0.1:{PROXY_ADMIN_PORT}"
    servers = {name: Address(lab.nodes[name].address, 3306) for name in lab.names("database")}
    ports = {"write_port": lab.write_port, "read_port": lab.read_port}
    folder.mkdir()
    (folder / "haproxy.cfg").write_text(
        render("haproxy.cfg", admin=admin, servers=servers, bind="0.0.0.0", **ports, **groups)
    )
    return {"admin": admin}, groups


def _write_toml(path: Path, settings: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(tomlkit.dumps(settings))
