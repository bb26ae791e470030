"""What chaos does in the place of the person on call."""

from types import SimpleNamespace

import httpx
import pytest

from tillerman_core.errors import TillermanError
from tillerman_lab import access
from tillerman_lab.chaos import Chaos


def test_rebuilds_are_asked_for_one_at_a_time_and_nobody_elses_read_only_is_undone(monkeypatch):
    paged = [("primary_read_only", "db1"), ("needs_rebuild", "db2"), ("needs_rebuild", "db3")]
    conditions = [{"kind": kind, "server": name, "message": f"{name}: {kind}"} for kind, name in paged]
    cluster, done = {"primary": "db1", "operation": None, "servers": [], "conditions": conditions}, []

    def call(_lab, _method, path, body, seconds):
        done.append((path, body))
        cluster["servers"] = [{"rebuild": {"state": "running"}}]
        return httpx.Response(202)

    monkeypatch.setattr(access, "status", lambda _: cluster)
    monkeypatch.setattr(access, "leader", lambda _: "ctl1")
    monkeypatch.setattr(access, "call", call)
    monkeypatch.setattr(access, "sql", lambda _, *asked: done.append(asked))
    chaos = Chaos(SimpleNamespace(cluster="lab"), 1, print)
    for made_read_only in (set(), {"db1"}):
        chaos._made_read_only = made_read_only
        with pytest.raises(TillermanError, match="db3: needs_rebuild"):
            chaos._do_as_paged()
    assert done == [
        ("/v1/clusters/lab/servers/db2/rebuild", {"accept_data_loss": True}),
        ("db1", "SET GLOBAL read_only = 0"),
    ]
