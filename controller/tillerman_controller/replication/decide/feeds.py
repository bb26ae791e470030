"""Channels from servers outside the cluster. They are never changed, so a promotion leaves them where they are."""

from dataclasses import replace

from tillerman_controller.model.operation import Request
from tillerman_controller.model.primary import Feed
from tillerman_controller.model.situation import Situation
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal
from tillerman_core.settings.values import Address
from tillerman_core.topology import Channel


def of_primary(situation: Situation) -> list[Feed]:
    """Return the primary's feeds from the stored record, so that they are known even when it is dead."""
    return situation.state.tenure.record.feeds if situation.state.tenure.record else []


def outside_channels(situation: Situation, name: str, status: ServerStatus) -> list[Channel]:
    """Return the server's outside channels. tillerman's own channel name counts if it is, or was, used for a feed."""
    if (own := status.own_channel) is None or situation.source_of(status):
        return list(status.other_channels)
    is_feed = name == situation.state.primary or any(
        feed.channel == status.channel for feed in situation.state.channels.stranded.get(name, ())
    )
    return [*status.other_channels, *[own] * is_feed]


def found_on(situation: Situation, primary: ServerStatus) -> list[Feed]:
    channels = [
        channel
        for channel in outside_channels(situation, situation.primary_name, primary)
        if situation.member_at(channel) is None
    ]
    return [_learn(situation, channel, primary) for channel in channels]


def _learn(situation: Situation, channel: Channel, primary: ServerStatus) -> Feed:
    """Build the feed, with origins also learned from what arrives: a channel may omit them, or lose them on restart."""
    blank = Feed(channel=channel.name, source="", origins=[])
    known = next((feed for feed in of_primary(situation) if feed.channel == channel.name), blank)
    record = situation.state.tenure.record
    arrived = (
        (primary.executed - GtidSet.parse(record.gtids)).without_origins(situation.member_origins) if record else EMPTY
    )
    domains = (arrived | primary.executed.of_origins([channel.origin])).domains().union(known.domains)
    return Feed(
        channel=channel.name,
        source=str(Address(channel.host, channel.port)),
        origins=sorted(situation.origins_of(channel).union(arrived.origins(), known.origins)),
        domains=sorted(domains),
        shares_domain=primary.domain in domains,
    )


def origins(feeds: list[Feed]) -> list[str]:
    return sorted({origin for feed in feeds for origin in feed.origins})


def stray_channel(situation: Situation, status: ServerStatus) -> str | None:
    """Return the name of a channel, other than tillerman's, on which the server replicates from a member."""
    return next((channel.name for channel in status.other_channels if situation.member_at(channel)), None)


def stays_detached(situation: Situation, name: str, status: ServerStatus) -> bool:
    return name in situation.state.channels.stranded or (
        status.source is None and stray_channel(situation, status) is not None
    )


def stranding(situation: Situation) -> str | None:
    listed = " and ".join(feed.describe() for feed in of_primary(situation))
    return f"a promotion strands {listed} on {situation.state.primary}" if listed else None


def check_may_strand(situation: Situation, request: Request, kind: str) -> list[str]:
    """Refuse a promotion that would strand a feed, unless that is allowed. Return the line for the plan."""
    settings = situation.settings
    if (effect := stranding(situation)) is None:
        return []
    if settings.strand_feeds or request.strand_feeds:
        return [f"{effect}, as {'strand_feeds allows' if settings.strand_feeds else f'{request.by} accepted'}"]
    raise Refusal.STRANDS_FEED(situation, effect=effect, kind=kind)


def doubt_about_order(situation: Situation) -> str | None:
    """Return a reason if a feed writes in the cluster's MariaDB domain, since GTIDs then cannot rank the replicas."""
    shared = [feed.describe() for feed in of_primary(situation) if feed.shares_domain]
    return (
        f"{shared[0]} writes in the cluster's own GTID domain; give the cluster a gtid_domain_id of its own"
        if shared
        else None
    )


def review(situation: Situation) -> Situation:
    stranded = {
        name: feeds
        for name, feeds in situation.state.channels.stranded.items()
        if name in situation.others and left_to_do(situation, name)
    }
    return situation.with_parts(replace(situation.state.channels, stranded=stranded))


def left_to_do(situation: Situation, name: str) -> str | None:
    """What a person has to do before this former primary can rejoin."""
    status, primary = situation.status(name), situation.primary
    if name in situation.state.rebuilds.half_done:
        return None
    if status is None or primary is None:
        return f"set the feed up on {situation.state.primary}, and stop it on {name}"
    channels = outside_channels(situation, name, status)
    removal = " and ".join(map(status.on_own_channel, ("STOP REPLICA", "RESET REPLICA ALL")))
    steps = [f"remove it on {name} with {removal}" for channel in channels if channel.name == status.channel]
    steps = steps or [f"stop it on {name}"] * any(channel.running for channel in channels)
    if steps or not status.executed.of_origins(situation.stranded_origins(name)) <= primary.executed:
        return ", and ".join([f"start the feed on {situation.state.primary}", *steps])
    return None
