"""Runs a command from the settings: no shell, a deadline, and its last line of output as its progress."""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tillerman_core.errors import TillermanError

_LONGEST_LINE = 300
_LOOK_EVERY = 0.05
# On a busy host a look can run out before the output, which has long been written, is read.
_LOOKS_AFTER_EXIT = 4


class CommandError(TillermanError):
    pass


async def run_command(
    arguments: Sequence[str], variables: Mapping[str, str], seconds: float, lock: Path, on_line: Callable[[str], None]
) -> None:
    """Run a command under the file `lock`. It inherits the lock, so a run that outlived its controller is awaited."""
    said = [""]

    def hear(line: str) -> None:
        said[0] = line
        on_line(line)

    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("w") as held:
            async with asyncio.timeout(seconds):
                while not _try_lock(held.fileno()):
                    hear("an earlier run has not ended")
                    await asyncio.sleep(0.2)
                status = await _run(arguments, variables, held.fileno(), hear)
            # A server that the command has started may have inherited the lock too.
            fcntl.flock(held, fcntl.LOCK_UN)
    except TimeoutError:
        raise CommandError(f"{arguments[0]} did not end within {seconds:g} s: {said[0] or 'no output'}") from None
    except OSError as error:
        raise CommandError(f"cannot run {arguments[0]}: {error.strerror}") from None
    if status:
        raise CommandError(f"{arguments[0]} ended with status {status}: {said[0] or 'no output'}")


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _run(arguments: Sequence[str], variables: Mapping[str, str], lock: int, hear: Callable[[str], None]) -> int:
    process = await asyncio.create_subprocess_exec(
        *arguments,
        env={**os.environ, **variables},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
        pass_fds=[lock],
    )
    assert process.stdout is not None
    try:
        # Wait for the exit, not the end of the output: a server that the command started may hold the pipe open.
        looks_since_exit = 0
        while looks_since_exit < _LOOKS_AFTER_EXIT:
            looks_since_exit += process.returncode is not None
            chunk = b""
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY):
                    if not (chunk := await process.stdout.read(1 << 16)):
                        break
            if lines := re.findall(r"[^\x00-\x1f\x7f]+", chunk.decode(errors="replace")):
                hear(lines[-1][:_LONGEST_LINE])
        return await process.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
