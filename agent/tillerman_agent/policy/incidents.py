"""What an agent tells people while no controller answers: one opening and one closing for each trouble."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from tillerman_core import advice
from tillerman_core.alerts import Alert, line, lines, runbook_line, show_duration, show_time, way_on

# A cluster's name, or the host's, and a problem's key.
Key = tuple[str, str]
_SETTLE_FOR = timedelta(seconds=30)


@dataclass(frozen=True)
class Look:
    host: str
    wall: datetime
    problems: Mapping[Key, str]
    # Both are False for the length of a controller's restart. The controller reports new problems when it is back.
    linked: bool
    cut_off: bool


@dataclass(frozen=True)
class Told:
    # The problems that a controller or this agent has already reported.
    known: frozenset[Key] = frozenset()
    # The alerts that this agent has opened, and when each problem was last seen.
    open: Mapping[Key, tuple[Alert, datetime]] = field(default_factory=dict)


def review(told: Told, look: Look) -> tuple[Told, list[Alert]]:
    alerts, still_open = [], {}
    for key, (opening, seen_at) in told.open.items():
        seen_at = look.wall if key in look.problems else seen_at
        if look.linked or look.wall - seen_at >= _SETTLE_FOR:
            alerts.append(_closing(opening, look))
        else:
            still_open[key] = (opening, seen_at)
    known = frozenset(look.problems) if look.linked else told.known & frozenset(look.problems)
    new = sorted(look.problems.keys() - known - still_open.keys()) if look.cut_off else []
    echoes = [key for key in new if _kind(key) in advice.ECHOES]
    for key in new:
        # Side effects get no alert of their own, except no_fit_reader: the page that may follow says more.
        if _kind(key) not in advice.ECHOES or key[1].startswith("no_fit_reader"):
            still_open[key] = (_opening(key, [echo for echo in echoes if echo != key], look), look.wall)
            alerts.append(still_open[key][0])
    return Told(known | frozenset(new), still_open), alerts


def _kind(key: Key) -> str:
    return key[1].partition(":")[0]


def _opening(key: Key, others: list[Key], look: Look) -> Alert:
    kind, guide = _kind(key), advice.of(_kind(key))
    body = [
        *line("What happened", f"on {look.host}: {look.problems[key]}"),
        *lines("Also", (look.problems[other] for other in others)),
        *line("What was done", guide.done),
        *line("What it cost", guide.cost),
        # `tillerman status` needs a controller.
        *way_on(guide.step, ["tillerman agent status"]),
        runbook_line(kind),
        f"From the agent of {look.host}, which has no controller, at {show_time(look.wall)}",
    ]
    return Alert(
        about=key[0],
        kind=kind,
        severity="page" if kind in advice.PAGES_OF_AN_AGENT else "warning",
        body="\n".join(body),
        time=look.wall,
        incident=f"{look.host}/{key[0]}/{key[1]}/{look.wall:%Y%m%dT%H%M%S}",
    )


def _closing(opening: Alert, look: Look) -> Alert:
    outcome = "a controller answers, and takes it from here" if look.linked else "that has ended"
    [body] = line(
        f"Over after {show_duration((look.wall - opening.time).total_seconds())}", f"on {look.host}, {outcome}"
    )
    return opening.model_copy(update={"body": body, "time": look.wall, "closes": True})
