"""What people run on a proxy host in place of an agent: keepalived's own checks, and ProxySQL's."""

from dataclasses import dataclass
from pathlib import Path

from tillerman_lab import estate, programs
from tillerman_lab.bench import bare
from tillerman_lab.bench.contender import OF_A_READER, OF_THE_PROXY, Contender, without_proxysql
from tillerman_lab.databases import Seeds
from tillerman_lab.model import READER_HOSTGROUP, Lab, Options


@dataclass(frozen=True)
class Keepalived(Contender):
    tuned: bool

    def why_absent(self, scenario: str, options: Options, mysql_home: Path | None) -> str | None:
        no_client = self.tuned and not programs.which("mariadb")
        return "its check needs the mariadb client on PATH" if no_client else without_proxysql(options)

    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        bare.build_cluster(lab, seeds)
        bare.start_proxysql(lab)
        bare.raise_address(lab, _write_tuned_keepalived if self.tuned else estate.write_usual_keepalived)


def _write_tuned_keepalived(lab: Lab, name: str) -> None:
    estate.write_from_template(lab, name, "tuned/proxysql-login", client=programs.which("mariadb")).chmod(0o755)
    bare.write_quick_keepalived(lab, name, checks_the_proxy=True)


@dataclass(frozen=True)
class ProxysqlLagCheck(Contender):
    """With the least limit that it takes. Its own query is an error on MySQL 8.4, so it reads pt-heartbeat."""

    def why_absent(self, scenario: str, options: Options, mysql_home: Path | None) -> str | None:
        return without_proxysql(options)

    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        bare.build_cluster(lab, seeds)
        bare.start_proxysql(
            lab,
            f"UPDATE mysql_servers SET max_replication_lag = 1 WHERE hostgroup_id = {READER_HOSTGROUP}",
            monitor_replication_lag_interval=round(self.cycle * 1000),
            monitor_replication_lag_use_percona_heartbeat="meta.heartbeat_latest",
        )
        bare.raise_address(lab)


CONTENDERS = (
    Keepalived("keepalived-usual", OF_THE_PROXY, cycle=2, tuned=False),
    Keepalived("keepalived-tuned", OF_THE_PROXY, cycle=1, tuned=True),
    ProxysqlLagCheck("proxysql-lag-check", OF_A_READER, cycle=10),
    ProxysqlLagCheck("proxysql-lag-check-tuned", OF_A_READER, cycle=0.1),
)
