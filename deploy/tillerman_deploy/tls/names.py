"""The names of the files beside a daemon's settings, and the hosts that its certificate names."""

import socket
from pathlib import Path

import psutil

API_CERTIFICATE, API_KEY = "controller.pem", "controller.key"
ISSUED = "certificates"
ON_A_SERVER = "/etc/mysql/tillerman.pem"


def trusted_by(cluster: str) -> str:
    """The file against which that cluster's servers are verified."""
    return f"{cluster}.servers.pem"


def issued_for(host: str) -> Path:
    """It holds the certificate and its key, as a database server can read them."""
    return Path(ISSUED, f"{host}.pem")


def hosts_of(listen: str) -> list[str]:
    """By which a daemon that listens there may be reached."""
    if listen not in ("0.0.0.0", "::"):
        return [listen]
    interfaces = [interface for own in psutil.net_if_addrs().values() for interface in own]
    addresses = [interface.address for interface in interfaces if interface.family in (socket.AF_INET, socket.AF_INET6)]
    return [
        socket.gethostname(),
        socket.getfqdn(),
        "localhost",
        *(address for address in addresses if "%" not in address),
    ]
