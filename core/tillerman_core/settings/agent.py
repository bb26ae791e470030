"""The agent's settings file."""

import ipaddress
import re
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from tillerman_core.expiry import Expiries
from tillerman_core.proxy import Places
from tillerman_core.route import DEFAULT_GROUP
from tillerman_core.settings.tls import HttpSection, ServerTls, expiries_of
from tillerman_core.settings.values import (
    TIMINGS,
    Address,
    AlertSettings,
    Duration,
    FilePath,
    HostPort,
    Name,
    Secret,
    Section,
    TableName,
    TimingName,
    Token,
    Url,
    at_least,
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


Hostgroup = Annotated[int, Field(ge=0, lt=2**31)]
Ip = Annotated[str, AfterValidator(_ip)]
ProxyKind = Literal["proxysql", "maxscale", "haproxy"]
DEFAULT_STATE_DIR = Path("/var/lib/tillerman")
# What each proxy calls a place that servers are routed through.
_PLACE_WORDS: dict[ProxyKind, str] = {"proxysql": "hostgroup", "maxscale": "service", "haproxy": "backend"}


class ControllerLinkSettings(HttpSection):
    urls: Annotated[list[Url], Field(min_length=1, max_length=9)]
    token: Token

    def http_urls(self) -> list[str]:
        return self.urls


class ProxysqlSettings(Section):
    admin: HostPort = Address("127.0.0.1", 6032)
    admin_user: str
    admin_password: Secret
    client: HostPort = Address("127.0.0.1", 6033)
    probe_user: str
    probe_password: Secret
    heartbeat_view: TableName | Literal[False] = "meta.heartbeat_latest"


class MaxscaleSettings(HttpSection):
    admin: Url = "http://127.0.0.1:8989"
    admin_user: str
    admin_password: Secret
    client: HostPort = Address("127.0.0.1", 3306)

    def http_urls(self) -> list[str]:
        return [self.admin]


class HaproxySettings(Section):
    admin: Annotated[Path | Address, PlainValidator(_socket_or_address)] = Path("/run/haproxy/admin.sock")
    client: HostPort = Address("127.0.0.1", 3306)


class AgentClusterSettings(Section):
    user: str
    password: Secret
    tls: ServerTls = None
    writer_hostgroup: Hostgroup | None = None
    reader_hostgroup: Hostgroup | None = None
    writer_backend: Name | None = None
    reader_backend: Name | None = None
    monitor: Name | None = None
    writer_service: Name | None = None
    reader_service: Name | None = None
    reader_groups: dict[Name, Hostgroup | Name] = {}

    def places(self, kind: ProxyKind) -> Places[Any]:
        writer, reader = (getattr(self, f"{side}_{_PLACE_WORDS[kind]}") for side in ("writer", "reader"))
        # One MaxScale service may split the reads from the writes itself.
        reader = writer if kind == "maxscale" and reader is None else reader
        return Places(writer, {DEFAULT_GROUP: reader} | self.reader_groups)


def _stay_in_the_instance(lines: list[str]) -> list[str]:
    braces = (token for line in lines for token in re.findall(r'"[^"]*"|[#!].*|[{}]', line) if token in ("{", "}"))
    depths = list(accumulate((1 if brace == "{" else -1 for brace in braces), initial=0))
    if min(depths) < 0 or depths[-1]:
        raise ValueError("has a brace with no partner")
    return lines


class KeepalivedSettings(Section):
    address: Annotated[
        list[Annotated[str, AfterValidator(_ip_with_prefix)]],
        BeforeValidator(lambda given: given if isinstance(given, list) else [str(given)]),
        Field(min_length=1, max_length=16),
    ]
    interface: Annotated[str, matching(r"[A-Za-z0-9_.-]{1,15}", "the name of a network interface")]
    router_id: Annotated[int, Field(ge=1, le=255)]
    peers: list[Ip] = Field(default_factory=list)
    source: Ip | None = None
    preferred_holder: Name | None = None
    own_lines: Annotated[
        list[Annotated[str, matching(r"[^\x00-\x1f]{1,500}", "one line")]],
        Field(max_length=100),
        AfterValidator(_stay_in_the_instance),
    ] = []
    run_dir: Annotated[FilePath, AfterValidator(_safe_for_keepalived)] = Path("/run/tillerman")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.ips)) < len(self.ips):
            raise ValueError("has the same address twice; remove one")
        if any((":" in other) != self.is_ipv6 for other in [*self.peers, *filter(None, [self.source])]):
            family = "IPv6" if self.is_ipv6 else "IPv4"
            raise ValueError(f"speaks VRRP in the family of its first address, so peers and source must be {family}")
        return self

    @property
    def ips(self) -> list[str]:
        return [address.split("/")[0] for address in self.address]

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.address[0]


class CheckSettings(Section):
    listen: HostPort = Address("127.0.0.1", 7481)


class LocalSettings(BaseModel):
    """What a command on the proxy host needs of the agent's file. It reads no secret."""

    name: Name
    state_dir: FilePath = DEFAULT_STATE_DIR
    clusters: dict[Name, Any]


class AgentSettings(Section):
    name: Name
    site: Name | None = None
    timing: TimingName = "steady"
    frozen_after: Annotated[Duration, at_least(0.1)] | None = None
    state_dir: FilePath = DEFAULT_STATE_DIR
    controller: ControllerLinkSettings
    proxysql: ProxysqlSettings | None = None
    maxscale: MaxscaleSettings | None = None
    haproxy: HaproxySettings | None = None
    keepalived: KeepalivedSettings | None = None
    checks: CheckSettings | None = None
    alerts: AlertSettings = AlertSettings()
    clusters: Annotated[dict[Name, AgentClusterSettings], Field(min_length=1)]

    def http_links(self) -> dict[str, HttpSection]:
        return {"controller": self.controller, **({"maxscale": self.maxscale} if self.maxscale else {})}

    def expiries(self) -> Expiries:
        links, clusters = self.http_links().values(), self.clusters.values()
        return expiries_of([*(link.tls for link in links), *(cluster.tls for cluster in clusters)])

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _PLACE_WORDS) != 1:
            raise ValueError("needs exactly one of the tables [proxysql], [maxscale] and [haproxy]")
        self.alerts.check_clusters_are(self.clusters)
        owners: dict[tuple[str, object], str] = {}
        for name, cluster in self.clusters.items():
            if DEFAULT_GROUP in cluster.reader_groups:
                raise ValueError(f"has clusters.{name}.reader_groups.default; that is reader_{self._place_word}")
            if self.maxscale and cluster.reader_groups and not cluster.reader_service:
                raise ValueError(f"needs clusters.{name}.reader_service, since it has reader_groups")
            for key, (word, place) in self._places_by_key(cluster).items():
                key = f"clusters.{name}.{key}"
                if place is None:
                    raise ValueError(f"needs {key}")
                if isinstance(place, int) != (word == "hostgroup"):
                    raise ValueError(f"needs the {'number' if word == 'hostgroup' else 'name'} of a {word} for {key}")
                if (owner := owners.setdefault((word, place), key)) != key:
                    raise ValueError(f"gives {word} {place} to both {owner} and {key}; each needs its own")
        return self

    def _places_by_key(self, cluster: AgentClusterSettings) -> dict[str, tuple[str, object]]:
        word, places = self._place_word, cluster.places(self.proxy_kind)
        found: dict[str, tuple[str, object]] = {f"writer_{word}": (word, places.writer)}
        if self.maxscale:
            found["monitor"] = ("monitor", cluster.monitor)
        if not self.maxscale or cluster.reader_service:
            found[f"reader_{word}"] = (word, places.readers[DEFAULT_GROUP])
        return found | {f"reader_groups.{group}": (word, place) for group, place in cluster.reader_groups.items()}

    @property
    def _place_word(self) -> str:
        return _PLACE_WORDS[self.proxy_kind]

    @property
    def proxy_kind(self) -> ProxyKind:
        return next(kind for kind in _PLACE_WORDS if getattr(self, kind))

    def places(self) -> dict[str, Places[Any]]:
        return {name: cluster.places(self.proxy_kind) for name, cluster in self.clusters.items()}

    @property
    def probe_timeout(self) -> float:
        return self.frozen_after or TIMINGS[self.timing].frozen_after

    @property
    def advert_interval(self) -> float:
        return TIMINGS[self.timing].advert_interval

    @property
    def client_address(self) -> Address:
        proxy = self.proxysql or self.maxscale or self.haproxy
        assert proxy is not None
        return proxy.client
