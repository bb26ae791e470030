"""Keeps replication encrypted. A server forgets its channel's TLS when it is promoted or rebuilt, so that is stored."""

from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ChannelTls, Source


def review(situation: Situation) -> Situation:
    """Store the TLS options that each channel shows now. If a person has turned TLS off, they are forgotten."""
    channels = situation.state.channels
    shown = {
        name: status.source.tls for name in situation.others if (status := situation.status(name)) and status.source
    }
    known = {name: shown.get(name, channels.tls.get(name)) for name in situation.settings.servers}
    return situation.with_parts(replace(channels, tls={name: tls for name, tls in known.items() if tls}))


def to_set(situation: Situation, name: str, source: Source | None) -> ChannelTls | None:
    """Return TLS options for a channel without TLS. The server's own come first, as its certificate may be unique."""
    own, usual = situation.state.channels.tls.get(name), ChannelTls() if _every_server_offers_tls(situation) else None
    if source is None:
        return own or next(iter(situation.state.channels.tls.values()), usual)
    return (own or usual) if usual and source.tls is None else None


def is_due(situation: Situation, source: Source) -> bool:
    """Whether to encrypt this channel now, while all is well, so that a failover is not the first attempt."""
    return source.tls is None and situation.primary_is_open and _every_server_offers_tls(situation)


def _every_server_offers_tls(situation: Situation) -> bool:
    """Check every server, since any may become a source. One that is down counts as it was last seen."""
    return all(track.last and track.last.status.encrypted for track in situation.snapshot.servers.values())
