"""The last few minutes of a cluster's lag and readiness, for its page. They are not stored."""

import asyncio
from collections import deque
from datetime import datetime

from pydantic import BaseModel

from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.rules import readiness

KEPT_READINGS = 300


class Reading(BaseModel):
    time: datetime
    ready: bool
    lag_seconds: dict[str, float | None]


class Trend:
    def __init__(self, cluster: Cluster) -> None:
        self.readings: deque[Reading] = deque(maxlen=KEPT_READINGS)
        self._cluster = cluster

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            situation = self._cluster.situation()
            lags = {
                name: situation.lag_seconds(name) if situation.status(name) else None
                for name in situation.settings.servers
            }
            ready = situation.primary is not None and not readiness.forecast(situation).obstacles
            self.readings.append(Reading(time=situation.snapshot.wall, ready=ready, lag_seconds=lags))
