"""Recognises what tillerman does not manage. Such a cluster is followed, whatever its mode."""

from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Foreign
from tillerman_core.recognition import recognise


def review(s: Situation) -> Situation:
    known = {name: track.last.status for name, track in s.snapshot.servers.items() if track.last}
    replicas = {name: one.source for name, one in known.items() if one.source and s.source_of(one)}
    # A person leaves GTIDs for a moment to apply a relay log by hand, and keeps the receiver stopped.
    is_handiwork = s.state.foreign is None and all(one.receiver == "stopped" for one in replicas.values())
    found = recognise(known, s.state.primary, () if is_handiwork else replicas)
    if found is None:
        # What showed it may be a server that has not answered since this controller started.
        is_over = s.state.foreign is not None and known.keys() == s.settings.servers.keys()
        return s.with_state(replace(s.state, foreign=None)) if is_over else s
    if s.settings.managed:
        s = replace(s, settings=s.settings.model_copy(update={"mode": "follow"}), mode_overruled=True)
    return s.with_state(replace(s.state, foreign=Foreign(kind=found[0], evidence=found[1])))
