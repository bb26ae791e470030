"""The controller's metrics."""

import asyncio
from collections.abc import Sequence
from typing import get_args

from tillerman_controller.api import views
from tillerman_controller.api.pacing import in_turns
from tillerman_controller.cluster.leadership import Leadership
from tillerman_controller.model.operation import OperationKind
from tillerman_controller.operations.cluster import Cluster
from tillerman_core.settings.values import SEVERITIES
from tillerman_service.metrics import Scrape


async def scrape(clusters: Sequence[Cluster], leadership: Leadership) -> bytes:
    found = Scrape("controller", leadership.chat)
    found.add("store_up", "Whether this controller can use its store", leadership.alarm.cause() is None)
    found.add("clusters_led", "How many clusters this controller leads", len(leadership.led))
    news = leadership.news
    async for cluster in in_turns(led for led in clusters if led.situation().has_looked):
        name, document = cluster.name, views.describe_cluster(cluster.situation(), cluster.wrong, None)
        _of_cluster(found, document)
        _of_members(found, document)
        _of_operations(found, cluster)
        for severity in SEVERITIES:
            found.add(
                "events_total", "Events in the history", news.counts[name, severity], cluster=name, severity=severity
            )
    return await asyncio.to_thread(found.text)


def _of_cluster(found: Scrape, document: views.ClusterDocument) -> None:
    writable = any(server.role == "primary" and server.read_only is False for server in document.servers)
    found.add(
        "cluster_info",
        "The mode and the primary",
        1,
        cluster=document.name,
        mode=document.mode,
        primary=document.primary or "",
    )
    for name, meaning, value in (
        ("epoch", "It rises with each promotion", document.epoch),
        ("writable", "Whether the primary answers, and is not read-only", writable),
        ("protected", "Whether no acknowledged write can be lost", document.protected),
        ("failover_ready", "Whether a dead primary would be replaced unasked", document.failover_ready.ready),
        (
            "expected_outage_seconds",
            "How long writes would stop if the primary were killed",
            document.failover_ready.expected_outage_seconds,
        ),
        ("paused", "Whether failover and repair are paused", document.pause is not None),
        ("silenced", "Whether its alerts are silenced", document.silence is not None),
        ("operation_running", "Whether an operation runs", document.operation is not None),
        (
            "observation_age_seconds",
            "Since the controller last heard from a server, or failed to",
            document.age_seconds,
        ),
    ):
        found.add(f"cluster_{name}", meaning, value, cluster=document.name)
    for severity in ("warning", "page"):
        count = sum(condition.severity == severity for condition in document.conditions)
        found.add("cluster_conditions", "How many things are wrong", count, cluster=document.name, severity=severity)


def _of_members(found: Scrape, document: views.ClusterDocument) -> None:
    for server in document.servers:
        for name, meaning, value in (
            ("up", "Whether the controller reaches it", server.reachable),
            ("primary", "Whether it is the primary", server.role == "primary"),
            ("acker", "Whether it is an acker", server.acker),
            ("errant", "Whether it has errant transactions", bool(server.errant)),
            ("quarantined", "Whether it is quarantined", server.role == "quarantined"),
            ("away", "Whether it is in maintenance, or being rebuilt", bool(server.maintenance or server.rebuild)),
            ("lag_seconds", "How far it is behind the primary", server.lag_seconds),
        ):
            found.add(f"server_{name}", meaning, value, cluster=document.name, server=server.name)
    for host in document.agents:
        for name, meaning, value in (
            ("connected", "Whether its agent is heard", host.connected),
            ("proxy_up", "Whether its proxy answers", host.proxy_healthy),
        ):
            found.add(f"host_{name}", meaning, value, cluster=document.name, host=host.name)


def _of_operations(found: Scrape, cluster: Cluster) -> None:
    for kind in get_args(OperationKind):
        of = {"cluster": cluster.name, "kind": kind}
        for state in ("succeeded", "failed", "rolled_back"):
            found.add("operations_total", "Operations that have ended", cluster.ended[kind, state], **of, state=state)
        last = cluster.last_ended.get(kind)
        took = (last.finished_at - last.started_at).total_seconds() if last and last.finished_at else None
        found.add("last_operation_duration_seconds", "How long the last one took", took, **of)
