"""Reads a settings file, and turns each mistake into one line that names the key and the fix."""

import codecs
import difflib
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from tillerman_core.errors import UsageError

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
Location = tuple[int | str, ...]


def load_settings(path: Path, model: type[Settings]) -> Settings:
    document = _read_toml(path)
    try:
        return model.model_validate(document, context={"folder": path.absolute().parent})
    except ValidationError as error:
        mistakes = _describe(error, model)[:_MAX_MISTAKES_SHOWN]
        raise UsageError("\n".join(f"{path}: {mistake}" for mistake in mistakes)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the settings: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UsageError(f"{path}: a settings file may have at most 1 MiB")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return tomllib.loads(raw.decode(encoding))
    except UnicodeError:
        raise UsageError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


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
