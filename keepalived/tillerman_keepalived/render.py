"""keepalived's settings for one proxy host."""

import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tillerman_core.errors import UsageError
from tillerman_core.settings.agent import AgentSettings, KeepalivedSettings
from tillerman_keepalived import conf, track

INCLUDE_NAME = "tillerman.conf"
SCRIPT_NAME = "tillerman-check"


def render(settings: AgentSettings, folder: Path) -> dict[str, str]:
    """The files to put in `folder`, by name: an include file, and the script that it names."""
    if settings.keepalived is None:
        raise UsageError("the agent's settings have no [keepalived] table; add one")
    if set(str(folder)) & set("\"'$\\#!{}@*?[]\n"):
        raise UsageError(f"keepalived cannot quote the path {str(folder)!r}; choose a plainer one")
    templates = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["shell"] = lambda value: shlex.quote(str(value))
    keepalived = settings.keepalived
    advertised = [address for address in keepalived.address if (":" in address) == keepalived.is_ipv6]
    values = {"settings": settings, "keepalived": keepalived, "track": track, "script": folder / SCRIPT_NAME}
    values |= {"advertised": advertised, "others": [ip for ip in keepalived.address if ip not in advertised]}
    return {name: templates.get_template(f"{name}.j2").render(values) for name in (INCLUDE_NAME, SCRIPT_NAME)}


def write(settings: AgentSettings, folder: Path, to_be_in: Path | None = None) -> None:
    files = render(settings, to_be_in or folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / SCRIPT_NAME).chmod(0o755)


def clashes(settings: KeepalivedSettings, folder: Path) -> list[str]:
    """Where the other settings files in `folder` use our VRRP id or one of our addresses."""
    found = []
    for path in sorted(folder.rglob("*.conf")):
        if path.name != INCLUDE_NAME and path.is_file():
            instances = conf.read(path, follow_includes=False).all("vrrp_instance")
            found += [f"{entry.place} has {shared} too" for entry in instances for shared in in_common(settings, entry)]
    return found


def in_common(settings: KeepalivedSettings, instance: conf.Entry) -> list[str]:
    same_id = instance.value("virtual_router_id") == str(settings.router_id)
    ips = [ip for address in instance.addresses if (ip := address.split("/")[0]) in settings.ips]
    return [f"virtual_router_id {settings.router_id}"] * same_id + [f"the address {ip}" for ip in ips]
