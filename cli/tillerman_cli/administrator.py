"""What the commands that work on the servers directly share: the settings file, and an administrator's login."""

import getpass
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_core.settings.controller import ClusterSettings, ControllerSettings
    from tillerman_deploy.admin import Administrator
    from tillerman_deploy.boot import Options

USUAL_FILES = (Path("/etc/tillerman/controller.toml"), Path("/etc/tillerman/agent.toml"))
EitherConfig = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="The controller's or an agent's; by default the one in /etc/tillerman."
    ),
]
AdminUser = Annotated[
    str | None,
    typer.Option(
        envvar="TILLERMAN_ADMIN_USER", help="An account with every privilege on the servers. Its password is asked for."
    ),
]
OptionFiles = Annotated[
    list[str] | None, typer.Option("--options", metavar="SERVER=FILE", help="A copy of that server's option file.")
]
Skip = Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Leave out the findings of this check.")]


def config_path(given: Path | None) -> Path:
    controller, agent = USUAL_FILES[0], Path(os.environ.get("TILLERMAN_AGENT_CONFIG") or USUAL_FILES[1])
    present = [path for path in (controller, agent) if path.exists()]
    if given is None and len(present) != 1:
        found = f"both {controller} and {agent} exist" if present else f"neither {controller} nor {agent} exists"
        raise UsageError(f"{found}; give --config")
    return given or present[0]


def ask_password(word: str, account: str) -> str:
    """Never an argument, which any user of the host could read."""
    variable = f"TILLERMAN_{word}_PASSWORD"
    if variable not in os.environ and not sys.stdin.isatty():
        raise UsageError(f"there is no terminal to ask on; set {variable} to the password of {account}")
    if variable not in os.environ:
        os.environ[variable] = getpass.getpass(f"The password of {account}: ")
    return os.environ[variable]


def administrator(user: str | None) -> "Administrator":
    from tillerman_deploy.admin import Administrator

    if not user:
        raise UsageError("give --admin-user, an account with every privilege on the database servers")
    return Administrator(user, ask_password("ADMIN", f"{user} on the database servers"))


def chosen_clusters(settings: "ControllerSettings", name: str | None) -> dict[str, "ClusterSettings"]:
    if name is not None and name not in settings.clusters:
        raise UsageError(f"the file has no cluster {name!r}; it has {', '.join(settings.clusters)}")
    return {name: settings.clusters[name]} if name else settings.clusters


def read_option_files(given: list[str] | None, clusters: dict[str, "ClusterSettings"]) -> dict[str, "Options"]:
    from tillerman_core.settings.load import read_text
    from tillerman_deploy.boot import parse_options

    known, options = [name for cluster in clusters.values() for name in cluster.servers], {}
    for server, _, path in (pair.partition("=") for pair in given or ()):
        if known.count(server) != 1 or not path:
            raise UsageError(f"--options takes SERVER=FILE for one cluster, where SERVER is one of {', '.join(known)}")
        options[server] = parse_options(read_text(Path(path), errors="replace"))
    return options
