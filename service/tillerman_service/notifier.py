"""Runs Apprise in a separate process, which can be killed at a deadline and uses none of the daemon's memory."""

import asyncio
import json
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from tillerman_core.alerts import Alert
from tillerman_core.errors import TillermanError, UsageError
from tillerman_core.settings.values import AlertSettings

PATIENCE = 20.0
# A URL holds secrets, so the job goes in on standard input.
_COMMAND = (sys.executable, "-P", "-m", "tillerman_service.apprise_job")


class _HasAlerts(Protocol):
    @property
    def alerts(self) -> AlertSettings: ...


Settings = TypeVar("Settings", bound=_HasAlerts)


@dataclass(frozen=True)
class Failure:
    """Why an alert was not sent. It never holds the URL, nor the body of the service's answer."""

    cause: str
    status: int | None = None
    retry_after: float = 0.0

    @property
    def may_be_the_messages_fault(self) -> bool:
        return self.status is not None and 400 <= self.status < 500 and self.status not in (408, 429)


def checked(settings: Settings, path: Path) -> Settings:
    """The same settings, if Apprise accepts their URLs."""
    urls = {name: target.url.get_secret_value() for name, target in settings.alerts.by_name().items()}
    for name in unusable(urls) if urls else ():
        key = f"alerts.targets.{name}.url" if name in settings.alerts.targets else f"alerts.{name}"
        raise UsageError(f"{path}: {key} is not a URL that Apprise accepts, such as json://HOST:PORT/PATH")
    return settings


def unusable(urls: Mapping[str, str]) -> list[str]:
    try:
        job = json.dumps({"check": urls}).encode()
        return list(json.loads(subprocess.run(_COMMAND, input=job, capture_output=True, timeout=3 * PATIENCE).stdout))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        raise TillermanError("Apprise does not run; install tillerman again") from None


class Notifier:
    """Sends alerts through one Apprise process, which runs until `aclose`, so that a retry is cheap."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def notify(self, url: str, alert: Alert) -> Failure | None:
        job = json.dumps({"url": url, "alert": alert.model_dump(mode="json") | {"title": alert.title}})
        try:
            async with asyncio.timeout(PATIENCE):
                answers, jobs = self._channel = self._channel or await self._start()
                jobs.write(f"{job}\n".encode())
                failure = json.loads(await answers.readline())
            return Failure(**failure) if failure else None
        except (ValueError, OSError, RuntimeError) as error:
            await self.aclose()
            hangs = isinstance(error, TimeoutError)
            return Failure(f"it did not answer within {PATIENCE:g} s" if hangs else "Apprise's process has ended")

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Start Apprise with Popen. The event loop would fork, and the daemon would then pay for copy-on-write."""
        ours, theirs = socket.socketpair()
        with theirs:
            channel = self._channel = await asyncio.open_connection(sock=ours)
            self._process = subprocess.Popen(
                _COMMAND, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.DEVNULL
            )
        return channel

    async def aclose(self) -> None:
        process, channel, self._process, self._channel = self._process, self._channel, None, None
        if channel:
            channel[1].close()
        if process:
            process.kill()
            await asyncio.to_thread(process.wait)
