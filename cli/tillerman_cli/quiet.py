"""`switchover --wait-until-quiet`: dry runs, which hold no write, until one finds the way clear."""

import time
from typing import TYPE_CHECKING

from tillerman_cli.output import Document, say
from tillerman_core.errors import Refused

if TYPE_CHECKING:
    from tillerman_cli.api import Api

# The refusals that pass by themselves.
BUSY = ("sessions_in_the_way", "schema_change_running", "primary_busy", "target_lagging")
_PAUSE, _SAY_AGAIN_AFTER = 1.0, 60.0


def start_when_quiet(api: "Api", route: str, body: Document, seconds: float) -> Document:
    """Returns the operation. When the time is up, the clients are cut if that was asked for, or it is refused."""
    deadline = time.monotonic() + seconds
    body = body | {"expected_epoch": api.get(route.rpartition("/")[0])["epoch"]}
    said: tuple[str | None, float] = (None, 0.0)
    while True:
        try:
            api.post(route, body | {"dry_run": True, "cut_clients": False})
            return api.post(route, body)
        except Refused as refusal:
            is_late = time.monotonic() + _PAUSE > deadline
            if refusal.code in BUSY and is_late and body["cut_clients"]:
                return api.post(route, body)
            if refusal.code not in BUSY or is_late:
                raise
            if refusal.code != said[0] or time.monotonic() - said[1] > _SAY_AGAIN_AFTER:
                say(f"       ...  {str(refusal).partition('. ')[0]}")
                said = (refusal.code, time.monotonic())
        time.sleep(_PAUSE)
