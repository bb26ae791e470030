"""The controller, killed once a step of an operation is done and before the next one is stored."""

import os
import signal
import sys

from tillerman_cli.main import main
from tillerman_controller.store.sqlite import SqliteStore

last_step = sys.argv.pop(1)
save = SqliteStore.save


async def save_or_die(self, cluster, state, version, at, events, operations):
    for operation in operations:
        if any(step.name == last_step and step.finished_at for step in operation.steps):
            os.kill(os.getpid(), signal.SIGKILL)
    return await save(self, cluster, state, version, at, events, operations)


SqliteStore.save = save_or_die
main()
