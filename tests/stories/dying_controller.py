"""The controller, killed or frozen once a step of an operation is done and before the next one is stored."""

import os
import signal
import sys

from tillerman_cli.main import main
from tillerman_controller.store.etcd import EtcdStore
from tillerman_controller.store.sqlite import SqliteStore

last_step, _, how = sys.argv.pop(1).partition(":")
struck = []


def strike_in(save):
    async def save_or_die(self, cluster, state, version, at, events, operations):
        is_due = not struck and any(
            one.name == last_step and one.finished_at for each in operations for one in each.steps
        )
        if is_due and not how:
            os.kill(os.getpid(), signal.SIGKILL)
        version = await save(self, cluster, state, version, at, events, operations)
        if is_due:
            # With the next step stored, it thaws straight into that step's statements.
            struck.append(last_step)
            os.kill(os.getpid(), signal.SIGSTOP)
        return version

    return save_or_die


for store in (SqliteStore, EtcdStore):
    store.save = strike_in(store.save)
if how == "freeze, and trust its own clock":
    from tillerman_controller.store import elections

    elections._Term.check = lambda _: None
main()
