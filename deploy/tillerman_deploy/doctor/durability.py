"""Checks of what a server keeps through a crash, and of how it comes back."""

from collections.abc import Iterator

from tillerman_deploy.boot import boots_read_only, is_on
from tillerman_deploy.doctor.findings import Finding, Severity, set_for_good
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step
from tillerman_mysql import statements
from tillerman_mysql.inspection import READ_ONLY, SEMI_SYNC_ROLES

_SYNCS = {"sync_binlog": "binlog", "innodb_flush_log_at_trx_commit": "redo log"}


def _as_grave_as_the_promise(e: Estate) -> Severity:
    return "error" if e.settings.durability == "lossless" else "warning"


def syncs(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items():
        for variable, log in _SYNCS.items():
            now, then = server.value(variable), e.at_boot(name, variable)
            if now != "1" or (then not in ("1", None) and server.variables[variable].persisted is None):
                state = f"{variable} is {now}" if now != "1" else f"{variable} will be {then} after a restart"
                problem = f"{state}, so a loss of power can take commits out of its {log}. Syncing makes commits slower"
                fix = set_for_good(name, server, variable, "1")
                yield Finding(variable, _as_grave_as_the_promise(e), name, problem, fix, fix[0].can_be_run, variable)


def binlog_error_action(e: Estate) -> Iterator[Finding]:
    variable = "binlog_error_action"
    for name, server in e.servers.items():
        # An option file may give it by its number.
        is_so_at_boot = (e.at_boot(name, variable) or "").upper() in ("IGNORE_ERROR", "0")
        if server.is_mysql and ((is_so := server.value(variable) == "IGNORE_ERROR") or is_so_at_boot):
            state = f"{variable} is IGNORE_ERROR" if is_so else f"{variable} will be IGNORE_ERROR after a restart"
            problem = f"{state}, so once its binlog cannot be written, commits go on unlogged and reach no replica"
            fix = set_for_good(name, server, variable, "ABORT_SERVER")
            yield Finding(variable, "error", name, problem, fix, safe=True, variable=variable)


def init_rpl_role(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items():
        given = e.options[name].values.get("init_rpl_role") if name in e.options else None
        if server.truncates_binlog or (given or "").upper() == "SLAVE":
            problem = (
                "with init_rpl_role = SLAVE it drops an acknowledged commit after a crash, and uses its GTID again"
            )
            fix = [step("options", name, "init_rpl_role = MASTER"), step("restart", name)]
            yield Finding("init_rpl_role", "error", name, problem, fix)


def boot_read_only(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items():
        verdict = boots_read_only(server, e.options.get(name))
        if verdict or (verdict is None and not server.is_mysql):
            continue
        fix = step("options", name, "read_only = ON")
        if server.is_mysql:
            fix = step("sql", name, *(statements.set_variable(server, one, "ON", "PERSIST_ONLY") for one in READ_ONLY))
        problem = f"it {'may boot' if verdict is None else 'boots'} writable, and could come back as a second primary"
        problem += f". To have its option file read, add --options {name}=FILE" * (name not in e.options)
        # Only a controller that manages the cluster opens a primary that has restarted.
        too_soon = not e.settings.managed and name not in e.replicas
        problem += ". Fix this once the mode is manual: until then nothing would open it" if too_soon else ""
        yield Finding("boot_read_only", "warning" if too_soon else "error", name, problem, [fix], safe=not too_soon)


def boot_semi_sync(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items() if e.settings.durability == "lossless" else ():
        roles = [
            server.variables[one] for one in SEMI_SYNC_ROLES if one in server.variables and is_on(e.at_boot(name, one))
        ]
        if in_file := [f"{one.name} = OFF" for one in roles if one.persisted is None]:
            problem = "it boots with semi-sync on, so it could acknowledge unseen, or its applier could hang"
            yield Finding("boot_semi_sync", "error", name, problem, [step("options", name, *in_file)])


def persisted(e: Estate) -> Iterator[Finding]:
    wanted = dict.fromkeys((*_SYNCS, *READ_ONLY), True)
    wanted |= dict.fromkeys(SEMI_SYNC_ROLES if e.settings.durability == "lossless" else (), False)
    for name, server in e.servers.items():
        for key, variable in server.variables.items():
            if key in wanted and variable.persisted is not None and is_on(variable.persisted) != wanted[key]:
                problem = (
                    f"SET PERSIST has stored {variable.name} = {variable.persisted}, which overrides the option file"
                )
                fix = [step("sql", name, statements.forget_persisted(server, key))]
                # The option file may be no better.
                fix = set_for_good(name, server, key, "1") if key in _SYNCS else fix
                opens_the_primary = key in READ_ONLY and not e.settings.managed and name not in e.replicas
                severity = _as_grave_as_the_promise(e)
                yield Finding("persisted", severity, name, problem, fix, safe=not opens_the_primary, variable=key)


def boot_unseen(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items():
        asked = (*_SYNCS, *(SEMI_SYNC_ROLES if e.settings.durability == "lossless" else ()))
        unseen = [server.variables[one].name for one in asked if e.at_boot(name, one) is None]
        unseen += ["read_only"] if not server.is_mysql and boots_read_only(server, e.options.get(name)) is None else []
        if unseen:
            problem = f"only its option files show how it boots, since {', '.join(unseen)} changed while it ran"
            fix = [
                step("shell", name, f"my_print_defaults mysqld server mariadb mariadbd > {name}.options"),
                step("by_hand", "this host", f"fetch that file, and add --options {name}={name}.options"),
            ]
            yield Finding("boot_unseen", "note", name, problem, fix)


def plugins(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items():
        if not server.is_mysql:
            continue
        # The two spellings cannot be mixed.
        is_old = bool(server.plugins & {"rpl_semi_sync_master", "rpl_semi_sync_slave"})
        pair = [f"rpl_semi_sync_{word}" for word in (("master", "slave") if is_old else ("source", "replica"))]
        needs: list[tuple[str, Severity, list[str], str]] = [
            ("semi_sync_plugins", _as_grave_as_the_promise(e), pair, "lossless durability"),
            ("clone_plugin", "warning", [] if e.settings.rebuild_command else ["clone"], "a rebuild"),
        ]
        for check, severity, wanted, purpose in needs:
            if missing := [one for one in wanted if one not in server.plugins]:
                fix = step("sql", name, *statements.unlogged(server, *map(statements.install_plugin, missing)))
                yield Finding(
                    check, severity, name, f"it lacks {' and '.join(missing)}, which {purpose} needs", [fix], safe=True
                )


CHECKS = (syncs, binlog_error_action, init_rpl_role, persisted, boot_read_only, boot_semi_sync, boot_unseen, plugins)
