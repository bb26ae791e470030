"""The settings files of a lab's proxy hosts and controller."""

from pathlib import Path
from typing import Any

import tomli_w

from tillerman_core.settings.agent import AgentSettings
from tillerman_core.settings.load import load_settings
from tillerman_core.settings.values import Address
from tillerman_deploy.files import REBUILD_MARIADB, render
from tillerman_keepalived import render as keepalived
from tillerman_lab import relay
from tillerman_lab.model import API_PORT, PROXY_ADMIN_PORT, READER_HOSTGROUP, WRITER_HOSTGROUP, Lab


def write_controller(lab: Lab, name: str) -> None:
    servers = {
        server: {"host": lab.nodes[server].address, "replication_user": lab.accounts[f"repl_{server}"].user}
        for server in lab.names("database")
    }
    url = lab.options.alert_url
    settings = {
        "api": {
            "listen": f"{lab.nodes[name].address}:{API_PORT}",
            "tokens": [
                {"name": "lab", "role": "operator", "token": lab.token},
                {"name": "agents", "role": "agent", "token": lab.agent_token},
            ],
        },
        "store": {"path": "controller.db"},
        "alerts": {"urls": [relay.URL if relay.is_needed(url) else url] if url else []},
        "clusters": {
            lab.cluster: {
                "mode": "auto",
                "timing": lab.options.timing,
                "failover_cooldown": "0s",
                **lab.accounts["tillerman"].model_dump(),
                "replication_password": lab.accounts["repl_db1"].password,
                "acks": lab.options.acks,
                "rejoin": lab.options.rejoin,
                **(_write_rebuild_command(lab, name) if lab.options.database == "mariadb" else {}),
                "servers": servers,
            }
        },
    }
    _write_toml(lab.folder / name / "controller.toml", settings)


def _write_rebuild_command(lab: Lab, name: str) -> dict[str, list[str]]:
    login = lab.folder / name / "rebuild.cnf"
    login.parent.mkdir(exist_ok=True)
    login.write_text(f"[client]\nuser = {lab.admin.user}\npassword = {lab.admin.password}\n")
    return {"rebuild_command": ["bash", str(REBUILD_MARIADB), str(login)]}


def write_proxy_host(lab: Lab, name: str) -> None:
    folder = lab.folder / name
    proxy, groups = _write_proxysql(lab, folder) if lab.options.proxy == "proxysql" else _write_haproxy(lab, folder)
    settings = {
        "name": name,
        "timing": lab.options.timing,
        "state_dir": "state",
        "controller": {"urls": lab.api, "token": lab.agent_token},
        lab.options.proxy: proxy | {"client": f"127.0.0.1:{lab.write_port}"},
        "keepalived": {"address": f"{lab.vip}/24", "interface": "eth0", "router_id": 77, "run_dir": "run"},
        "clusters": {lab.cluster: lab.accounts["agent"].model_dump() | groups},
    }
    _write_toml(folder / "agent.toml", settings)
    (folder / "run").mkdir()
    keepalived.write(load_settings(folder / "agent.toml", AgentSettings), folder)
    (folder / "keepalived.conf").write_text(
        f"global_defs {{\n    script_user root\n}}\ninclude {keepalived.INCLUDE_NAME}\n"
    )


def _write_proxysql(lab: Lab, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    admin, probe = lab.accounts["proxy_admin"], lab.accounts["probe"]
    groups = {"writer_hostgroup": WRITER_HOSTGROUP, "reader_hostgroup": READER_HOSTGROUP}
    text = render(
        "proxysql.cnf",
        admin=admin,
        admin_port=PROXY_ADMIN_PORT,
        monitor=lab.accounts["monitor"],
        users=[lab.app, probe],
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
    path.write_text(tomli_w.dumps(settings))
