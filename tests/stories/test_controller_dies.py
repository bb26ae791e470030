import contextlib

import pytest

from tests.support import (
    assert_nothing_lost,
    die_after,
    event,
    post,
    until,
    until_whole,
    wait_until_equal,
    who_serves,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

# `commit` is stored together with the start of `open`, so to die after `apply` is to die just before it.
STEPS = {
    "failover": ["check", "bar_writes", "revoke", "apply", "open", "route"],
    "switchover": ["check", "hold", "read_only", "apply", "revoke", "open", "route"],
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["failover", "switchover"])
def test_controller_killed_after_each_step_ends_with_one_writer(make_lab, database, kind):
    lab = make_lab(database, rejoin="rebuild")
    with CheckingClient(lab, writers=4) as client:
        for step in STEPS[kind]:
            die_after(lab, step)
            lifecycle.wait_until_ready(lab)
            before = access.status(lab)
            if kind == "failover":
                faults.kill(lab, before["primary"])
            else:
                with contextlib.suppress(TillermanError):  # It may die before it answers.
                    assert post(lab, "switchover").status_code == 202
            wait_for("the controller to die", lambda: not processes.pid_of(lab.nodes["ctl1"], "controller"))
            lifecycle.start(lab, "ctl1")
            client.wait_for_writes(50)
            until(lab, lambda now: not now["operation"])
            after = until_whole(lab)

            moved = kind == "failover" or step in ("open", "route")
            assert after["epoch"] == before["epoch"] + moved, step
            assert [one["name"] for one in after["servers"] if not one["read_only"]] == [after["primary"]]
            assert (
                who_serves(lab, "proxy1", lab.write_port)
                == who_serves(lab, "proxy2", lab.write_port)
                == {after["primary"]}
            )
        assert_nothing_lost(client)
    wait_until_equal(lab, ["db1", "db2", "db3"])
    done = access.get(lab, f"/v1/operations/{event(lab, kind)['operation']}")
    assert [step["name"] for step in done["steps"] if step["name"] != "commit"] == STEPS[kind]
