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
        return next((one for one in self.tree.all("vrrp_instance") if one.path.name == INCLUDE_NAME), None)

    @property
    def folder(self) -> Path:
        return self.ours.path.parent if self.ours else self.tree.path.parent

    def edit(self, advice: str) -> list[Step]:
        return [step("by_hand", self.host, advice), self.reload]

    @property
    def reload(self) -> Step:
        return step("shell", self.host, "systemctl reload keepalived")


def rendered(k: Keepalived) -> Iterator[Finding]:
    if k.outdated:
        command = shlex.join(
            ["tillerman", "keepalived", "render", "--config", str(k.agent_config), "--into", str(k.folder)]
        )
        problem = f"{' and '.join(k.outdated)} in {k.folder} does not match the agent's settings"
        yield Finding("keepalived_rendered", "error", k.host, problem, [step("shell", k.host, command), k.reload])


def changeover(k: Keepalived) -> Iterator[Finding]:
    rivals = [
        one
        for one in k.tree.all("vrrp_instance")
        if one.path.name != INCLUDE_NAME
        and any(
            "address" in shared or one.value("interface") == k.settings.interface
            for shared in in_common(k.settings, one)
        )
    ]
    edits = [f"remove lines {one.first_line} to {one.last_line} of {one.path}" for one in rivals]
    edits += [f"add `include {k.folder / INCLUDE_NAME}` to {k.tree.path}"] if k.ours is None else []
    if edits:
        problem = "keepalived does not follow the agent"
        if rivals:
            problem = (
                f"the instance {rivals[0].name} has the same address or id, and VRRP 2 and 3 do not hear each other. "
                "So remove it on the other hosts first, then change over on the holder, and add the include on the "
                "others last"
            )
        fix = [step("by_hand", k.host, *edits), k.reload]
        yield Finding("keepalived_changeover", "error" if k.ours else "warning", k.host, problem, fix)


def misspelt_block(k: Keepalived) -> Iterator[Finding]:
    for entry in k.tree.children:
        word = entry.words[0]
        if word not in (*_BLOCKS, *_ALIKE_AND_VALID) and (close := difflib.get_close_matches(word, _BLOCKS, 1, 0.85)):
            problem = f"keepalived skips the block {word}, so whatever relies on it is not tracked"
            yield Finding(
                "keepalived_spelling", "warning", k.host, problem, k.edit(f"at {entry.place}, write {close[0]}")
            )


def reload_check(k: Keepalived) -> Iterator[Finding]:
    present = {entry.words[0] for block in k.tree.all("global_defs") for entry in block.children}
    if missing := [one for one in ("enable_script_security", "reload_check_config") if one not in present]:
        fix = k.edit(f"add {' and '.join(missing)} to global_defs in {k.tree.path}")
        if "reload_check_config" in present:
            problem = "with reload_check_config and no script security, keepalived does not start"
            yield Finding("keepalived_reload_check", "error", k.host, problem, fix)
        else:
            problem = "a reload with a mistake in the settings can drop the address"
            yield Finding("keepalived_reload_check", "warning", k.host, problem, fix)


def config_test(k: Keepalived) -> Iterator[Finding]:
    if complaints := [line for line in k.complaints if "script_security" not in line]:
        problem = f"`keepalived --config-test` says: {'; '.join(complaints[:5])}"
        yield Finding("keepalived_config", "error", k.host, problem, k.edit(f"correct that in {k.tree.path}"))


CHECKS = (rendered, changeover, misspelt_block, reload_check, config_test)
