"""`tillerman doctor` and `tillerman config check`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_cli import administrator, talk
from tillerman_cli.administrator import AdminUser, EitherConfig, OptionFiles, Skip
from tillerman_cli.output import AsJson, Document, print_json, reporting_errors, with_json
from tillerman_cli.talk import AnyCluster, Yes
from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_deploy.doctor.findings import Finding
    from tillerman_deploy.doctor.host import HostDoctor
    from tillerman_deploy.doctor.servers import ControllerDoctor, ServerDoctor

    Doctor = ControllerDoctor | ServerDoctor | HostDoctor

config = typer.Typer(help="Settings files.", no_args_is_help=True)


@config.command()
@with_json
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The controller's or an agent's.")],
    home: Annotated[
        Path | None, typer.Option("--as", metavar="FILE", help="Read it as if it were in this place.")
    ] = None,
) -> Document:
    """Read a settings file and its secrets as the daemon would, and connect to nothing."""
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_either, without_plain_http
    from tillerman_service.notifier import checked

    settings = without_plain_http(checked(load_either(file, home), file), file)
    if isinstance(settings, AgentSettings):
        print(f"{file} is valid: agent {settings.name}, with {settings.proxy_kind} for {', '.join(settings.clusters)}.")
        return {"daemon": "agent", "clusters": list(settings.clusters)}
    print(f"{file} is valid: a controller on {settings.api.listen}.")
    for name, cluster in settings.clusters.items():
        limits = f"failure_timeout {cluster.failure_timeout:g} s, max_lag {cluster.max_lag:g} s"
        print(f"  {name}: {cluster.mode}, {cluster.durability}, {len(cluster.servers)} servers, {limits}")
    return {"daemon": "controller", "clusters": list(settings.clusters)}


_CLUSTERS_AT_ONCE = 25


def doctor(
    cluster: AnyCluster = None,
    config: EitherConfig = None,
    admin_user: AdminUser = None,
    options: OptionFiles = None,
    keepalived: Annotated[Path, typer.Option(metavar="FILE", help="keepalived's main file, on a proxy host.")] = Path(
        "/etc/keepalived/keepalived.conf"
    ),
    skip: Skip = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Show the fixes that are safe online, ask, and apply them.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Check what the promises rest on: the servers with the controller's file, and this host with an agent's."""
    import asyncio

    unused = set(skip or ())

    async def examine(examiners: "Sequence[Doctor]") -> dict["Doctor", list["Finding"]]:
        # Most of an examination is a wait for the heartbeat to advance.
        turns = asyncio.Semaphore(_CLUSTERS_AT_ONCE)

        async def in_turn(examiner: "Doctor") -> list["Finding"]:
            async with turns:
                findings = await examiner.examine()
            unused.difference_update(item.check for item in findings)
            return [item for item in findings if item.check not in (skip or ())]

        return dict(zip(examiners, await asyncio.gather(*map(in_turn, examiners)), strict=True))

    with reporting_errors(as_json):
        if fix and as_json:
            raise UsageError("--fix shows its changes as text; leave --json out")
        doctors = _doctors(administrator.config_path(config), cluster, admin_user, options, keepalived)
        found = asyncio.run(examine(doctors))
    for name in sorted(unused):
        print(f"--skip {name!r} left nothing out: no finding has that name.", file=sys.stderr)
    if as_json:
        print_json(
            {"findings": [_document(examiner.subject, item) for examiner in doctors for item in found[examiner]]}
        )
    for host_doctor in doctors if not as_json else ():
        if fix and (safe := [item for item in found[host_doctor] if item.safe]) and hasattr(host_doctor, "treat"):
            _show_plan(safe)
            talk.go_on(dry_run=False, yes=yes)
            asyncio.run(host_doctor.treat(safe))
            print("Done. What is left:\n")
            found |= asyncio.run(examine([host_doctor]))
        _show(host_doctor.subject, found[host_doctor])
    raise typer.Exit(any(item.severity == "error" for items in found.values() for item in items))


def _doctors(
    path: Path, cluster: str | None, admin_user: str | None, options: list[str] | None, keepalived: Path
) -> "Sequence[Doctor]":
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_either
    from tillerman_deploy.doctor.host import HostDoctor
    from tillerman_deploy.doctor.servers import ControllerDoctor, ServerDoctor

    settings = load_either(path)
    if isinstance(settings, AgentSettings):
        return [HostDoctor(path, settings, keepalived)]
    clusters = administrator.chosen_clusters(settings, cluster)
    files, admin = administrator.read_option_files(options, clusters), administrator.administrator(admin_user)
    return [
        ControllerDoctor(settings),
        *(ServerDoctor(path, name, cluster_settings, admin, files) for name, cluster_settings in clusters.items()),
    ]


def _document(subject: str, finding: "Finding") -> dict[str, object]:
    fields = {key: getattr(finding, key) for key in ("check", "severity", "where", "problem", "safe")}
    return {
        "subject": subject,
        **fields,
        "fix": [step.document() for step in finding.fix],
    }


def _show_plan(findings: Sequence["Finding"]) -> None:
    from tillerman_deploy import steps

    print("These fixes are safe online:\n")
    for finding in findings:
        print(steps.printable(f"{finding.check} on {finding.where}: {finding.problem}."))
        print(steps.describe([step for step in finding.fix if step.can_be_run], indent="    "))
        for left in (step for step in finding.fix if not step.can_be_run):
            print(f"    and this is left to you:\n{steps.describe([left], indent='    ')}")
        print()


def _show(subject: str, findings: Sequence["Finding"]) -> None:
    from tillerman_deploy import steps

    severities = ("error", "warning", "note")
    for finding in sorted(findings, key=lambda found: severities.index(found.severity)):
        print(steps.printable(f"{finding.severity}: {finding.check} on {finding.where}: {finding.problem}."))
        print(steps.describe(finding.fix, indent="    "), end="\n\n")
    counts = [
        f"{count} {word}(s)" for word in severities if (count := sum(found.severity == word for found in findings))
    ]
    safe = sum(found.safe for found in findings)
    print(f"{subject}: {', '.join(counts) or 'nothing found'}." + f" --fix applies {safe} of the fixes." * bool(safe))
