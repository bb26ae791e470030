"""What the lab's commands share."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tillerman_cli.talk import ProxyName

if TYPE_CHECKING:
    from tillerman_lab.model import Lab, Options

Flavor = Literal["mariadb", "mysql"]
TopologyName = Literal["replication", "galera", "two-sites", "group-replication"]
Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The lab's own folder.")]
Database = Annotated[Flavor | None, typer.Option(help="By default mariadb, or mysql with --mysql-home.")]
MysqlHome = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder that holds MySQL's bin/mysqld.")]
Proxy = Annotated[ProxyName | None, typer.Option(help="By default proxysql if it is on PATH, else haproxy.")]
Topology = Annotated[TopologyName, typer.Option()]
Timing = Annotated[Literal["fast", "steady"], typer.Option()]
Servers = Annotated[int, typer.Option(min=2, max=9)]
Acks = Annotated[int, typer.Option(min=1, help="How many replicas each commit waits for.")]
Controllers = Annotated[int, typer.Option(min=1, max=5, help="Several share three members of etcd.")]


def lab_options(
    database: Flavor | None, mysql_home: Path | None, proxy: ProxyName | None, topology: TopologyName = "replication"
) -> "Options":
    from tillerman_lab import programs
    from tillerman_lab.model import Options

    programs.require_root()
    # Ending by an exception takes a half-built or temporary lab down again.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    flavor = database or ("mysql" if mysql_home or topology == "group-replication" else "mariadb")
    servers = 4 if topology == "two-sites" else 3
    return Options(database=flavor, proxy=programs.choose_proxy(proxy, print), topology=topology, servers=servers)


def running_lab(folder: Path) -> "Lab":
    from tillerman_lab import programs
    from tillerman_lab.model import Lab

    programs.require_root()
    return Lab.load(folder)
