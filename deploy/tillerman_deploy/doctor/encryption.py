"""Checks that no password and no row crosses the network in the clear."""

import shlex
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from tillerman_core import expiry
from tillerman_core.settings.tls import HttpSection, ServerTls, describe_plain_http
from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import Step, step
from tillerman_deploy.tls import names
from tillerman_deploy.tls.authority import CA
from tillerman_mysql.connection import TLS_FAILED

SERVER_TLS = "server_tls"


def installing(server: str, file: Path) -> list[Step]:
    """MariaDB cannot turn TLS on without a restart."""
    copy = f"copy {file} to {names.ON_A_SERVER}, for only the user mysql to read (owner mysql, mode 600)"
    options = (f"{option} = {names.ON_A_SERVER}" for option in ("ssl_cert", "ssl_key"))
    return [step("by_hand", server, copy), step("options", server, *options), step("restart", server)]


def _giving_a_certificate(estate: Estate, name: str) -> list[Step]:
    host = estate.settings.servers[name].host
    file, config = estate.config.parent / names.issued_for(host), ["--config", str(estate.config)]
    command = ["issue", host] if estate.config.with_name(CA).exists() else ["init"]
    making = step("shell", "the controller", shlex.join(["tillerman", "tls", *command, *config]))
    return [*[making] * (not file.exists()), *installing(name, file)]


def servers_offer_tls(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items() if estate.settings.tls is not False else ():
        if not server.certificates:
            problem = (
                "it makes a new certificate at each start, so it cannot be verified"
                if server.status.encrypted
                else "it offers no TLS, so passwords and rows can be read on the way"
            )
            yield Finding(SERVER_TLS, "error", name, problem, _giving_a_certificate(estate, name))
    for name, error in estate.failures.items():
        if error.number == TLS_FAILED:
            trusting = step("by_hand", "each host", "to trust a new certificate instead, run `tillerman tls init`")
            problem = f"it cannot be checked: {error}"
            yield Finding(SERVER_TLS, "error", name, problem, [*_giving_a_certificate(estate, name), trusting])


def servers_are_verified(estate: Estate) -> Iterator[Finding]:
    if estate.settings.tls is False or all(server.certificates for server in estate.servers.values()):
        yield from of_cluster_settings("the controller", estate.name, estate.settings.tls)


def of_cluster_settings(where: str, cluster: str, tls: ServerTls) -> Iterator[Finding]:
    if tls is None:
        problem = f"the servers of {cluster} are not verified, so whoever poses as one learns the password"
        yield Finding("servers_unverified", "warning", where, problem, [step("shell", where, "tillerman tls init")])
    elif tls is False:
        fix = step("by_hand", where, "remove that line, and run `tillerman tls init`")
        problem = f"clusters.{cluster}.tls is false, so passwords can be read on the way"
        yield Finding("servers_unverified", "warning", where, problem, [fix])


def servers_certificates_last(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        if ends := expiry.ends_of("".join(server.certificates).encode()):
            yield from expiring(name, {f"the certificate of {name}": min(ends)})


def expiring(where: str, expiries: expiry.Expiries) -> Iterator[Finding]:
    for problem in expiry.running_out(expiries, datetime.now(UTC)).values():
        yield Finding("certificate_expires", "warning", where, problem, [step("by_hand", where, expiry.ADVICE)])


def plain_http(where: str, links: Mapping[str, HttpSection]) -> Iterator[Finding]:
    """An error, unless the settings ask for it: the daemon would not start."""
    for table, link in links.items():
        if link.is_plain:
            harm, fix = describe_plain_http(table)
            steps = [step("by_hand", where, fix)]
            yield Finding("plain_http", "warning" if link.allow_plain_http else "error", where, harm, steps)


CHECKS = (servers_offer_tls, servers_are_verified, servers_certificates_last)
