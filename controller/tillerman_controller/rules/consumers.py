"""Finds the readers of a server's binlog that are not members of the cluster. They are shown, and left alone."""

from tillerman_controller.model.situation import Situation
from tillerman_core.topology import BinlogReader


def of(situation: Situation, server: str) -> list[BinlogReader]:
    return last_seen_on(situation, server) if situation.status(server) else []


def last_seen_on(situation: Situation, server: str) -> list[BinlogReader]:
    if (status := situation.last_seen.get(server)) is None:
        return []
    left = list(status.binlog_readers)
    for name, track in situation.snapshot.servers.items():
        source, place = track.last.status.source if track.last else None, situation.settings.servers[name]
        users = {situation.settings.replication_account(name), source.user if source else None}
        own = [one for one in left if one.user in users and one.host in (place.host, place.replication_host)]
        # The server may know a member by another name or address than the settings do.
        if not own and source and situation.member_at(source) == server:
            own = [one for one in left if one.user == source.user][:1]
        for reader in own:
            left.remove(reader)
    # Leave out the controller, which connects as a binlog reader to read errant transactions.
    return [one for one in left if one.user != situation.settings.user]
