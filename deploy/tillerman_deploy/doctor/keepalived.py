"""Checks of keepalived's settings on a proxy host."""

import difflib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tillerman_core.settings.agent import KeepalivedSettings
from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.steps import Step, step
from tillerman_keepalived.conf import Entry
from tillerman_keepalived.render import INCLUDE_NAME, in_common

_BLOCKS = ("global_defs", "vrrp_instance", "vrrp_script", "vrrp_sync_group", "track_file", "virtual_server")
_ALIKE_AND_VALID = ("virtual_server_group", "vrrp_track_file", "vrrp_track_process", "track_group")


@dataclass(frozen=True)
class Keepalived:
    host: str
    agent_config: Path
    settings: KeepalivedSettings
    tree: Entry
    # The files that `keepalived render` would write otherwise than they are.
    outdated: list[str]
    complaints: list[str]

    @property
    def ours(self) -> Entry | None:
        return next((entry for entry in self.tree.all("vrrp_instance") if entry.path.name == INCLUDE_NAME), None)

    @property
    def folder(self) -> Path:
        return self.ours.path.parent if self.ours else self.tree.path.parent

    def edit(self, advice: str) -> list[Step]:
        return [step("by_hand", self.host, advice), self.reload]

    @property
    def reload(self) -> Step:
        return step("shell", self.host, "systemctl reload keepalived")


def rendered(keepalived: Keepalived) -> Iterator[Finding]:
    if keepalived.outdated:
        command = shlex.join(
            [
                "tillerman",
                "keepalived",
                "render",
                "--config",
                str(keepalived.agent_config),
                "--into",
                str(keepalived.folder),
            ]
        )
        problem = f"{' and '.join(keepalived.outdated)} in {keepalived.folder} does not match the agent's settings"
        yield Finding(
            "keepalived_rendered",
            "error",
            keepalived.host,
            problem,
            [step("shell", keepalived.host, command), keepalived.reload],
        )


def changeover(keepalived: Keepalived) -> Iterator[Finding]:
    rivals = [
        entry
        for entry in keepalived.tree.all("vrrp_instance")
        if entry.path.name != INCLUDE_NAME
        and any(
            "address" in shared or entry.value("interface") == keepalived.settings.interface
            for shared in in_common(keepalived.settings, entry)
        )
    ]
    edits = [f"remove lines {entry.first_line} to {entry.last_line} of {entry.path}" for entry in rivals]
    edits += (
        [f"add `include {keepalived.folder / INCLUDE_NAME}` to {keepalived.tree.path}"]
        if keepalived.ours is None
        else []
    )
    if edits:
        problem = "keepalived does not follow the agent"
        if rivals:
            problem = (
                f"the instance {rivals[0].name} has the same address or id, and VRRP 2 and 3 do not hear each other. "
                "So remove it on the other hosts first, then change over on the holder, and add the include on the "
                "others last"
            )
        fix = [step("by_hand", keepalived.host, *edits), keepalived.reload]
        yield Finding("keepalived_changeover", "error" if keepalived.ours else "warning", keepalived.host, problem, fix)


def misspelt_block(keepalived: Keepalived) -> Iterator[Finding]:
    for entry in keepalived.tree.children:
        word = entry.words[0]
        if word not in (*_BLOCKS, *_ALIKE_AND_VALID) and (close := difflib.get_close_matches(word, _BLOCKS, 1, 0.85)):
            problem = f"keepalived skips the block {word}, so whatever relies on it is not tracked"
            yield Finding(
                "keepalived_spelling",
                "warning",
                keepalived.host,
                problem,
                keepalived.edit(f"at {entry.place}, write {close[0]}"),
            )


def reload_check(keepalived: Keepalived) -> Iterator[Finding]:
    present = {entry.words[0] for block in keepalived.tree.all("global_defs") for entry in block.children}
    if missing := [keyword for keyword in ("enable_script_security", "reload_check_config") if keyword not in present]:
        fix = keepalived.edit(f"add {' and '.join(missing)} to global_defs in {keepalived.tree.path}")
        if "reload_check_config" in present:
            problem = "with reload_check_config and no script security, keepalived does not start"
            yield Finding("keepalived_reload_check", "error", keepalived.host, problem, fix)
        else:
            problem = "a reload with a mistake in the settings can drop the address"
            yield Finding("keepalived_reload_check", "warning", keepalived.host, problem, fix)


def config_test(keepalived: Keepalived) -> Iterator[Finding]:
    if complaints := [line for line in keepalived.complaints if "script_security" not in line]:
        problem = f"`keepalived --config-test` says: {'; '.join(complaints[:5])}"
        yield Finding(
            "keepalived_config",
            "error",
            keepalived.host,
            problem,
            keepalived.edit(f"correct that in {keepalived.tree.path}"),
        )


CHECKS = (rendered, changeover, misspelt_block, reload_check, config_test)
