"""Reads a settings file, and turns each mistake into one line that names the key and the fix."""

import codecs
import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from tillerman_core.errors import UsageError
from tillerman_core.settings.agent import AgentSettings
from tillerman_core.settings.controller import ControllerSettings
from tillerman_core.settings.tls import describe_plain_http

MAX_FILE_BYTES = 1 << 20
_MAX_MISTAKES_SHOWN = 10
_TYPE_ADVICE = {
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "list_type": "must be a list",
    "string_type": "must be text in quotes",
    "int_type": "must be a whole number, without quotes",
    "bool_type": "must be true or false, without quotes",
    "too_short": "must not be empty",
}

Settings = TypeVar("Settings", bound=BaseModel)
DaemonSettings = TypeVar("DaemonSettings", bound=ControllerSettings | AgentSettings)
Location = tuple[int | str, ...]


def load_settings(path: Path, model: type[Settings], home: Path | None = None) -> Settings:
    """`home` is where the file will be, for its relative paths and its credentials."""
    document, home = _read_toml(path), home or path
    try:
        return model.model_validate(
            document, context={"folder": home.absolute().parent, "credentials": credentials_of(home)}
        )
    except ValidationError as error:
        mistakes = _describe(error, model)[:_MAX_MISTAKES_SHOWN]
        raise UsageError("\n".join(f"{path}: {mistake}" for mistake in mistakes)) from None


def load_either(path: Path, home: Path | None = None) -> ControllerSettings | AgentSettings:
    """The kind with which the file has more keys in common."""
    keys = _read_toml(path).keys()
    is_agents = len(keys & AgentSettings.model_fields) > len(keys & ControllerSettings.model_fields)
    return load_settings(path, AgentSettings, home) if is_agents else load_settings(path, ControllerSettings, home)


def without_plain_http(settings: DaemonSettings, path: Path) -> DaemonSettings:
    """The same settings, or a refusal. Only for a daemon, since the commands that mend such a file have to read it."""
    for table, link in settings.http_links().items():
        if link.is_plain and not link.allow_plain_http:
            harm, fix = describe_plain_http(table)
            raise UsageError(f"{path}: {harm}; {fix}. To go on without TLS, set {table}.allow_plain_http = true")
    return settings


def credentials_of(path: Path) -> Path:
    return path.absolute().with_suffix(".credentials")


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the settings: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UsageError(f"{path}: a settings file may have at most 1 MiB")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding, errors)
    except UnicodeError:
        raise UsageError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}{_advise_on_syntax(text, str(error))}") from None


def _advise_on_syntax(text: str, complaint: str) -> str:
    """It names the key and never the value, which may be a secret."""
    lines, place = text.rstrip().split("\n"), re.search(r"at line (\d+)", complaint)
    line = lines[min(int(place[1]), len(lines)) - 1] if place else lines[-1]
    if not (entry := re.match(r"\s*([\w.-]+)\s*([=:])\s*(.?)", line)):
        return ""
    key, sign, start = entry.groups()
    if sign == ":":
        return f"; write = after {key}"
    if "overwrite" in complaint:
        return f"; {key} is set twice, so remove one"
    if "escape" in complaint.lower() or "hex value" in complaint:
        return f"; the value of {key} has a backslash, so put it in single quotes"
    if start and start in "\"'[{":
        return f"; check the quotes and brackets of {key}"
    return f"; put the value of {key} in straight double quotes, unless it is a number, true or false"


def _describe(error: ValidationError, model: type[BaseModel]) -> list[str]:
    lines: dict[Location, str] = {}
    meant: set[Location] = set()
    for item in error.errors():
        location = _trim(model, item["loc"])
        if item["type"] == "extra_forbidden":
            known = list(_section_at(model, location[:-1]).model_fields)
            if close := difflib.get_close_matches(str(location[-1]).lower(), known, n=1):
                meant.add((*location[:-1], close[0]))
                advice = f"is not a setting; did you mean {close[0]}?"
            else:
                advice = f"is not a setting; those allowed here are {', '.join(known)}"
        elif item["type"] == "missing":
            advice = "is missing; add it"
        else:
            plain = item["msg"].removeprefix("Value error, ").replace("Input should", "must")
            advice = _TYPE_ADVICE.get(item["type"], plain)
        # A value of two possible types fails once for each.
        lines[location] = f"{lines[location]}, or {advice}" if location in lines else advice
    return [
        f"{_dotted(location)} {advice}"
        for location, advice in lines.items()
        if not (location in meant and advice.startswith("is missing"))
    ]


def _trim(model: Any, location: Location) -> Location:
    """Drop the parts that pydantic adds to a location and that are no keys of the file."""
    kind = model
    for depth, key in enumerate(location):
        if key == "[key]" or kind is None:
            return location[:depth]
        kind = _child(kind, key)
    return location


def _section_at(model: Any, location: Location) -> Any:
    for key in location:
        model = _child(model, key)
    return model


def _child(kind: Any, key: int | str) -> Any:
    """The table or list type under `key`, or None for a plain value."""
    if get_origin(kind) in (dict, list):
        inner = get_args(kind)[-1]
    else:
        inner = kind.model_fields[key].annotation if key in kind.model_fields else None
    for option in (inner, *get_args(inner)):
        if get_origin(option) in (dict, list) or (isinstance(option, type) and issubclass(option, BaseModel)):
            return option
    return None


def _dotted(location: Location) -> str:
    text = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in location)
    return text.removeprefix(".") or "the file"
