import os
import signal

import pytest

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
