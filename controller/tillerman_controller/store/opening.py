"""The store that the settings name."""

import contextlib
import os
from collections.abc import AsyncIterator

from tillerman_controller.store.elections import Elections, EtcdElections, NoElections
from tillerman_controller.store.etcd import EtcdStore
from tillerman_controller.store.etcd_client import Etcd
from tillerman_controller.store.interface import Store
from tillerman_controller.store.sqlite import SqliteStore
from tillerman_core.settings.controller import ControllerSettings


@contextlib.asynccontextmanager
async def opened(settings: ControllerSettings, only_to_read: bool = False) -> AsyncIterator[tuple[Store, Elections]]:
    if etcd := settings.store.etcd:
        async with contextlib.aclosing(Etcd(etcd, settings.lease)) as client:
            store = EtcdStore(client, etcd.prefix, etcd.compact)
            # A controller prepares the store with each lease, since it has to start while etcd is down too.
            if only_to_read:
                await store.stored_format()
            yield store, EtcdElections(store, settings.api.url, settings.clusters, settings.lease)
    else:
        with contextlib.closing(SqliteStore(settings.store.path, only_to_read)) as file:
            yield file, NoElections(settings.api.url, settings.clusters)


def hand_to_the_service(settings: ControllerSettings) -> None:
    """When run as root, give the SQLite store's files to the owner of their folder."""
    path = settings.store.path
    if os.geteuid() == 0 and not settings.store.etcd:
        owner = path.parent.stat()
        for file in path.parent.glob(f"{path.name}*"):
            os.chown(file, owner.st_uid, owner.st_gid, follow_symlinks=False)
