"""The agent's settings file."""

import ipaddress
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, model_validator

from tillerman_core.settings.values import (
    TIMINGS,
    Address,
    Duration,
    FilePath,
    HostPort,
    Name,
    Secret,
    Section,
    TimingName,
    Token,
    matching,
    parse_address,
    parse_path,
)


def _ip_with_prefix(value: str) -> str:
    try:
        return str(ipaddress.ip_interface(value.replace("%", "?")))
    except ValueError:
        raise ValueError('must be an IP address with its prefix, such as "192.0.2.10/24"') from None


def _ip(value: str) -> str:
    try:
        return str(ipaddress.ip_address(value.replace("%", "?")))
    except ValueError:
        raise ValueError("must be an IP address") from None


def _socket_or_address(value: object, info: ValidationInfo) -> Path | Address:
    return parse_path(value, info) if "/" in str(value) else parse_address(value)


def _safe_for_keepalived(path: Path) -> Path:
    # keepalived has no way to quote these.
    if set(str(path)) & set("\"'$\\#!{}@*?[]"):
        raise ValueError("has a character that keepalived cannot quote; choose a plainer path")
    return path


Url = Annotated[
    str,
    matching(
        r"https?://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w./-]*)?",
        'a URL such as "http://192.0.2.5:7480"',
    ),
]
Hostgroup = Annotated[int, Field(ge=0, lt=2**31)]


class ControllerLinkSettings(Section):
    urls: Annotated[list[Url], Field(min_length=1)]
    token: Token


class ProxysqlSettings(Section):
    admin: HostPort = Address("127.0.0.1", 6032)
    admin_user: str
    admin_password: Secret
    client: HostPort = Address("127.0.0.1", 6033)
    probe_user: str
    probe_password: Secret


class HaproxySettings(Section):
    admin: Annotated[Path | Address, PlainValidator(_socket_or_address)] = Path("/run/haproxy/admin.sock")
    client: HostPort = Address("127.0.0.1", 3306)


class AgentClusterSettings(Section):
    user: str
    password: Secret
    writer_hostgroup: Hostgroup | None = None
    reader_hostgroup: Hostgroup | None = None
    writer_backend: Name | None = None
    reader_backend: Name | None = None


class KeepalivedSettings(Section):
    address: Annotated[str, AfterValidator(_ip_with_prefix)]
    interface: Annotated[str, matching(r"[A-Za-z0-9_.-]{1,15}", "the name of a network interface")]
    router_id: Annotated[int, Field(ge=1, le=255)]
    peers: list[Annotated[str, AfterValidator(_ip)]] = Field(default_factory=list)
    preferred_holder: Name | None = None
    run_dir: Annotated[FilePath, AfterValidator(_safe_for_keepalived)] = Path("/run/tillerman")

    @property
    def ip(self) -> str:
        return self.address.split("/")[0]


class AgentSettings(Section):
    name: Name
    timing: TimingName = "steady"
    frozen_after: Annotated[Duration, Field(ge=0.1)] | None = None
    state_dir: FilePath = Path("/var/lib/tillerman")
    controller: ControllerLinkSettings
    proxysql: ProxysqlSettings | None = None
    haproxy: HaproxySettings | None = None
    keepalived: KeepalivedSettings | None = None
    clusters: Annotated[dict[Name, AgentClusterSettings], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.proxysql is None) == (self.haproxy is None):
            raise ValueError("needs exactly one of the tables [proxysql] and [haproxy]")
        kind = "hostgroup" if self.proxysql else "backend"
        owners: dict[int | str, str] = {}
        for name, cluster in self.clusters.items():
            for side in ("writer", "reader"):
                key = f"clusters.{name}.{side}_{kind}"
                group = getattr(cluster, f"{side}_{kind}")
                if group is None:
                    raise ValueError(f"needs {key}")
                if (owner := owners.setdefault(group, key)) != key:
                    raise ValueError(f"gives {kind} {group} to both {owner} and {key}; each needs its own")
        return self

    @property
    def probe_timeout(self) -> float:
        return self.frozen_after or TIMINGS[self.timing].frozen_after

    @property
    def advert_interval(self) -> float:
        return TIMINGS[self.timing].advert_interval

    @property
    def client_address(self) -> Address:
        proxy = self.proxysql or self.haproxy
        assert proxy is not None
        return proxy.client
