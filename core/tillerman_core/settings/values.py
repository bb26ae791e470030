"""The kinds of value that settings files share."""

import ipaddress
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    WithJsonSchema,
)

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_NUMBER, _UNIT = r"[0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}", "|".join(sorted(_UNITS, key=len, reverse=True))
_DURATION = f"^ *(?:{_NUMBER}|(?:(?:{_NUMBER}) *(?:{_UNIT}) *){{1,5}}) *$"
_LONGEST_DURATION = 30 * 86400
_LONGEST_SECRET = 4096


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, hide_input_in_errors=True)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Timing:
    failure_timeout: float
    evict_after: float
    degrade_after: float
    max_lag: float
    ramp: float
    frozen_after: float
    advert_interval: float

    @property
    def beat_interval(self) -> float:
        """Each beat is a commit on the primary, so ten span max_lag and no more."""
        return self.max_lag / 10


TimingName = Literal["steady", "fast"]
TIMINGS: dict[TimingName, Timing] = {
    "steady": Timing(
        failure_timeout=5, evict_after=10, degrade_after=10, max_lag=5, ramp=30, frozen_after=2, advert_interval=0.5
    ),
    "fast": Timing(
        failure_timeout=1, evict_after=3, degrade_after=5, max_lag=1, ramp=3, frozen_after=0.4, advert_interval=0.1
    ),
}


def parse_duration(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and re.fullmatch(_DURATION, value):
        parts = re.findall(f"({_NUMBER}) *({_UNIT})?", value)
        seconds = sum(float(number) * _UNITS[unit or "s"] for number, unit in parts)
    else:
        raise ValueError('must be a duration, such as "500ms", "90s", "1h30m" or "7d"')
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise ValueError("must be between 0 and 30d")
    return float(seconds)


def parse_host(host: str) -> str:
    bare = host.removeprefix("[").removesuffix("]")
    # The resolver would read 192.0.2.011 as 192.0.2.9, and 192.0.2 as 192.0.0.2.
    if re.fullmatch(r"[0-9.]+", bare):
        try:
            return str(ipaddress.IPv4Address(bare))
        except ValueError:
            raise ValueError("is no IPv4 address: that has four numbers from 0 to 255, with no leading 0") from None
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,62}(\.[A-Za-z0-9_-]{1,63}){0,30}\.?", bare):
        return bare
    if re.fullmatch(r"[0-9A-Fa-f:.]+", bare):
        try:
            return str(ipaddress.IPv6Address(bare))
        except ValueError:
            pass
    raise ValueError("must be a host name or an IP address, without a port")


def parse_address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    match = re.fullmatch(r"(\[[^\]]+\]|[^:]+):([0-9]{1,5})", value) if isinstance(value, str) else None
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError('must be "HOST:PORT", such as "127.0.0.1:7480" or "[::1]:7480"')
    return Address(parse_host(match[1]), int(match[2]))


def parse_path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not str(value) or not str(value).isprintable():
        raise ValueError("must be a path")
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / value


def _read_secret(value: object, info: ValidationInfo) -> SecretStr:
    match value:
        case str():
            text = value
        case {"env": str(name), **rest} if not rest:
            if name not in os.environ:
                raise ValueError(f"names the environment variable {name}, which is not set")
            text = os.environ[name]
        case {"file": str(name), **rest} if not rest:
            text = _read_secret_file(parse_path(name, info))
        case {"credential": name, **rest} if not rest:
            text = _read_secret_file(credential_path(name, info))
        case _:
            raise ValueError('must be text in quotes, { file = "PATH" }, { env = "NAME" } or { credential = "NAME" }')
    if len(text) > _LONGEST_SECRET:
        raise ValueError(f"is longer than {_LONGEST_SECRET} characters")
    return SecretStr(text)


def credential_path(name: object, info: ValidationInfo) -> Path:
    """systemd hands a service copies of the files in a folder that only root can read."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name)):
        raise ValueError('must be { credential = "NAME" }, with the name of a file and no folder')
    folder: Path = (info.context or {}).get("credentials", Path())
    if not (copies := os.environ.get("CREDENTIALS_DIRECTORY")):
        return folder / name
    if not os.access(copy := Path(copies, f"tillerman_{name}"), os.F_OK):
        raise ValueError(f"names the credential {name}; put it into {folder}, and restart the service")
    return copy


def _read_secret_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_SECRET + 3).rstrip("\r\n")
    except OSError as error:
        raise ValueError(f"names the file {path}, which cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"names the file {path}, which is not UTF-8 text") from None
    if not text:
        raise ValueError(f'names the file {path}, which is empty; fill it, or write "" for an account with no password')
    return text


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{16,}", token.get_secret_value()):
        raise ValueError("needs 16 or more ASCII characters and no spaces; `openssl rand -hex 24` makes one")
    return token


def _check_url(url: str) -> str:
    if not (match := re.fullmatch(r"https?://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w./-]*)?", url)):
        raise ValueError('must be a URL such as "https://192.0.2.5:7480"')
    parse_host(match[1])
    return url


def matching(pattern: str, description: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {description}")
        return value

    return AfterValidator(check)


def at_least(seconds: float) -> AfterValidator:
    def check(value: float) -> float:
        if value < seconds:
            raise ValueError(f"must be {seconds * 1000:g}ms or more")
        return value

    return AfterValidator(check)


_DURATION_SCHEMA = {
    "description": 'Seconds, or text such as "500ms" or "1h30m"; at most 30 days',
    "anyOf": [
        {"type": "number", "minimum": 0, "maximum": _LONGEST_DURATION},
        {"type": "string", "pattern": _DURATION},
    ],
}
Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_DURATION_SCHEMA)]
Host = Annotated[str, AfterValidator(parse_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
HostPort = Annotated[Address, PlainValidator(parse_address)]
FilePath = Annotated[Path, PlainValidator(parse_path)]
Secret = Annotated[SecretStr, PlainValidator(_read_secret)]
Token = Annotated[Secret, AfterValidator(_check_token)]
_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
Name = Annotated[
    str,
    matching(_NAME, "at most 63 letters, digits, '_', '.' or '-'"),
    WithJsonSchema({"type": "string", "pattern": f"^{_NAME}$"}),
]
Command = Annotated[list[Annotated[str, matching(r"[^\x00]*", "text")]], Field(min_length=1)]
TableName = Annotated[str, matching(r"[A-Za-z0-9_]{1,64}\.[A-Za-z0-9_]{1,64}", '"SCHEMA.TABLE"')]
Severity = Literal["info", "notice", "warning", "page"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
Url = Annotated[str, AfterValidator(_check_url)]
WebUrl = Annotated[str, matching(r"https?://[^\s/@#?]+(/[^\s#?]*)?", "an http or https URL with no login in it")]


class TargetSettings(Section):
    url: Secret
    min_severity: Severity | None = None
    clusters: Annotated[list[Name], Field(min_length=1)] | None = None


class AlertSettings(Section):
    urls: Annotated[list[Secret], Field(max_length=16)] = []
    min_severity: Severity = "notice"
    targets: Annotated[dict[Name, TargetSettings], Field(max_length=16)] = {}
    page_url: WebUrl | None = None

    def by_name(self) -> dict[str, TargetSettings]:
        plain = {f"urls[{number}]": url for number, url in enumerate(self.urls, start=1)}
        return {name: TargetSettings.model_construct(url=url) for name, url in plain.items()} | self.targets

    def recipients(self, severity: Severity, clusters: Collection[str]) -> list[str]:
        return [
            name
            for name, target in self.by_name().items()
            if SEVERITIES.index(severity) >= SEVERITIES.index(target.min_severity or self.min_severity)
            and (target.clusters is None or any(cluster in clusters for cluster in target.clusters))
        ]

    def check_clusters_are(self, known: Collection[str]) -> None:
        """A misspelt name would send a cluster's pages nowhere."""
        for name, target in self.targets.items():
            if unknown := [cluster for cluster in target.clusters or () if cluster not in known]:
                key = f"alerts.targets.{name}.clusters"
                raise ValueError(f"has no cluster {unknown[0]}, which {key} names; it has {', '.join(known)}")
