"""Keeps replication encrypted. A server forgets its channel's TLS when it is promoted or rebuilt, so that is stored."""

from tillerman_controller.decide.situation import Situation
from tillerman_core.observation import ChannelTls


def review(s: Situation) -> Situation:
    """What a channel shows counts, also when a person has turned its TLS off."""
    shown = {name: status.source.tls for name in s.others if (status := s.status(name)) and status.source}
    known = {name: shown.get(name, s.state.channel_tls.get(name)) for name in s.settings.servers}
    return s.storing(channel_tls={name: tls for name, tls in known.items() if tls})


def for_a_new_channel(s: Situation, name: str) -> ChannelTls | None:
    """What this server last had, since a certificate may be its own. Failing that, what another has."""
    return s.state.channel_tls.get(name) or next(iter(s.state.channel_tls.values()), None)
