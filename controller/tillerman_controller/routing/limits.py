"""Lag limits that a person has changed at run time. They stay until they are reset, whatever the file says."""

from collections.abc import Mapping
from dataclasses import replace

from tillerman_controller.model.events import Event, notice
from tillerman_controller.model.situation import Situation
from tillerman_core.refusals import Refusal
from tillerman_core.route import DEFAULT_GROUP
from tillerman_core.settings.controller import ClusterSettings, LimitSettings, ReaderGroupSettings


def in_force(from_file: ClusterSettings, overrides: Mapping[str, LimitSettings]) -> ClusterSettings:
    if not overrides:
        return from_file
    groups = {}
    for name, group in from_file.groups().items():
        group = overrides.get(name, LimitSettings()).laid_over(group)
        # Keep hard_max_lag at or above max_lag, because the file may have changed since the override was set.
        groups[name] = ReaderGroupSettings.model_validate(
            dict(group) | {"hard_max_lag": max(group.hard_max_lag, group.max_lag)}
        )
    usual = groups[DEFAULT_GROUP].model_dump(exclude={"members"})
    return from_file.model_copy(update=usual | {"reader_groups": groups})


def change(
    situation: Situation, from_file: ClusterSettings, by: str, group: str, given: LimitSettings
) -> tuple[Situation, Event]:
    _check_group(situation, group)
    changes = given.model_dump(exclude_none=True)
    override = situation.state.controls.limits.get(group, LimitSettings()).model_copy(update=changes)
    result = override.laid_over(from_file.groups()[group])
    if result.hard_max_lag < result.max_lag:
        raise Refusal.LIMITS_INCONSISTENT(hard_max_lag=result.hard_max_lag, max_lag=result.max_lag)
    message = f"{by} has set {describe(given)} for reader group {group}"
    limits = situation.state.controls.limits | {group: override}
    return situation.with_parts(replace(situation.state.controls, limits=limits)), notice("limits_changed", message)


def reset(situation: Situation, by: str, group: str) -> tuple[Situation, Event]:
    _check_group(situation, group)
    message = f"{by} has put the limits of reader group {group} back to those of the settings file"
    limits = {name: override for name, override in situation.state.controls.limits.items() if name != group}
    return situation.with_parts(replace(situation.state.controls, limits=limits)), notice("limits_changed", message)


def describe(limits: LimitSettings) -> str:
    stated = limits.model_dump(exclude_none=True)
    return ", ".join(
        f"{key} = {value:g} s" if key.endswith("lag") else f"{key} = {value}" for key, value in stated.items()
    )


def _check_group(situation: Situation, group: str) -> None:
    if group not in (groups := situation.settings.groups()):
        raise Refusal.UNKNOWN_GROUP(situation, group=group, groups=", ".join(groups))
