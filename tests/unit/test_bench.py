"""The benchmark's arithmetic, and what it prints."""

from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from typing import get_args
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest

from tests.support import one_message, tillerman
from tillerman_cli import trial_commands
from tillerman_core.errors import TillermanError, UsageError
from tillerman_core.gtid import GtidSet
from tillerman_lab import ledger, measure, timings
from tillerman_lab.bench import ageing, own, results, run
from tillerman_lab.model import Options


def operation(kind, *steps, **proxy_seconds):
    def at(seconds):
        return datetime.fromtimestamp(seconds, UTC).isoformat()

    listed = [{"name": name, "started_at": at(start), "finished_at": at(end)} for name, start, end in steps]
    return {"kind": kind, "steps": listed, "proxy_seconds": proxy_seconds}


def outcome(seconds, lost=0, **parts):
    return results.Outcome(seconds, parts, 500, 2, ledger.account(5, range(1, 6), range(1 + lost, 6)))


def test_parts_of_a_failover_add_up_to_its_outage():
    done = operation("failover", ("check", 13, 14), ("open", 14, 20), ("route", 20, 30), proxy1=5, proxy2=8)
    assert own.parts_of(done, 10, 27) == {"detection": 3, "check": 1, "open": 6, "route delivery": 2, "proxy": 5}


def test_what_a_switchover_does_before_writes_stop_is_no_part_of_its_pause():
    done = operation("switchover", ("check", 1, 5), ("hold", 5, 12), ("route", 12, 14), proxy1=1)
    assert own.parts_of(done, 10, 15) == {"check": 0, "hold": 2, "route delivery": 1, "proxy": 2}


def test_row_has_the_median_the_worst_and_the_sums():
    row = results.row_of("s", "c", [outcome(0.3, open=0.2), outcome(0.1, lost=2, open=0.1), outcome(0.2)], None)
    assert (row.median_ms, row.worst_ms, row.runs, row.lost, row.errors) == (200, 300, 3, 2, 6)
    assert row.breakdown_ms == {"open": 100}


def test_run_that_never_recovers_counts_as_the_longest():
    row = results.row_of("s", "c", [outcome(None), outcome(0.1), outcome(0.2)], None)
    assert (row.median_ms, row.worst_ms, row.runs) == (200, None, 3)


@pytest.mark.parametrize(("percents", "is_named"), [((0, 1.5, 40), False), ((0, 15, 40), True)])
def test_time_that_a_hypervisor_took_is_named_where_it_matters(percents, is_named):
    row = results.row_of("s", "c", [replace(outcome(0.1), stolen_percent=one) for one in percents], None)
    found = results.Results(database="MariaDB", proxy="haproxy", hardware="2 cores", rate=500, rows=[row])
    assert row.stolen_percent == percents[1]
    assert ("The hypervisor took up to" in results.as_text(found)) == is_named


def bench_whose_runs_end(monkeypatch, *ends):
    monkeypatch.setattr(run.measure, "fresh_lab", lambda *_: nullcontext())
    monkeypatch.setattr(run.sys, "setswitchinterval", lambda _: None)
    monkeypatch.setattr(run, "run_once", Mock(side_effect=ends))
    options = Options(database="mariadb", proxy="haproxy")
    return run.bench(run.choose(["switchover"], ["tillerman"]), len(ends), 500, options, None, print)


def test_run_that_fails_is_named_and_the_others_are_kept(monkeypatch):
    rows = bench_whose_runs_end(monkeypatch, outcome(0.1), TillermanError("no lab\nits log"), outcome(0.3))
    assert [(row.runs, row.median_ms, row.failures) for row in rows] == [(2, 200, ["no lab"])]
    found = results.Results(database="MariaDB", proxy="haproxy", hardware="2 cores", rate=500, rows=rows)
    assert "A run of switchover, tillerman failed: no lab" in results.as_text(found)


def test_failure_of_the_first_run_ends_the_benchmark(monkeypatch):
    with pytest.raises(TillermanError, match="needs root"):
        bench_whose_runs_end(monkeypatch, TillermanError("needs root"), outcome(0.1))


def test_table_and_chart_show_the_measured_the_hopeless_and_the_absent(tmp_path):
    rows = [
        results.row_of("proxy-frozen", "tillerman", [outcome(1.25)], None),
        results.row_of("proxy-frozen", "a<b", [outcome(None)], None),
        results.row_of("proxy-frozen", "other", [], "it is not on PATH"),
    ]
    found = results.Results(database="MariaDB", proxy="proxysql", hardware="2 cores", rate=500, rows=rows)
    text = " ".join(results.as_text(found).split())
    for part in ("tillerman | 1,250 ms |", "a<b | never |", "other | absent |", "other is absent: it is not on PATH."):
        assert part in text
    (tmp_path / "one.json").write_text(found.model_dump_json())
    words = {
        node.text for node in ElementTree.fromstring(tillerman("lab", "chart", tmp_path / "one.json").stdout).iter()
    }
    assert words >= {"tillerman", "1,250 ms", "a<b", "never"} and "other" not in words


@pytest.mark.parametrize("text", ["{}", '{"database": "", "proxy": "", "hardware": "", "rate": 500, "rows": []}'])
def test_chart_of_a_file_without_results_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    assert "lab bench --json" in one_message(tillerman("lab", "chart", tmp_path / "other.json"), 2)


@pytest.mark.parametrize(
    ("scenarios", "contenders", "said"),
    [
        (["kill"], [], "primary-killed"),
        ([], ["mha"], "keepalived-usual"),
        (["switchover"], ["keepalived-usual"], "none"),
    ],
)
def test_wrong_choice_is_refused_with_the_right_ones(scenarios, contenders, said):
    with pytest.raises(UsageError, match=said):
        run.choose(scenarios, contenders)


def test_large_set_is_as_large_as_it_is_said_to_be():
    parsed = GtidSet.parse(ageing.mysql_set())
    assert (len(parsed.origins()), sum(len(ranges) for _, ranges in parsed.streams)) == (1000, 100_000)


def test_lab_measure_offers_every_scenario_that_the_lab_has():
    assert set(get_args(trial_commands.Scenario)) == {*measure.SCENARIOS, *timings.SERIES, "forecast"}
