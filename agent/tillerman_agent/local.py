"""What a person does on the proxy host itself. None of it needs a controller, or even a running agent."""

import contextlib
import getpass
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from tillerman_agent.state import REASONS, Command, Controls, Instruction, KeptRoute, Pin, controls_file, state_file
from tillerman_core.errors import UsageError
from tillerman_core.settings.agent import LocalSettings

_PATIENCE = 5.0
_LONGEST_REASON = 200


class Host:
    def __init__(self, settings: LocalSettings) -> None:
        self._settings = settings
        self._controls, self._state = controls_file(settings.state_dir), state_file(settings.state_dir)
        self._serial = 0
        if not settings.state_dir.is_dir():
            raise UsageError(f"there is no {settings.state_dir}, so no agent has run here; check --config")

    def clusters(self, name: str | None) -> list[str]:
        known = list(self._settings.clusters)
        if name is not None and name not in known:
            raise UsageError(f"this agent has no cluster {name!r}; it has {', '.join(known)}")
        return [name] if name else known

    def pause(self, clusters: list[str], reason: str, command: Command | None = None) -> None:
        with self._editing() as controls:
            controls.paused |= dict.fromkeys(clusters, _instruction(reason, command))

    def modes(self) -> dict[str, str]:
        return {name: kept.route.mode for name, kept in self._state.load().routes.items()}

    def pauses(self) -> dict[str, Instruction]:
        return self._controls.load().paused

    def resume(self, clusters: list[str]) -> None:
        with self._editing() as controls:
            controls.paused = {
                name: instruction for name, instruction in controls.paused.items() if name not in clusters
            }

    def check_can_pin(self, cluster: str, server: str) -> None:
        self.clusters(cluster)
        kept = self._state.load().routes.get(cluster)
        if kept is None:
            raise UsageError(f"the agent has never had a route for {cluster}, so it knows no server")
        if server not in kept.route.servers:
            raise UsageError(f"{cluster} has no server {server!r}; its servers are {', '.join(kept.route.servers)}")
        if kept.route.mode == "observe":
            raise UsageError(f"{cluster} is in observe mode, in which the agent does not change the proxy")

    def pin(self, cluster: str, server: str, reason: str) -> None:
        self.check_can_pin(cluster, server)
        with self._editing() as controls:
            _check_is_not_paused(controls, cluster)
            controls.pinned[cluster] = Pin(server=server, **dict(_instruction(reason)))

    def unpin(self, cluster: str) -> None:
        self.clusters(cluster)
        with self._editing() as controls:
            _check_is_not_paused(controls, cluster)
            controls.pinned.pop(cluster, None)

    def check_is_not_pinned(self, cluster: str) -> None:
        if pin := self._controls.load().pinned.get(cluster):
            fix = f"first run `tillerman agent unpin-writer {cluster}`"
            raise UsageError(f"the writer is pinned to {pin.server}, and would stay there; {fix}")

    @contextlib.contextmanager
    def paused_for(self, clusters: list[str], command: Command) -> Iterator[None]:
        """Pause the clusters. If the block raises, restore the earlier pauses; otherwise stay paused."""
        before = self._controls.load().paused
        self.pause(clusters, REASONS[command], command)
        try:
            self.has_been_applied()
            yield
        except BaseException:
            with self._editing() as controls:
                others = {name: instruction for name, instruction in controls.paused.items() if name not in clusters}
                controls.paused = others | {name: before[name] for name in clusters if name in before}
            raise

    def has_been_applied(self) -> bool:
        """Waits for the agent to take up the last change. False if it does not seem to run."""
        deadline = time.monotonic() + _PATIENCE
        while self._state.load().controls_applied < self._serial:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def describe(self) -> Iterator[str]:
        controls, routes = self._controls.load(), self._state.load().routes
        if controls.drained:
            yield f"{self._settings.name} was drained {controls.drained.describe()}"
        for name in self._settings.clusters:
            if kept := routes.get(name):
                epoch, writer = _newest(kept)
                yield f"{name}: the newest route has epoch {epoch}, and the writer is {writer or 'none'}"
            else:
                yield f"{name}: no route yet"
            if pause := controls.paused.get(name):
                yield f"{name}: paused {pause.describe()}"
            if pin := controls.pinned.get(name):
                yield f"{name}: the writer was pinned to {pin.server} {pin.describe()}"

    def document(self) -> dict[str, Any]:
        controls, routes = self._controls.load().model_dump(mode="json"), self._state.load().routes
        clusters = {}
        for name in self._settings.clusters:
            epoch, writer = _newest(routes[name]) if name in routes else (None, None)
            instructions = {key: controls[key].get(name) for key in ("paused", "pinned")}
            clusters[name] = {"epoch": epoch, "writer": writer, **instructions}
        return {"name": self._settings.name, "drained": controls["drained"], "clusters": clusters}

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Controls]:
        with self._controls.editing() as controls:
            yield controls
            self._serial = controls.serial = max(controls.serial, self._state.load().controls_applied) + 1


def _newest(kept: KeptRoute) -> tuple[int, str | None]:
    """The epoch and the writer."""
    return (kept.followed.epoch, kept.followed.primary) if kept.followed else (kept.route.epoch, kept.route.writer)


def _check_is_not_paused(controls: Controls, cluster: str) -> None:
    if cluster in controls.paused:
        raise UsageError(f"the agent is paused, and would not apply it; first run `tillerman agent resume {cluster}`")


def _instruction(reason: str, command: Command | None = None) -> Instruction:
    if len(reason) > _LONGEST_REASON or not reason.isprintable():
        raise UsageError(f"--reason must be one line of at most {_LONGEST_REASON} characters")
    try:
        person = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        person = f"user {os.getuid()}"
    return Instruction(by=person, since=datetime.now(UTC), reason=reason, command=command)
