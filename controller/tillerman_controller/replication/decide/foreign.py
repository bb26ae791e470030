"""Recognises what tillerman does not manage. Such a cluster is followed, whatever its mode."""

from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Foreign
from tillerman_core.recognition import recognise


def review(situation: Situation) -> Situation:
    known = situation.last_seen
    replicas = {name: status.source for name, status in known.items() if status.source and situation.source_of(status)}
    # A person who applies a relay log by hand turns GTID positioning off briefly, with the receiver stopped.
    is_handiwork = situation.state.foreign is None and all(source.receiver == "stopped" for source in replicas.values())
    found = recognise(known, situation.state.primary, () if is_handiwork else replicas)
    if found is None:
        # Clear the mark only once every server has answered, because the evidence may be on one that has not.
        is_over = situation.state.foreign is not None and known.keys() == situation.settings.servers.keys()
        return situation.with_state(replace(situation.state, foreign=None)) if is_over else situation
    if situation.settings.managed:
        situation = replace(
            situation, settings=situation.settings.model_copy(update={"mode": "follow"}), mode_overruled=True
        )
    return situation.with_state(replace(situation.state, foreign=Foreign(kind=found[0], evidence=found[1])))
