"""Reads the keepalived instance that tillerman's will replace. Each of its lines is kept, named, or refused."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tillerman_core.errors import UsageError
from tillerman_keepalived import conf

_IN_THE_SETTINGS = (*conf.ADDRESS_BLOCKS, "interface", "virtual_router_id", "unicast_peer")
# These do not decide which host holds the address, so they work beside the agent.
_CARRIED_OVER = re.compile(r"notify\w*|virtual_routes|virtual_rules|garp_\w+|smtp_alert|promote_secondaries|debug")
_REPLACED = re.compile(
    r"state|priority|advert_int|version|authentication|(no)?preempt|preempt_delay|strict_mode|(unicast|mcast)_src_ip"
    r"|track_(script|file|process|interface)|higher_prio_send_advert"
)
_OPTIONS_WITH_A_VALUE = ("dev", "label", "scope", "brd", "broadcast", "peer", "min_ttl", "max_ttl")
_BY_HAND = "leave --keepalived out, and write [keepalived] by hand"


@dataclass(frozen=True)
class FoundAddress:
    addresses: list[str]
    interface: str
    router_id: int
    # With unicast, those of the host whose file was read.
    peers: list[str]
    own_lines: list[str]
    notes: list[str]

    def peers_by_host(self, ips: Mapping[str, set[str]]) -> dict[str, list[str]]:
        """`ips` has every address of each host. Peers that do not hear one another would each hold the address."""
        if not self.peers:
            return {}
        is_ipv6 = ":" in self.peers[0]
        own = {}
        for name, all_of_it in ips.items():
            usable = [ip for ip in sorted(all_of_it) if (":" in ip if is_ipv6 else re.fullmatch(r"[\d.]+", ip))]
            own[name] = next((ip for ip in usable if ip in self.peers), None) or next(iter(usable), "")
        if not all(own.values()) or not set(self.peers) <= set(own.values()):
            raise UsageError(f"keepalived's peers are {', '.join(self.peers)}; give each --proxy by its VRRP address")
        return {name: [ip for other, ip in own.items() if other != name] for name in own}


def read_floating_ip(path: Path, wanted: str | None) -> FoundAddress:
    tree = conf.read(path)
    instances = [
        entry
        for entry in tree.all("vrrp_instance")
        if entry.addresses and (wanted is None or wanted in (address.split("/")[0] for address in entry.addresses))
    ]
    if len(instances) != 1:
        found = (
            f"has the instances {', '.join(entry.name for entry in instances)}" if instances else "has no such instance"
        )
        raise UsageError(f"{path} {found}; name the floating IP with --vip, and check that its includes are here too")
    [instance] = instances
    interface, router_id = instance.value("interface"), instance.value("virtual_router_id") or ""
    if not interface or not router_id.isdecimal():
        raise UsageError(f"{instance.place}: the instance needs an interface and a virtual_router_id")
    if obstacles := list(_obstacles(tree, instance, interface)):
        raise UsageError(
            f"{'; '.join(obstacles)}. Take that out of this copy of the file to go without it, or {_BY_HAND}"
        )
    return FoundAddress(
        instance.addresses,
        interface,
        int(router_id),
        [peer.split("/")[0] for peer in instance.items("unicast_peer")],
        [line for entry in instance.children if _CARRIED_OVER.fullmatch(entry.words[0]) for line in entry.lines()],
        list(_notes(instance)),
    )


def _obstacles(tree: conf.Entry, instance: conf.Entry, interface: str) -> Iterator[str]:
    for entry in instance.children:
        keyword = entry.words[0]
        if not (keyword in _IN_THE_SETTINGS or _CARRIED_OVER.fullmatch(keyword) or _REPLACED.fullmatch(keyword)):
            yield f"{entry.place}: tillerman's instance cannot have {keyword}"
    for line in instance.lines_in(*conf.ADDRESS_BLOCKS):
        if (device := _options(line).get("dev", interface)) != interface:
            yield f"{line.place}: the address is on {device}, and tillerman keeps it where VRRP runs, on {interface}"
    for group in tree.all("vrrp_sync_group"):
        if any(instance.name in line.words for line in group.lines_in("group")):
            yield f"{group.place}: the vrrp_sync_group {group.name} would no longer move with the address"


def _notes(instance: conf.Entry) -> Iterator[str]:
    keywords = dict.fromkeys(entry.words[0] for entry in instance.children)
    if kept := list(filter(_CARRIED_OVER.fullmatch, keywords)):
        yield f"Each agent's keepalived.own_lines has keepalived's {', '.join(kept)}. Correct any that differ by host."
    if replaced := list(filter(_REPLACED.fullmatch, keywords)):
        yield f"The agents choose the holder, so tillerman's instance does without your {', '.join(replaced)}."
    for line in instance.lines_in(*conf.ADDRESS_BLOCKS, "unicast_peer"):
        if dropped := [f"{option} {value}".strip() for option, value in _options(line).items() if option != "dev"]:
            yield f"{line.place}: {line.words[0]} will be used without {', '.join(dropped)}."


def _options(address: conf.Entry) -> dict[str, str]:
    """Of a line such as `192.0.2.9/24 dev eth0 label eth0:1 no_track`."""
    words = iter(address.words[1:])
    return {word: next(words, "") if word in _OPTIONS_WITH_A_VALUE else "" for word in words}
