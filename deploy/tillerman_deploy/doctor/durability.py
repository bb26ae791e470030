"""Checks of what a server keeps through a crash, and of how it comes back."""

from collections.abc import Iterator

from tillerman_deploy.boot import boots_read_only, is_on
from tillerman_deploy.doctor.findings import Finding, Severity, set_for_good
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step
from tillerman_mysql import statements
from tillerman_mysql.inspection import READ_ONLY, SEMI_SYNC_ROLES

_SYNCS = {"sync_binlog": "binlog", "innodb_flush_log_at_trx_commit": "redo log"}


def _as_grave_as_the_promise(estate: Estate) -> Severity:
    return "error" if estate.settings.durability == "lossless" else "warning"


def syncs(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        for variable, log in _SYNCS.items():
            now, then = server.value(variable), estate.at_boot(name, variable)
            if now != "1" or (then not in ("1", None) and server.variables[variable].persisted is None):
                state = f"{variable} is {now}" if now != "1" else f"{variable} will be {then} after a restart"
                problem = f"{state}, so a loss of power can take commits out of its {log}. Syncing makes commits slower"
                fix = set_for_good(name, server, variable, "1")
                yield Finding(
                    variable, _as_grave_as_the_promise(estate), name, problem, fix, fix[0].can_be_run, (variable,)
                )


def binlog_error_action(estate: Estate) -> Iterator[Finding]:
    variable = "binlog_error_action"
    for name, server in estate.servers.items():
        # An option file may give it by its number.
        is_so_at_boot = (estate.at_boot(name, variable) or "").upper() in ("IGNORE_ERROR", "0")
        if server.is_mysql and ((is_so := server.value(variable) == "IGNORE_ERROR") or is_so_at_boot):
            state = f"{variable} is IGNORE_ERROR" if is_so else f"{variable} will be IGNORE_ERROR after a restart"
            problem = f"{state}, so once its binlog cannot be written, commits go on unlogged and reach no replica"
            fix = set_for_good(name, server, variable, "ABORT_SERVER")
            yield Finding(variable, "error", name, problem, fix, safe=True, variables=(variable,))


def init_rpl_role(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        given = estate.options[name].values.get("init_rpl_role") if name in estate.options else None
        if server.truncates_binlog or (given or "").upper() == "SLAVE":
            problem = (
                "with init_rpl_role = SLAVE it drops an acknowledged commit after a crash, and uses its GTID again"
            )
            fix = [step("options", name, "init_rpl_role = MASTER"), step("restart", name)]
            yield Finding("init_rpl_role", "error", name, problem, fix)


def boot_read_only(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        verdict = boots_read_only(server, estate.options.get(name))
        if verdict or (verdict is None and not server.is_mysql):
            continue
        fix = step("options", name, "read_only = ON")
        if server.is_mysql:
            fix = step(
                "sql",
                name,
                *(statements.set_variable(server, variable, "ON", "PERSIST_ONLY") for variable in READ_ONLY),
            )
        problem = f"it {'may boot' if verdict is None else 'boots'} writable, and could come back as a second primary"
        problem += f". To have its option file read, add --options {name}=FILE" * (name not in estate.options)
        # Only a controller that manages the cluster opens a primary that has restarted.
        too_soon = not estate.settings.managed and name not in estate.replicas
        problem += ". Fix this once the mode is manual: until then nothing would open it" if too_soon else ""
        yield Finding("boot_read_only", "warning" if too_soon else "error", name, problem, [fix], safe=not too_soon)


def boot_semi_sync(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items() if estate.settings.durability == "lossless" else ():
        roles = [
            server.variables[role]
            for role in SEMI_SYNC_ROLES
            if role in server.variables and is_on(estate.at_boot(name, role))
        ]
        if in_file := [f"{variable.name} = OFF" for variable in roles if variable.persisted is None]:
            problem = "it boots with semi-sync on, so it could acknowledge unseen, or its applier could hang"
            yield Finding("boot_semi_sync", "error", name, problem, [step("options", name, *in_file)])


def persisted(estate: Estate) -> Iterator[Finding]:
    wanted = dict.fromkeys((*_SYNCS, *READ_ONLY), True)
    wanted |= dict.fromkeys(SEMI_SYNC_ROLES if estate.settings.durability == "lossless" else (), False)
    for name, server in estate.servers.items():
        for key, variable in server.variables.items():
            if key in wanted and variable.persisted is not None and is_on(variable.persisted) != wanted[key]:
                problem = (
                    f"SET PERSIST has stored {variable.name} = {variable.persisted}, which overrides the option file"
                )
                fix = [step("sql", name, statements.forget_persisted(server, key))]
                # The option file may be no better.
                fix = set_for_good(name, server, key, "1") if key in _SYNCS else fix
                opens_the_primary = key in READ_ONLY and not estate.settings.managed and name not in estate.replicas
                severity = _as_grave_as_the_promise(estate)
                yield Finding("persisted", severity, name, problem, fix, safe=not opens_the_primary, variables=(key,))


def boot_unseen(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        asked = (*_SYNCS, *(SEMI_SYNC_ROLES if estate.settings.durability == "lossless" else ()))
        unseen = [server.variables[variable].name for variable in asked if estate.at_boot(name, variable) is None]
        unseen += (
            ["read_only"] if not server.is_mysql and boots_read_only(server, estate.options.get(name)) is None else []
        )
        if unseen:
            problem = f"only its option files show how it boots, since {', '.join(unseen)} changed while it ran"
            fix = [
                step("shell", name, f"my_print_defaults mysqld server mariadb mariadbd > {name}.options"),
                step("by_hand", "this host", f"fetch that file, and add --options {name}={name}.options"),
            ]
            yield Finding("boot_unseen", "note", name, problem, fix)


def plugins(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        if not server.is_mysql:
            continue
        # The two spellings cannot be mixed.
        is_old = bool(server.plugins & {"rpl_semi_sync_master", "rpl_semi_sync_slave"})
        pair = [f"rpl_semi_sync_{word}" for word in (("master", "slave") if is_old else ("source", "replica"))]
        needs: list[tuple[str, Severity, list[str], str]] = [
            ("semi_sync_plugins", _as_grave_as_the_promise(estate), pair, "lossless durability"),
            ("clone_plugin", "warning", [] if estate.settings.rebuild_command else ["clone"], "a rebuild"),
        ]
        for check, severity, wanted, purpose in needs:
            if missing := [plugin for plugin in wanted if plugin not in server.plugins]:
                fix = step("sql", name, *statements.unlogged(server, *map(statements.install_plugin, missing)))
                yield Finding(
                    check, severity, name, f"it lacks {' and '.join(missing)}, which {purpose} needs", [fix], safe=True
                )


CHECKS = (syncs, binlog_error_action, init_rpl_role, persisted, boot_read_only, boot_semi_sync, boot_unseen, plugins)
