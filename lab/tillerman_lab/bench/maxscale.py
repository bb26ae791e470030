"""MaxScale's own failover, on one proxy host."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_lab import access, estate, lifecycle, programs
from tillerman_lab.bench import bare
from tillerman_lab.bench.contender import OF_THE_PRIMARY, Contender
from tillerman_lab.databases import Seeds
from tillerman_lab.model import PROXY_ADMIN_PORT, Lab, Options

_TIMEOUTS = ("backend_connect_timeout", "backend_read_timeout", "backend_write_timeout", "master_failure_timeout")
_SHORTEST_TIMEOUTS = dict.fromkeys(_TIMEOUTS, "1s")


@dataclass(frozen=True)
class Maxscale(Contender):
    # Where the monitor differs from the defaults, beside its interval.
    tuning: Mapping[str, object] = field(default_factory=dict)

    def why_absent(self, scenario: str, options: Options, mysql_home: Path | None) -> str | None:
        if not programs.which("maxscale"):
            return "maxscale is not on PATH"
        return None if options.database == "mariadb" else "it fails over only MariaDB"

    def options(self, asked: Options) -> Options:
        return asked.model_copy(update={"proxy": "maxscale", "proxies": 1})

    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        if self.tuning:
            # It shortens the stopping of a receiver whose source is silent.
            short_goodbye = "SET GLOBAL rpl_semi_sync_slave_kill_conn_timeout = 1"
            bare.build_cluster(lab, seeds, short_goodbye, heartbeat_period=0.25)
        else:
            bare.build_cluster(lab, seeds)
        (lab.folder / "proxy1" / "maxscale").mkdir(parents=True)
        estate.write_from_template(lab, "proxy1", "maxscale.cnf", interval=round(self.cycle * 1000), tuning=self.tuning)
        lifecycle.start_process(lab, "proxy1", "proxy")
        bare.raise_address(lab)

    def switch_over(self, lab: Lab) -> None:
        on_the_host = lab.model_copy(update={"client_netns": lab.nodes["proxy1"].netns})
        url = f"http://127.0.0.1:{PROXY_ADMIN_PORT}/v1/maxscale/modules/mariadbmon/switchover?monitor"
        # MaxScale's built-in account.
        login = {"Authorization": f"Basic {base64.b64encode(b'admin:mariadb').decode()}"}
        if (answer := access.request(on_the_host, "POST", url, None, login, access.TIMEOUT)).is_error:
            raise TillermanError(f"MaxScale: {answer.text[:500]}")


CONTENDERS = (
    Maxscale("maxscale", OF_THE_PRIMARY, cycle=2),
    Maxscale("maxscale-tuned", OF_THE_PRIMARY, cycle=0.5, tuning=_SHORTEST_TIMEOUTS | {"failcount": 2}),
    Maxscale("maxscale-tightest", OF_THE_PRIMARY, cycle=0.1, tuning=_SHORTEST_TIMEOUTS | {"failcount": 1}),
)
