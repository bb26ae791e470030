"""`tillerman controller`."""

from pathlib import Path
from typing import Annotated

import typer

from tillerman_cli.agent_commands import LogFormat

Config = Annotated[Path, typer.Option(metavar="FILE", help="The TOML settings file.")]


def controller(config: Config, log_format: LogFormat = "text") -> None:
    """Run the controller."""
    from tillerman_controller.daemon import Controller
    from tillerman_core.settings.controller import ControllerSettings
    from tillerman_core.settings.load import load_settings, without_plain_http
    from tillerman_service.daemon import run_daemon
    from tillerman_service.notifier import checked

    def load() -> ControllerSettings:
        return without_plain_http(checked(load_settings(config, ControllerSettings), config), config)

    run_daemon(load, Controller, log_format)
