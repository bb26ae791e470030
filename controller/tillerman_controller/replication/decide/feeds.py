"""Channels from servers outside the cluster. They are never changed, so a promotion leaves them where they are."""

from dataclasses import replace

from tillerman_controller.model.operation import Request
from tillerman_controller.model.primary import Feed
from tillerman_controller.model.situation import Situation
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.settings.values import Address
from tillerman_core.topology import Channel


def of_primary(s: Situation) -> list[Feed]:
    """As stored, so that they are known when it is dead."""
    return s.state.tenure.record.feeds if s.state.tenure.record else []


def outside_channels(s: Situation, name: str, status: ServerStatus) -> list[Channel]:
    """The one that would be tillerman's counts too where it feeds a primary, or has."""
    if (own := status.own_channel) is None or s.source_of(status):
        return list(status.other_channels)
    is_feed = name == s.state.primary or any(
        feed.channel == status.channel for feed in s.state.channels.stranded.get(name, ())
    )
    return [*status.other_channels, *[own] * is_feed]


def found_on(s: Situation, primary: ServerStatus) -> list[Feed]:
    channels = [one for one in outside_channels(s, s.primary_name, primary) if s.member_at(one) is None]
    return [_learn(s, channel, primary) for channel in channels]


def _learn(s: Situation, channel: Channel, primary: ServerStatus) -> Feed:
    """A channel may not list its origins, and forgets them in a restart. So what arrives counts too, and is kept."""
    blank = Feed(channel=channel.name, source="", origins=[])
    known, record = next((one for one in of_primary(s) if one.channel == channel.name), blank), s.state.tenure.record
    arrived = (primary.executed - GtidSet.parse(record.gtids)).without_origins(s.member_origins) if record else EMPTY
    domains = (arrived | primary.executed.of_origins([channel.origin])).domains().union(known.domains)
    return Feed(
        channel=channel.name,
        source=str(Address(channel.host, channel.port)),
        origins=sorted(s.origins_of(channel).union(arrived.origins(), known.origins)),
        domains=sorted(domains),
        shares_domain=primary.domain in domains,
    )


def origins(feeds: list[Feed]) -> list[str]:
    return sorted({origin for feed in feeds for origin in feed.origins})


def stray_channel(s: Situation, status: ServerStatus) -> str | None:
    """Another channel than tillerman's, on which the server replicates from a member."""
    return next((one.name for one in status.other_channels if s.member_at(one)), None)


def stays_detached(s: Situation, name: str, status: ServerStatus) -> bool:
    return name in s.state.channels.stranded or (status.source is None and stray_channel(s, status) is not None)


def stranding(s: Situation) -> str | None:
    listed = " and ".join(feed.describe() for feed in of_primary(s))
    return f"a promotion strands {listed} on {s.state.primary}" if listed else None


def check_may_strand(s: Situation, request: Request, kind: str) -> list[str]:
    """Returns the line for the plan."""
    if (effect := stranding(s)) is None:
        return []
    if s.settings.strand_feeds or request.strand_feeds:
        return [f"{effect}, as {'strand_feeds allows' if s.settings.strand_feeds else f'{request.by} accepted'}"]
    raise Refused(
        "strands_feed",
        f"{effect}, since tillerman moves no outside channel. To go on, run "
        f"`tillerman {kind} {s.name} --strand-feeds`; to allow it always, set strand_feeds in [clusters.{s.name}]",
    )


def doubt_about_order(s: Situation) -> str | None:
    """MariaDB's numbers tell which replica has more only while one server at a time writes in a domain."""
    shared = [feed.describe() for feed in of_primary(s) if feed.shares_domain]
    return (
        f"{shared[0]} writes in the cluster's own GTID domain; give the cluster a gtid_domain_id of its own"
        if shared
        else None
    )


def review(s: Situation) -> Situation:
    stranded = {
        name: feeds for name, feeds in s.state.channels.stranded.items() if name in s.others and left_to_do(s, name)
    }
    return s.storing(replace(s.state.channels, stranded=stranded))


def left_to_do(s: Situation, name: str) -> str | None:
    """What a person has to do before this former primary can rejoin."""
    status, primary = s.status(name), s.primary
    if name in s.state.rebuilds.half_done:
        return None
    if status is None or primary is None:
        return f"set the feed up on {s.state.primary}, and stop it on {name}"
    channels = outside_channels(s, name, status)
    removal = " and ".join(map(status.on_own_channel, ("STOP REPLICA", "RESET REPLICA ALL")))
    steps = [f"remove it on {name} with {removal}" for one in channels if one.name == status.channel]
    steps = steps or [f"stop it on {name}"] * any(one.running for one in channels)
    if steps or not status.executed.of_origins(s.stranded_origins(name)) <= primary.executed:
        return ", and ".join([f"start the feed on {s.state.primary}", *steps])
    return None
