"""What can be wrong with the controllers themselves."""

from collections.abc import Iterator
from dataclasses import replace

from tillerman_controller.model.events import Event
from tillerman_controller.model.situation import Situation
from tillerman_core.conditions import Condition

# In seconds. A restart takes less than the first. After the second, the controller counts as retired.
_DOWN_AFTER, _FORGOTTEN_AFTER = 60, 86400
_MOST_REMEMBERED = 20


def review(situation: Situation) -> Situation:
    """Store which controllers there are, so that the next leader misses one that has died."""
    announced, running = situation.state.announced, situation.snapshot.controllers.running
    missing = {
        url: since or situation.snapshot.wall
        for url, since in announced.controllers.items()
        if running and url not in running and (since is None or situation.seconds_since(since) < _FORGOTTEN_AFTER)
    }
    # Each new controller is taken to replace one that is missing.
    replaced = len(running - announced.controllers.keys())
    kept = sorted(missing, key=missing.__getitem__)[replaced:][-_MOST_REMEMBERED:]
    return situation.with_parts(
        replace(announced, controllers=dict.fromkeys(running) | {url: missing[url] for url in kept})
    )


def conditions(situation: Situation) -> Iterator[Event]:
    if error := situation.snapshot.controllers.reload_error:
        yield situation.report(Condition.RELOAD_FAILED, error=error)
    for url, since in situation.state.announced.controllers.items():
        if since and situation.seconds_since(since) >= _DOWN_AFTER:
            left = len(situation.snapshot.controllers.running)
            yield situation.report(Condition.CONTROLLER_DOWN, key=f"controller_down:{url}", url=url, left=left)
