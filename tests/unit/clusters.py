"""Builds situations for the rules to judge. The default is a healthy, protected MySQL cluster."""

from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime

from tillerman_controller.cluster import topologies
from tillerman_controller.model.members import GivenPassword
from tillerman_controller.model.primary import PrimaryRecord
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Sample, Snapshot, Track
from tillerman_controller.model.state import ClusterState
from tillerman_controller.routing import routes
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import SemiSync, ServerError, ServerStatus, Source
from tillerman_core.settings.controller import ClusterSettings

NOW = 1000.0
WALL = datetime(2026, 1, 1, tzinfo=UTC)
BOOT = 7
A, B, C = (f"{digit * 8}-0000-0000-0000-000000000000" for digit in "abc")
ORIGINS = {"db1": A, "db2": B, "db3": C}
gtids = GtidSet.parse


def track(status, at=NOW, **changes):
    samples = {"last": Sample(at, at, status), "previous": Sample(at - 0.1, at - 0.1, status)}
    return replace(Track(asked_at=at, quiet_since=at, **samples), **changes)


def status(name, executed, **changes):
    plain = ServerStatus("mysql", (8, 4, 2), ORIGINS[name], int(name[-1]), BOOT, True, gtids(executed))
    return replace(plain, **changes)


def primary(executed=f"{A}:1-10", semi_sync=None, waited=None, **changes):
    lossless = replace(SemiSync(source_on=True, source_lossless=True, clients=2), **semi_sync or {})
    answer = status("db1", executed, **{"read_only": False, "followers": (2, 3)} | changes, semi_sync=lossless)
    return track(answer, waiting_since=None if waited is None else NOW - waited)


def replica(name, executed=f"{A}:1-10", fetched="", *, acks=True, quiet=0.0, boot=BOOT, version=(8, 4, 2), **source):
    channel = replace(Source("db1", 3306, f"repl_{name}", fetched=gtids(fetched), heartbeat_period=0.2), **source)
    semi_sync = SemiSync(replica_on=acks, replica_active=acks)
    answer = status(name, executed, source=channel, semi_sync=semi_sync, boot=boot, version=version)
    return track(answer, at=NOW - 0.01, quiet_since=NOW - 0.01 - quiet)


def orphan(name, *arguments, **changes):
    """A replica that has noticed the primary's death."""
    return replica(name, *arguments, **{"receiver": "connecting"} | changes)


def failing(before, kind="refused"):
    return before.failed(NOW - 2, ServerError(kind, kind), NOW - 2)


# Tests name a field of the state by itself. These would be unclear or ambiguous without their part.
PLACES = {
    field.name: (part, field.name)
    for part, value in vars(ClusterState()).items()
    if is_dataclass(value)
    for field in fields(value)
} | {
    "primary_record": ("tenure", "record"),
    "errant": ("errant", "sets"),
    "errant_notes": ("errant", "notes"),
    "silenced_errant": ("errant", "silenced"),
    "history_break": ("history", "broken"),
    "other_history": ("history", "strangers"),
    "scheduled_events": ("schedule", "events"),
    "events_to_start": ("schedule", "to_start"),
    "removed_unsound": ("members", "faults_at_removal"),
    "rebuilds": ("rebuilds", "running"),
    "half_rebuilt": ("rebuilds", "half_done"),
    "rebuild_failed_at": ("rebuilds", "failed_at"),
    "channel_tls": ("channels", "tls"),
    "announced": ("announced", "conditions"),
}


def changed(state, **values):
    for key, value in values.items():
        if key in PLACES:
            part, name = PLACES[key]
            state = state.with_parts(replace(getattr(state, part), **{name: value}))
        else:
            state = replace(state, **{key: value})
    return state


def storing(s, **values):
    return s.with_state(changed(s.state, **values))


def cluster(db1=None, db2=None, db3=None, settings=None, snapshot=None, priorities=None, **state):
    tracks = {"db1": db1 or primary(), "db2": db2 or replica("db2"), "db3": db3 or replica("db3")}
    servers = {
        name: {"host": name, "replication_user": f"repl_{name}", "priority": (priorities or {}).get(name, 100)}
        for name in tracks
    }
    accounts = {"user": "u", "password": "p", "replication_user": "r", "replication_password": "p"}
    stored = changed(
        ClusterState(),
        epoch=1,
        journal_epoch=1,
        primary="db1",
        primary_record=PrimaryRecord(origins=[A], gtids=f"{A}:1-10"),
        opened_boot=BOOT,
        protected=True,
        ackers={name: Acker(standing="proven", boot=BOOT) for name in ("db2", "db3")},
        server_ids={"db1": 1, "db2": 2, "db3": 3},
    )
    chosen = ClusterSettings(**{"mode": "auto", "timing": "fast", "servers": servers} | accounts | (settings or {}))
    seen = Snapshot(NOW, WALL, tracks, **snapshot or {})
    s = Situation("main", chosen, changed(stored, **state), seen, topologies.of(chosen))
    given = {
        name: GivenPassword(account=f"repl_{name}", fingerprint=s.settings.password_fingerprint(name))
        for name in s.others
    }
    s = s if "passwords" in state else storing(s, passwords=given)
    return routes.publish(s, s.state.primary) if s.state.primary else s


def bereaved(db2=None, db3=None, **rest):
    return cluster(failing(primary()), db2 or orphan("db2"), db3 or orphan("db3"), **rest)
