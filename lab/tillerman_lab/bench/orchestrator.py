"""Percona's orchestrator, with ProxySQL following `read_only` through its replication hostgroups."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tillerman_core.errors import TillermanError
from tillerman_lab import access, processes, programs
from tillerman_lab.bench import bare
from tillerman_lab.bench.contender import OF_THE_PRIMARY, PRIMARY, Contender, without_proxysql
from tillerman_lab.databases import Seeds
from tillerman_lab.model import API_PORT, READER_HOSTGROUP, WRITER_HOSTGROUP, Lab, Options
from tillerman_lab.processes import wait_for

# It recovers nothing for this many polls after it starts.
_POLLS_BEFORE_IT_ACTS = 3


@dataclass(frozen=True)
class Orchestrator(Contender):
    # When the replicas give a silent source up, and its heartbeat's period. None leaves every timing at its default.
    replicas_patience: tuple[int, float] | None = None

    @property
    def tuned(self) -> bool:
        return self.replicas_patience is not None

    def why_absent(self, scenario: str, options: Options, mysql_home: Path | None) -> str | None:
        if not programs.which("orchestrator"):
            return "orchestrator is not on PATH"
        return without_proxysql(options) if options.database == "mysql" else "it is run on MySQL"

    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        if self.replicas_patience:
            timeout, period = self.replicas_patience
            quick = {"heartbeat_period": period, "connect_retry": 1, "retry_count": 86400}
            bare.build_cluster(lab, seeds, f"SET GLOBAL replica_net_timeout = {timeout}", **quick)
        else:
            bare.build_cluster(lab, seeds)
        self._start(lab)
        acts_from = time.monotonic() + _POLLS_BEFORE_IT_ACTS * self.cycle + 1
        groups = f"({WRITER_HOSTGROUP}, {READER_HOSTGROUP})"
        bare.start_proxysql(
            lab,
            f"INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES {groups}",
            monitor_writer_is_also_reader="false",
            **({"monitor_read_only_interval": 100} if self.tuned else {}),
        )
        bare.raise_address(lab)
        members = f"cluster/instance/{_key(lab, PRIMARY)}"
        wait_for("orchestrator to know the cluster", lambda: len(_call(lab, members)) == lab.options.servers)
        time.sleep(max(0, acts_from - time.monotonic()))

    def _start(self, lab: Lab) -> None:
        folder, node = lab.folder / "ctl1", lab.nodes["ctl1"]
        timeouts = ("InstancePollSeconds", "MySQLConnectTimeoutSeconds", "MySQLDiscoveryReadTimeoutSeconds")
        settings = dict.fromkeys(timeouts if self.tuned else (), 1) | {
            "ListenAddress": f"{node.address}:{API_PORT}",
            "BackendDB": "sqlite",
            "SQLite3DataFile": str(folder / "orchestrator.db"),
            "MySQLTopologyUser": lab.admin.user,
            "MySQLTopologyPassword": lab.admin.password,
            "HostnameResolveMethod": "none",
            "MySQLHostnameResolveMethod": "none",
            "RecoverMasterClusterFilters": ["*"],
            "DelayMasterPromotionIfSQLThreadNotUpToDate": True,
            # After this long, by default 10 s, it stops an applier that has a backlog, and then waits for it in vain.
            "InstanceBulkOperationsWaitTimeoutSeconds": 120,
        }
        (folder / "orchestrator.json").write_text(json.dumps(settings))
        # It looks here for the files of its web page.
        (folder / "resources").mkdir()
        program = programs.which("orchestrator") or "orchestrator"
        processes.start(node, "controller", [program, "-config", folder / "orchestrator.json", "http"])
        for name in lab.names("database"):
            wait_for(f"orchestrator to find {name}", lambda: _call(lab, f"discover/{_key(lab, name)}"))  # noqa: B023

    def switch_over(self, lab: Lab) -> None:
        _call(lab, f"graceful-master-takeover-auto/{_key(lab, PRIMARY)}/{_key(lab, 'db2')}")


def _key(lab: Lab, name: str) -> str:
    return f"{lab.nodes[name].address}/{lab.nodes[name].port}"


def _call(lab: Lab, path: str) -> Any:
    answer = access.request(lab, "GET", f"{lab.api[0]}/api/{path}", None, {}, access.TIMEOUT)
    if answer.is_error:
        raise TillermanError(f"orchestrator: {answer.text[:500]}")
    return answer.json()


CONTENDERS = (
    Orchestrator("orchestrator", OF_THE_PRIMARY, cycle=5),
    Orchestrator("orchestrator-tuned", OF_THE_PRIMARY, cycle=1, replicas_patience=(4, 2)),
    Orchestrator("orchestrator-tightest", OF_THE_PRIMARY, cycle=1, replicas_patience=(1, 0.25)),
)
