"""The one place that chooses a topology."""

from tillerman_controller.galera.topology import Galera
from tillerman_controller.operations.topology import Topology
from tillerman_controller.replication.topology import Replication
from tillerman_core.settings.controller import ClusterSettings


def of(settings: ClusterSettings) -> Topology:
    return Galera() if settings.topology == "galera" else Replication()
