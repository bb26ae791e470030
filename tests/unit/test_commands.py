import asyncio
import os
import random
import signal
import time

import pytest
import uvloop

from tillerman_service.commands import CommandError, run_command


async def shell(tmp_path, script, seconds=30, **variables):
    lines = []
    await run_command(["sh", "-c", script], variables, seconds, tmp_path / "lock", lines.append)
    return lines


async def test_variables_stay_text(tmp_path):
    assert await shell(tmp_path, 'echo "$NAME"', NAME="$(false); x") == ["$(false); x"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
async def test_server_that_a_command_starts_neither_holds_it_up_nor_keeps_its_lock(tmp_path):
    [pid] = await shell(tmp_path, "sleep 600 & echo $!")
    try:
        assert await shell(tmp_path, "echo again") == ["again"]
    finally:
        os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize(
    ("script", "seconds", "message"), [("echo no; exit 3", 30, "status 3: no"), ("sleep 600", 0.1, "did not end")]
)
async def test_failure_names_its_cause(tmp_path, script, seconds, message):
    with pytest.raises(CommandError, match=message):
        await shell(tmp_path, script, seconds)


def test_last_words_are_heard_though_the_loop_stalls_at_any_moment(tmp_path):
    dice = random.Random(1)

    async def stall():
        while True:
            await asyncio.sleep(dice.choice([0, 0, 0.001]))
            time.sleep(dice.choice([0, 0, 0, 0.055]))

    async def fail():
        staller = asyncio.create_task(stall())
        for _ in range(80):
            with pytest.raises(CommandError, match="status 7: it is stuck"):
                await run_command(["sh", "-c", "echo it is stuck; exit 7"], {}, 30, tmp_path / "lock", print)
        staller.cancel()

    uvloop.run(fail())
