"""`tls init`: turns TLS on in settings that were written without it. What a person has set up is left."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomlkit
from cryptography import x509

from tillerman_agent.state import state_file
from tillerman_controller.rules import membership
from tillerman_controller.store.opening import hand_to_the_service, opened
from tillerman_core.errors import UsageError
from tillerman_core.settings.agent import AgentClusterSettings, AgentSettings
from tillerman_core.settings.controller import ClusterSettings, ControllerSettings
from tillerman_core.settings.load import credentials_of, read_text
from tillerman_core.settings.tls import is_loopback
from tillerman_core.settings.values import Address
from tillerman_deploy.tls import authority, names, servers
from tillerman_deploy.tls.authority import CA, CA_KEY, Authority
from tillerman_deploy.tls.changes import Changes
from tillerman_deploy.tls.servers import Trust
from tillerman_mysql.connection import Login


async def of_controller(path: Path, settings: ControllerSettings, more_hosts: Sequence[str]) -> Changes:
    changes, document, folder, api = Changes(), tomlkit.parse(read_text(path)), path.parent, settings.api
    has_no_authority = not ((folder / CA).exists() or (folder / CA_KEY).exists())
    own = Authority.new() if has_no_authority else Authority.load(folder) if (folder / CA_KEY).exists() else None
    for name, text in own.files().items() if own and has_no_authority else ():
        changes.put(folder / name, text)
    if api.tls is None and not is_loopback(api.listen.host):
        hosts = [*names.hosts_of(api.listen.host), *filter(None, [urlsplit(api.advertise or "").hostname]), *more_hosts]
        issued = (own or Authority.load(folder)).issue(hosts)
        changes.put(folder / names.API_CERTIFICATE, issued.certificate)
        changes.put(credentials_of(path) / names.API_KEY, issued.key)
        _serve_tls(document["api"])
        changes.notes.append(f"The controller's certificate names {', '.join(dict.fromkeys(hosts))}.")
        changes.steps += [
            f"Copy {folder / CA} into the same folder of each proxy host, and run `tillerman tls init` there.",
            f"Write https:// in TILLERMAN_URL and alerts.page_url. On other hosts, set TILLERMAN_CA to a copy of {CA}.",
        ]
    elif more_hosts:
        raise UsageError(f"--host is for a new certificate; remove api.tls from {path} first, or leave it out")
    for name, cluster in (await _with_added_servers(settings)).items():
        addresses = {server: member.address for server, member in cluster.servers.items()}
        trust = await _verify_servers(
            changes, document, folder, name, cluster, addresses, own.certificate if own else None
        )
        for host in (lacking for lacking in trust.lacking if not (folder / names.issued_for(lacking)).exists()):
            if own:
                changes.put(folder / names.issued_for(host), for_a_server(own, [host]))
    return _with_settings(changes, path, document, "controller")


async def of_agent(path: Path, settings: AgentSettings, controller_has_tls: bool) -> Changes:
    """`controller_has_tls` is about one on this host, which the agent may reach on loopback."""
    changes, document, folder, link = Changes(), tomlkit.parse(read_text(path)), path.parent, settings.controller
    if link.is_plain or (controller_has_tls and any(url.startswith("http:") for url in link.urls)):
        if not _certificates_in(folder / CA):
            raise UsageError(f"run `tillerman tls init` on the controller's host, and copy its {CA} to {folder / CA}")
        _use_tls(document["controller"])
    own_ca = next(filter(authority.is_tillermans, _certificates_in(folder / CA)), None)
    routes = state_file(settings.state_dir).load().routes
    for name, cluster in settings.clusters.items():
        if name not in routes:
            changes.notes.append(f"The agent does not know the servers of {name} yet. Run this again once it does.")
            continue
        addresses = {server: Address(place.host, place.port) for server, place in routes[name].route.servers.items()}
        await _verify_servers(changes, document, folder, name, cluster, addresses, own_ca)
    return _with_settings(changes, path, document, "agent")


def for_a_server(own: Authority, hosts: Sequence[str]) -> str:
    issued = own.issue(hosts)
    return issued.certificate + issued.key


def _serve_tls(api: Any) -> None:
    api["tls"] = _inline({"ca": CA, "certificate": names.API_CERTIFICATE, "key": {"credential": names.API_KEY}})
    api.pop("allow_plain_http", None)
    if "advertise" in api:
        api["advertise"] = _secured(api["advertise"])


def _use_tls(link: Any) -> None:
    link["urls"], link["tls"] = list(map(_secured, link["urls"])), _inline({"ca": CA})
    link.pop("allow_plain_http", None)


def _secured(url: str) -> str:
    return f"https:{url.partition(':')[2]}"


def _inline(values: Mapping[str, object]) -> Any:
    table = tomlkit.inline_table()
    table.update({key: _inline(value) if isinstance(value, dict) else value for key, value in values.items()})
    return table


async def _verify_servers(
    changes: Changes,
    document: Any,
    folder: Path,
    name: str,
    cluster: ClusterSettings | AgentClusterSettings,
    addresses: Mapping[str, Address],
    own_ca: x509.Certificate | None,
) -> Trust:
    file, tls = folder / names.trusted_by(name), cluster.tls
    if tls is False or (tls and (tls.ca is None or tls.ca.name != file.name or tls.certificate)):
        changes.notes.append(f"clusters.{name}.tls is yours, and is left as it is.")
        return Trust()
    password = cluster.password.get_secret_value()
    logins = {server: Login(address, cluster.user, password) for server, address in addresses.items()}
    trust = await servers.learn(logins, own_ca, _certificates_in(file) if tls else ())
    changes.notes += [f"{name}: {note}" for note in trust.notes]
    if trust.certificates:
        changes.put(file, trust.certificates)
        # A server that is down may be one whose certificate names no host.
        if tls is None or (tls.verify_identity and not trust.verify_identity):
            document["clusters"][name]["tls"] = _inline(trust.settings(name))
    return trust


def _certificates_in(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes()) if path.exists() else []
    except ValueError:
        raise UsageError(f"{path} holds no PEM certificate; copy it again") from None


async def _with_added_servers(settings: ControllerSettings) -> dict[str, ClusterSettings]:
    """Those of `server add` are only in the store, and must not be locked out."""
    if not (settings.store.etcd or settings.store.path.exists()):
        return settings.clusters
    try:
        async with opened(settings, only_to_read=True) as (store, _):
            return {
                name: membership.in_force(cluster, (await store.load(name))[0])
                for name, cluster in settings.clusters.items()
            }
    finally:
        hand_to_the_service(settings)


def _with_settings(changes: Changes, path: Path, document: tomlkit.TOMLDocument, daemon: str) -> Changes:
    if (text := tomlkit.dumps(document)) != read_text(path):
        # tomlkit ends a new line with LF, whatever the others have.
        changes.put(path, re.sub(r"\r?\n", "\r\n", text) if "\r\n" in text else text)
    if path in changes.files or any(file.name.endswith(names.trusted_by("")) for file in changes.files):
        # systemd reads the credentials only at a start.
        verb = "restart" if credentials_of(path) / names.API_KEY in changes.files else "reload"
        changes.steps.insert(0, f"Run `systemctl {verb} tillerman-{daemon}`, or in an upgrade the installer again.")
    return changes
