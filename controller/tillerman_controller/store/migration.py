"""What an older format's records become in today's. Fields that it lacks have their defaults."""

from tillerman_controller.model.state import Acker, ClusterState


def upgraded(state: ClusterState, stored_format: int) -> ClusterState:
    if stored_format >= 2:
        return state
    # Format 1 kept no evidence of what an acker's relay log holds, so each has to pass a new barrier.
    ackers = {
        name: Acker(standing="leaving" if acker.standing == "leaving" else "joining")
        for name, acker in state.ackers.items()
    }
    return state.but(ackers=ackers, barrier_round=state.barrier_round + 1)
