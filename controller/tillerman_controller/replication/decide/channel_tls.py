"""Keeps replication encrypted. A server forgets its channel's TLS when it is promoted or rebuilt, so that is stored."""

from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ChannelTls, Source


def review(s: Situation) -> Situation:
    """What a channel shows counts, also when a person has turned its TLS off."""
    shown = {name: status.source.tls for name in s.others if (status := s.status(name)) and status.source}
    known = {name: shown.get(name, s.state.channels.tls.get(name)) for name in s.settings.servers}
    return s.storing(replace(s.state.channels, tls={name: tls for name, tls in known.items() if tls}))


def to_set(s: Situation, name: str, source: Source | None) -> ChannelTls | None:
    """For a channel that has none: what this server last had, since a certificate may be its own, or else another's."""
    own, usual = s.state.channels.tls.get(name), ChannelTls() if _every_server_offers_tls(s) else None
    if source is None:
        return own or next(iter(s.state.channels.tls.values()), usual)
    return (own or usual) if usual and source.tls is None else None


def is_due(s: Situation, source: Source) -> bool:
    """A channel is encrypted while all is well, so that a failover is not the first time that this is tried."""
    return source.tls is None and s.primary_is_open and _every_server_offers_tls(s)


def _every_server_offers_tls(s: Situation) -> bool:
    """Any of them may be a source one day. One that is down counts as it was last seen."""
    return all(track.last and track.last.status.encrypted for track in s.snapshot.servers.values())
