"""The folder that `init` writes: one subfolder for each host, and the SQL."""

import secrets
import shutil
from datetime import UTC, datetime
from pathlib import Path

from tillerman_core.errors import UsageError
from tillerman_core.observation import STOP_USER
from tillerman_core.settings.agent import AgentSettings
from tillerman_core.settings.controller import hash_of
from tillerman_core.settings.load import load_either
from tillerman_deploy import files, record
from tillerman_deploy.init.discovery import AGENT_USER, CONTROLLER_USER, HEARTBEAT_USER, Discovery, Request
from tillerman_deploy.record import FoundServer, Record
from tillerman_deploy.tls import names
from tillerman_deploy.tls.authority import CA
from tillerman_deploy.tls.changes import holds_a_key
from tillerman_deploy.tls.setup import for_a_server
from tillerman_keepalived import render as keepalived
from tillerman_mysql import accounts, statements
from tillerman_mysql.accounts import Account

CONTROLLER = "controller"
_KEEPALIVED_FOLDER = Path("/etc/keepalived")


def new_password() -> str:
    """Within the 32 characters of a replication password, and with each class that validate_password asks for."""
    return f"{secrets.token_hex(14)}-Aa1"


def check_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder; choose a new one with --into")


def write(folder: Path, request: Request, found: Discovery) -> Record:
    """All or nothing."""
    check_folder(folder)
    if twice := {CONTROLLER, *found.members} & request.hosts.keys():
        raise UsageError(f"a proxy host cannot be named {min(twice)}; give it as --proxy NAME=HOST")
    kept = _record(request, found)
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    try:
        for name, text in (_files(request, found, kept) | _certificates(request, found)).items():
            _write_file(folder / name, text)
        # Whatever the umask: `cp -a` gives a host folder's mode to /etc/tillerman.
        for path in filter(Path.is_dir, folder.rglob("*")):
            path.chmod(0o700 if path.suffix == ".credentials" else 0o755)
        for path in folder.glob("*/*.toml"):
            settings = load_either(path)
            if isinstance(settings, AgentSettings) and settings.keepalived:
                home = path.parent.absolute() / "keepalived"
                keepalived.write(settings, home, to_be_in=home if request.portable else _KEEPALIVED_FOLDER)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return kept


def _write_file(path: Path, text: str) -> None:
    is_secret = path.parent.suffix == ".credentials" or path.suffix in (".sql", ".cnf", ".token") or holds_a_key(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    path.chmod(0o600 if is_secret else 0o644)
    path.write_text(text)


def _record(request: Request, found: Discovery) -> Record:
    primary, table = found.members[found.primary].seen, found.heartbeat_table
    schema, view = table.split(".")[0], f"{table}_latest"
    objects = [("VIEW", view)] * (view not in primary.heartbeat_tables)
    objects += [("TABLE", table)] * (table not in primary.heartbeat_tables)
    objects += [("DATABASE", name) for name in (schema, "tillerman") if name not in primary.schemas]
    lacking = [
        account
        for account in primary.accounts
        if account.user == found.monitor_user and not account.has(("SELECT", view))
    ]
    return Record(
        adopted_at=datetime.now(UTC),
        primary=found.primary,
        durability="lossless" if primary.status.semi_sync.source_lossless else "async",
        servers={name: FoundServer.of(member.seen) for name, member in found.members.items()},
        replication_user=found.replication_user,
        account_host=request.account_host,
        users=[CONTROLLER_USER, AGENT_USER, HEARTBEAT_USER, STOP_USER],
        agent_user=AGENT_USER,
        heartbeat_user=HEARTBEAT_USER,
        objects=objects,
        monitor_grant=(lacking[0].user, view) if lacking else None,
    )


def _files(request: Request, found: Discovery, kept: Record) -> dict[str, str]:
    passwords = {user: new_password() for user in kept.users}
    operator, tokens = secrets.token_hex(24), {name: secrets.token_hex(24) for name in found.hosts}
    holders = [("operator", "operator", operator), *((name, "agent", token) for name, token in tokens.items())]
    database = f"{request.cluster}.database"
    own = {database: passwords[CONTROLLER_USER], record.own_password_of(request.cluster): new_password()}
    own[record.shared_password_of(request.cluster)] = found.replication_password
    servers_tls = found.trust.settings(request.cluster) if found.trust.certificates else {}
    values = {"request": request, "found": found, "record": kept, "servers_tls": servers_tls}
    written = {
        "accounts.sql": "".join(f"{line};\n" for line in _accounts_sql(found, kept, passwords)),
        f"{CONTROLLER}/controller.toml": files.render(
            "controller.toml",
            user=CONTROLLER_USER,
            tokens=[(name, role, hash_of(token)) for name, role, token in holders],
            **values,
        ),
        str(record.path_of(Path(CONTROLLER, "controller.toml"), request.cluster)): kept.model_dump_json(indent=1),
    }
    written |= {f"{CONTROLLER}/controller.credentials/{name}": f"{text}\n" for name, text in own.items()}
    written["operator.token"] = f"{operator}\n"
    for name, host in found.hosts.items():
        peers = found.peers.get(name)
        written[f"{name}/agent.toml"] = files.render("agent.toml", name=name, host=host, peers=peers, **values)
        given = host.credentials | {"agent-token": tokens[name], database: passwords[AGENT_USER]}
        written |= {f"{name}/agent.credentials/{key}": f"{text}\n" for key, text in given.items()}
    for name, member in found.members.items():
        beat = files.heartbeat(
            found.heartbeat_table, member.address.port, request.timing, HEARTBEAT_USER, passwords[HEARTBEAT_USER]
        )
        written |= {f"{name}/{file}": text for file, text in beat.items()}
        written[f"{name}/{files.HEARTBEAT_UNIT.name}"] = files.HEARTBEAT_UNIT.read_text()
        stop = files.before_stopping(member.seen.status.flavor, member.address.port, passwords[STOP_USER])
        written |= {f"{name}/{file}": text for file, text in stop.items()}
    return written


def _certificates(request: Request, found: Discovery) -> dict[str, str]:
    if authority := found.authority:
        issued, own = authority.issue(names.hosts_of(found.listen.host)), authority.files()
        own |= {str(names.issued_for(host)): for_a_server(authority, [host]) for host in found.trust.lacking}
        certificate, key = issued.certificate, issued.key
    else:
        brought = request.api_tls
        assert brought and brought.ca and brought.certificate and brought.key
        ca, certificate, key = (
            path.read_text(errors="replace") for path in (brought.ca, brought.certificate, brought.key)
        )
        own = {CA: ca}
    own |= {names.API_CERTIFICATE: certificate, f"controller.credentials/{names.API_KEY}": key}
    shared = {CA: own[CA]}
    shared |= {names.trusted_by(request.cluster): found.trust.certificates} if found.trust.certificates else {}
    written = {CA: own[CA]} | {f"{CONTROLLER}/{name}": text for name, text in own.items()}
    return written | {f"{host}/{name}": text for host in (CONTROLLER, *found.hosts) for name, text in shared.items()}


def _accounts_sql(found: Discovery, kept: Record, passwords: dict[str, str]) -> list[str]:
    primary, table = found.members[found.primary].seen, found.heartbeat_table
    flavor, oldest = primary.status.flavor, min(member.seen.status.version for member in found.members.values())
    writer, view = Account(HEARTBEAT_USER, "127.0.0.1"), f"{table}_latest"
    has_stock_columns = len(primary.heartbeat_tables.get(table, ())) > 2
    needs = {
        Account(CONTROLLER_USER, kept.account_host): accounts.of_controller(flavor, oldest, table),
        Account(AGENT_USER, kept.account_host): accounts.of_agent(flavor, table),
        writer: accounts.of_heartbeat(table) + accounts.of_stock_heartbeat(flavor) * has_stock_columns,
        Account(STOP_USER, "127.0.0.1"): files.STOP_GRANTS * primary.is_mysql,
    }
    lines = ["SET SESSION sql_mode = ''", *statements.create_heartbeat_table(table)]
    lines += [
        line for account, grants in needs.items() for line in accounts.create(account, passwords[account.user], grants)
    ]
    lines += [statements.create_heartbeat_view(view, table, writer)] * (("VIEW", view) in kept.objects)
    monitors = [account for account in primary.accounts if kept.monitor_grant and account.user == kept.monitor_grant[0]]
    return lines + [line for account in monitors for line in accounts.give(account, [("SELECT", view)])]
