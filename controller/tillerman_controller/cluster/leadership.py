"""The clusters that this controller leads: taking them up, giving them up, and reporting store failures."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial

import structlog

from tillerman_controller.alerts.alerter import Alerter, EventFeed
from tillerman_controller.alerts.store_alarm import StoreAlarm
from tillerman_controller.cluster import topologies
from tillerman_controller.cluster.runner import Runner
from tillerman_controller.cluster.trend import Trend
from tillerman_controller.model import leaders
from tillerman_controller.model.snapshot import Controllers
from tillerman_controller.observe import certificates
from tillerman_controller.observe.pace import FailureElsewhere
from tillerman_controller.operations.cluster import Cluster, Dependencies
from tillerman_controller.store.elections import Elections
from tillerman_controller.store.interface import Deposed, Store, StoreError
from tillerman_core.database import LeaderLease
from tillerman_core.settings.controller import ClusterSettings, ControllerSettings
from tillerman_core.settings.tls import context_for_servers
from tillerman_core.settings.values import Address
from tillerman_mysql.connection import Login
from tillerman_mysql.server import Server
from tillerman_service.chat import Chat
from tillerman_service.tasks import BackgroundJobs, WakeUp, first_of, now

log = structlog.get_logger()

_LOOK_EVERY, _RETRY_AFTER, _TIDY_EVERY = 0.25, 1.0, 60.0
# The store is tried this often. One failure may be an election in etcd, so it takes two in a row.
_TRY_WRITING_EVERY, _FAILURES_THAT_COUNT = 2.0, 2


@dataclass(frozen=True)
class LedCluster:
    """A cluster that is led from here."""

    cluster: Cluster
    runner: Runner
    trend: Trend
    since: float
    hand_over: asyncio.Event = field(default_factory=asyncio.Event)


class Leadership:
    def __init__(
        self,
        settings: ControllerSettings,
        store: Store,
        elections: Elections,
        chat: Chat,
        reload_error: Callable[[], str],
    ) -> None:
        self.settings, self.store, self.elections, self.chat = settings, store, elections, chat
        self.led: dict[str, LedCluster] = {}
        self.news = EventFeed()
        self.alarm = StoreAlarm(settings, chat)
        self._failure_elsewhere = FailureElsewhere()
        self.on_led_changed: Callable[[str], None] = lambda _: None
        self._wake_up = WakeUp()
        self._terms = BackgroundJobs(self._wake_up.wake)
        self._turned_at = 0.0
        self._failed_writes = 0
        self._reload_error = reload_error

    def turned_at(self) -> float | None:
        """Return the oldest of the loops' last run times. A cluster that was just taken up counts from then."""
        return (
            min(
                [
                    self._turned_at,
                    *(led_cluster.runner.turned_at() or led_cluster.since for led_cluster in self.led.values()),
                ]
            )
            or None
        )

    async def run(self) -> None:
        await first_of(self._take_part(), self._mind_the_store(), self._try_writing())

    async def _take_part(self) -> None:
        while True:
            try:
                await first_of(self.elections.session(self._wake_up.wake, self.news.wake), self._share_out())
            except Deposed as error:
                log.warning(f"nothing is led from here until it has a new lease: {error}")
            except StoreError as error:
                self.alarm.fails(None, str(error))
            finally:
                await self._terms.stop()
                await self.elections.leave()
            await asyncio.sleep(_LOOK_EVERY)

    async def _share_out(self) -> None:
        vacant_since: dict[str, float] = {}
        # Since when another controller has led each cluster. One with the same store fault would give it up at once.
        led_since: dict[str, float] = {}
        while True:
            await self._wake_up.wait(_LOOK_EVERY)
            standing, busy = self.elections.standing, self._terms.busy()
            if standing.me is None:
                continue
            if self._failed_writes < _FAILURES_THAT_COUNT:
                self.alarm.works(None)
            for name in self.settings.clusters:
                if led_cluster := self.led.get(name):
                    self._review(led_cluster)
                elif standing.leaders.get(name, standing.me) != standing.me:
                    vacant_since.pop(name, None)
                    if now() - led_since.setdefault(name, now()) > self.settings.lease:
                        self.alarm.works(name)
                    continue
                elif name not in busy and leaders.should_stand(
                    standing, name, now() - vacant_since.setdefault(name, now())
                ):
                    del vacant_since[name]
                    self._terms.start(name, self._serve_a_term(name))
                led_since.pop(name, None)

    def _review(self, led_cluster: LedCluster) -> None:
        cluster = led_cluster.cluster
        if now() - led_cluster.since > self.settings.lease:
            self.alarm.works(cluster.name)
        since = max(led_cluster.since, cluster.asked_at)
        if leaders.should_hand_over(self.elections.standing, cluster.name, now(), since) and cluster.is_calm():
            led_cluster.hand_over.set()

    async def _serve_a_term(self, name: str) -> None:
        """Lead one cluster until the term ends. A store failure here does not affect the other clusters."""
        pause = 0.0
        try:
            await self._lead(name, await self.elections.stand(name))
        except Deposed as error:
            log.info(str(error))
        except StoreError as error:
            self.alarm.fails(name, str(error))
            pause = _RETRY_AFTER
        with contextlib.suppress(StoreError):
            await self.elections.resign(name)
        await asyncio.sleep(pause or _LOOK_EVERY)

    async def _lead(self, name: str, leader_lease: LeaderLease | None) -> None:
        runner = Runner(cluster := self._cluster(name, leader_lease))
        await runner.recover()
        alerter = Alerter(cluster, self.store, self.chat, await self.store.load_alerter(name))
        led_cluster = self.led[name] = LedCluster(cluster, runner, Trend(cluster), now())
        self.on_led_changed(name)
        if leader_lease:
            log.info("this controller leads", cluster=name)
        try:
            with self.news.waking(alerter.wake_up, name):
                expiries = certificates.watch(cluster.databases, cluster.expiries, self.settings.expiries(name))
                await first_of(
                    runner.run(), alerter.run(), led_cluster.trend.run(), expiries, led_cluster.hand_over.wait()
                )
        finally:
            alerter.close()
            del self.led[name]
            self.on_led_changed(name)

    def _cluster(self, name: str, leader_lease: LeaderLease | None) -> Cluster:
        settings, folder = self.settings.clusters[name], self.settings.store.path.parent
        servers = partial(connect, name, settings, leader_lease)
        about = Dependencies(
            self.store,
            servers,
            self.news.tell,
            folder,
            leader=self.settings.api.url,
            leader_lease=leader_lease,
            failure_elsewhere=self._failure_elsewhere,
            controllers=partial(self._controllers, name),
        )
        return Cluster(name, settings, topologies.of(settings), about)

    def _controllers(self, cluster: str) -> Controllers:
        members = self.elections.standing.members.values() if self.settings.store.etcd else ()
        errors = {member.url: member.reload_error for member in members if cluster in member.clusters}
        running, errors = frozenset(errors), errors | {self.settings.api.url: self._reload_error()}
        return Controllers(running, "; ".join(f"the controller at {url}: {why}" for url, why in errors.items() if why))

    @contextlib.asynccontextmanager
    async def glance(self, name: str) -> AsyncIterator[Cluster]:
        """Poll a cluster that nobody leads once, with whatever state the store can still give. This changes nothing."""
        cluster = self._cluster(name, None)
        try:
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(self.settings.lease / 2):
                    cluster.state = (await self.store.load(name, may_be_old=True))[0]
            cluster.take_in_members()
            await first_of(cluster.observer.run(), cluster.until_first_look())
            yield cluster
        finally:
            cluster.close_connections()

    async def _mind_the_store(self) -> None:
        tidied_at = now()
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            self.alarm.review()
            self.elections.reload_error = self._reload_error()
            self._turned_at = now()
            if now() - tidied_at >= _TIDY_EVERY:
                tidied_at = now()
                self._terms.start("", self._tidy())

    async def _try_writing(self) -> None:
        """A calm cluster stores nothing, so a full disk would otherwise show only when a failover needs it."""
        while True:
            await asyncio.sleep(_TRY_WRITING_EVERY)
            try:
                await self.store.try_writing()
                self._failed_writes = 0
            except StoreError as error:
                self._failed_writes += 1
                if self._failed_writes >= _FAILURES_THAT_COUNT:
                    self.alarm.fails(None, str(error))

    async def _tidy(self) -> None:
        try:
            await self.store.tidy()
        except StoreError as error:
            log.warning(f"the history could not be trimmed: {error}")


def connect(name: str, cluster: ClusterSettings, leader_lease: LeaderLease | None, address: Address) -> Server:
    login = Login(address, cluster.user, cluster.password.get_secret_value(), context_for_servers(cluster.tls))
    # The timeout is below failure_timeout, so a silent primary is unreachable by the time that the replicas confirm it.
    return Server(name, login, cluster.failure_timeout * 0.8, leader_lease, cluster.channel_at(address))
