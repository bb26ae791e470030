"""The benchmark, on the real programs. No time is asserted, only that one was taken."""

import json
import re
import time
from functools import partial

import pytest

from tests.support import tillerman
from tillerman_lab import faults, measure, network, programs
from tillerman_lab.bench import ageing, run
from tillerman_lab.model import Options
from tillerman_lab.processes import wait_for

# The stories strike these faults, and the benchmark times them as it does a killed primary or proxy.
IN_STORIES = ("large-logs", "backlog", "primary-frozen", "primary-silent", "proxy-frozen", "proxy-silent")
# These differ from another contender only by a setting.
VARIANTS = ("tillerman-steady", "tillerman-rebuild", "floor-large-gtid-set")


def test_bench_times_tillerman_and_the_floor_and_names_an_absent_peer(as_root):
    contenders = [word for name in ("floor", "tillerman", "orchestrator") for word in ("--contender", name)]
    done = tillerman("lab", "bench", "--runs", 1, "--rate", 100, "--scenario", "primary-killed", *contenders, "--json")
    assert done.returncode == 0, done.stderr
    floor, own, peer = json.loads(done.stdout)["rows"]
    for row in (floor, own):
        assert (row["scenario"], row["runs"], row["lost"], row["absent"]) == ("primary-killed", 1, 0, None)
        assert row["median_ms"] == row["worst_ms"] is not None and row["acknowledged"] > 0
    assert own["breakdown_ms"].keys() >= {"detection", "revoke", "apply", "open", "route delivery", "proxy"}
    assert sum(own["breakdown_ms"].values()) == pytest.approx(own["median_ms"], abs=1)
    assert (peer["contender"], peer["runs"], peer["median_ms"]) == ("orchestrator", 0, None) and peer["absent"]


def cells():
    """Without `--whole-matrix`, tillerman in each scenario, and each other contender in its first."""
    seen, on_request = set(VARIANTS), [one.name for one in run.ON_REQUEST]
    for scenario, contender in run.choose([], []) + run.choose(["primary-killed"], on_request):
        marks = [pytest.mark.whole_matrix] if contender.name in seen - {"tillerman"} or scenario in IN_STORIES else []
        seen.add(contender.name)
        yield pytest.param(scenario, contender, marks=marks, id=f"{scenario}-{contender.name}")


@pytest.mark.parametrize(("scenario", "contender"), list(cells()))
@pytest.mark.one_database
def test_each_contender_gets_through_each_of_its_scenarios(as_root, forked_daemons, database, scenario, contender):
    flavor, home = database
    options = Options(database=flavor, proxy=programs.choose_proxy(None, print))
    [row] = run.bench([(scenario, contender)], 1, 200, options, home, print)
    if row.absent:
        pytest.skip(row.absent)
    # The usual recipe asks only whether the process exists, and the peers only whether the primary answers.
    is_peer = contender.name.startswith(("maxscale", "orchestrator"))
    never_recovers = (scenario, contender.name) == ("proxy-frozen", "keepalived-usual") or (
        scenario == "primary-stalled" and is_peer
    )
    assert (row.median_ms is None) == never_recovers
    assert (row.runs, row.lost, row.doubled) == (1, 0, 0) and row.acknowledged > 0


@pytest.mark.parametrize("name", ["tillerman", pytest.param("floor", marks=pytest.mark.whole_matrix)])
@pytest.mark.one_database
def test_worn_cluster_is_timed_too(as_root, forked_daemons, database, name):
    if not programs.which("sysbench"):
        pytest.skip("sysbench is not on PATH")
    flavor, home = database
    options = Options(database=flavor, proxy=programs.choose_proxy(None, print))
    wear = ageing.Wear(megabytes=5, logged_megabytes=5, idle_connections=20)
    [row] = run.bench(run.choose(["primary-killed"], [name]), 1, 200, options, home, print, wear)
    assert (row.runs, row.lost, row.doubled) == (1, 0, 0) and row.median_ms is not None


def client_sends_to(lab, host):
    def ip(netns, *words):
        return json.loads(programs.run(lab.programs["ip"], "-json", "-n", netns, *words))[0]

    known = ip(lab.client_netns, "neighbour", "show", lab.vip).get("lladdr")
    return known == ip(lab.nodes[host].netns, "link", "show", "eth0")["address"]


def test_peers_keepalived_keeps_its_clients_after_missed_adverts(as_root):
    [(scenario, tuned)] = run.choose(["proxy-killed"], ["keepalived-tuned"])
    options = Options(database="mariadb", proxy=programs.choose_proxy(None, print))
    if why := tuned.why_absent(scenario, options, None):
        pytest.skip(why)
    with measure.fresh_lab(options, None, print, build=partial(tuned.build, scenario)) as lab:
        wait_for("the first host to hold the address", lambda: network.holders(lab) == ["proxy1"])
        # Which host hears the other first is chance.
        for _ in range(5):
            time.sleep(6)  # keepalived repeats an announcement after 5 s, which would hide the fault.
            faults.cut(lab, "proxy1", ["proxy2"])
            wait_for("the other to draw the client", lambda: client_sends_to(lab, "proxy2"))
            faults.heal(lab)
            wait_for("the client to come back", lambda: client_sends_to(lab, "proxy1"), 20)
        wait_for("the other to give the address up", lambda: network.holders(lab) == ["proxy1"])
        assert client_sends_to(lab, "proxy1")


@pytest.mark.whole_matrix
def test_sysbench_gives_the_cost_of_watching_and_of_semi_sync(as_root):
    if not programs.which("sysbench"):
        pytest.skip("sysbench is not on PATH")
    done = tillerman("lab", "measure", "sysbench", "--runs", 2)
    assert done.returncode == 0, done.stderr
    costs = re.findall(r"([\w-]+) costs -?[\d.]+% .*? of [1-9]\d* a second", done.stdout)
    assert costs == ["watching"] * 4 + ["semi-sync"]
    assert len(re.findall(r"of the [1-9]\d*% of a core that they get", done.stdout)) == 5
