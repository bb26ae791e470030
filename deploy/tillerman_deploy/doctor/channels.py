"""Checks of the replication channels that are not tillerman's."""

from collections.abc import Iterator

from tillerman_core.topology import Channel
from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step


def _feeds_of_primary(estate: Estate) -> list[Channel]:
    if estate.primary is None:
        return []
    status = estate.servers[estate.primary].status
    return [
        channel
        for channel in (status.own_channel, *status.other_channels)
        if channel and estate.member_at(channel) is None
    ]


def feed(estate: Estate) -> Iterator[Finding]:
    for channel in _feeds_of_primary(estate) if not estate.settings.strand_feeds else ():
        problem = f"a promotion would strand its feed from {channel.host}:{channel.port}, so nothing fails over unasked"
        fix = [
            step("by_hand", "the controller", "have an after_promotion command move the feed, or be ready to"),
            step("by_hand", "the controller", f"then set strand_feeds = true in [clusters.{estate.name}]"),
        ]
        yield Finding("feed", "warning", estate.primary or "", problem, fix)


def feed_domain(estate: Estate) -> Iterator[Finding]:
    for channel in _feeds_of_primary(estate):
        status = estate.servers[estate.primary or ""].status
        if status.domain in status.executed.of_origins([channel.origin, *estate.origins_of(channel)]).domains():
            problem = (
                f"its feed from {channel.host} writes in GTID domain {status.domain} too, so no failover is lossless"
            )
            fix = step("by_hand", "every server", "give the cluster a gtid_domain_id of its own")
            yield Finding("feed_domain", "error", estate.primary or "", problem, [fix])


def stray_channel(estate: Estate) -> Iterator[Finding]:
    for name, server in estate.servers.items():
        for channel in server.status.other_channels:
            if source := estate.member_at(channel):
                problem = (
                    f"it replicates from {source} on the channel {channel.name!r}, which tillerman would not re-point"
                )
                fix = step("by_hand", "the controller", f'give {name} channel = "{channel.name}"')
                yield Finding("stray_channel", "error", name, problem, [fix])


CHECKS = (feed, feed_domain, stray_channel)
