"""Checks of the replication channels that are not tillerman's."""

from collections.abc import Iterator

from tillerman_core.topology import Channel
from tillerman_deploy.doctor.findings import Finding
from tillerman_deploy.estate import Estate
from tillerman_deploy.steps import step


def _feeds_of_primary(e: Estate) -> list[Channel]:
    if e.primary is None:
        return []
    status = e.servers[e.primary].status
    return [one for one in (status.own_channel, *status.other_channels) if one and e.member_at(one) is None]


def feed(e: Estate) -> Iterator[Finding]:
    for one in _feeds_of_primary(e) if not e.settings.strand_feeds else ():
        problem = f"a promotion would strand its feed from {one.host}:{one.port}, so nothing fails over unasked"
        fix = [
            step("by_hand", "the controller", "have an after_promotion command move the feed, or be ready to"),
            step("by_hand", "the controller", f"then set strand_feeds = true in [clusters.{e.name}]"),
        ]
        yield Finding("feed", "warning", e.primary or "", problem, fix)


def feed_domain(e: Estate) -> Iterator[Finding]:
    for one in _feeds_of_primary(e):
        status = e.servers[e.primary or ""].status
        if status.domain in status.executed.of_origins([one.origin, *e.origins_of(one)]).domains():
            problem = f"its feed from {one.host} writes in GTID domain {status.domain} too, so no failover is lossless"
            fix = step("by_hand", "every server", "give the cluster a gtid_domain_id of its own")
            yield Finding("feed_domain", "error", e.primary or "", problem, [fix])


def stray_channel(e: Estate) -> Iterator[Finding]:
    for name, server in e.servers.items():
        for one in server.status.other_channels:
            if source := e.member_at(one):
                problem = f"it replicates from {source} on the channel {one.name!r}, which tillerman would not re-point"
                fix = step("by_hand", "the controller", f'give {name} channel = "{one.name}"')
                yield Finding("stray_channel", "error", name, problem, [fix])


CHECKS = (feed, feed_domain, stray_channel)
