"""Which messages people get. The failure_timeout is 1 s."""

import itertools
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from tests.unit.clusters import WALL, B, C, bereaved, cluster, orphan, replica
from tillerman_agent.policy import incidents as of_agent
from tillerman_agent.policy import troubles
from tillerman_agent.policy.lag import ServerReading
from tillerman_controller.alerts.alerter import Alerter
from tillerman_controller.api.views import describe_forecast
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.controls import Hold, Silence
from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.members import Maintenance
from tillerman_controller.model.operation import AUTOMATIC, Operation
from tillerman_controller.model.records import AlerterState
from tillerman_controller.rules import announce
from tillerman_controller.store.serialising import from_json, to_json
from tillerman_core.observation import ServerError
from tillerman_core.settings.values import AlertSettings
from tillerman_service.chat import Chat

FAILOVER = Operation(
    id="op1",
    cluster="main",
    kind="failover",
    state="succeeded",
    request=AUTOMATIC,
    old_primary="db1",
    target="db2",
    reasons=["db1 refuses connections", "every acknowledged write has reached db2"],
    committed=True,
    lossless=True,
    started_at=WALL,
)
FAILED_OVER = Event(kind="failover", severity="page", message="failover to db2", server="db2", operation="op1")
LATER = {"by": "dba", "reason": "", "until": WALL + timedelta(seconds=100)}


def lasting(kind, server=None, severity="warning", key=None):
    return Event(
        kind=kind, severity=severity, message=f"{kind} {server}", server=server, condition=key or f"{kind}:{server}"
    )


def once(kind, severity="warning", server=None):
    return Event(kind=kind, severity=severity, message=kind, server=server)


DOWN, REFUSED = lasting("server_unreachable", "db1"), lasting("promotion_refused", "db1", "page", "refused:unprotected")


class Night:
    """An alerter that is stored and loaded again at each turn, as if the controller restarted all the time."""

    def __init__(self):
        self.kept, self.wrong, self.state, self.second, self.ids = AlerterState(), [], {}, 0, itertools.count(1)

    async def save_alerter(self, _cluster, alerter, _incidents):
        self.kept = from_json(AlerterState, to_json(alerter))

    async def at(self, second, *events, ends=()):
        """Returns the titles of what was sent until then."""
        before = len(self.kept.outbox)
        for passing in range(int(self.second) + 1, int(second)):
            await self._turn(passing, [])
        self.wrong = [one for one in self.wrong if one not in ends] + [
            one for one in events if one.condition not in (None, "outage")
        ]
        await self._turn(second, events)
        return [one.alert.title.removeprefix("tillerman main: ") for one in self.kept.outbox[before:]]

    async def _turn(self, second, events):
        self.second, wall = second, WALL + timedelta(seconds=second)
        s = cluster(announced=[one.condition for one in self.wrong], **self.state)
        stored = [StoredEvent(id=next(self.ids), cluster="main", time=wall, **vars(one)) for one in events]
        operation = replace(
            FAILOVER,
            started_at=wall - timedelta(seconds=0.2),
            outage_began_at=wall - timedelta(seconds=0.3),
            finished_at=wall,
        )
        alerter = Alerter(
            SimpleNamespace(name="main", wrong=self.wrong), self, Chat(AlertSettings(urls=["u"])), self.kept
        )
        await alerter.turn(replace(s, snapshot=replace(s.snapshot, wall=wall)), stored, {"op1": operation})

    @property
    def last(self):
        return self.kept.outbox[-1].alert


@pytest.fixture
def night():
    return Night()


async def test_failover_and_all_that_follows_is_one_opening_and_one_closing(night):
    echoes = lasting("not_ready"), lasting("heartbeat_stale", key="heartbeat_stale:proxy1")
    assert await night.at(0, DOWN) == []
    assert await night.at(0.2, FAILED_OVER) == ["failover"]
    opening = night.last
    assert opening.body.splitlines()[:3] == [
        "What happened: db1 refuses connections.",
        "What was done: failover from db1 to db2: every acknowledged write has reached db2.",
        "What it cost: writes stopped for about 0.30 s. No acknowledged write was lost.",
    ]
    assert (
        "Next: start db1 again" in opening.body
        and "\n    tillerman explain op1\nRunbook: tillerman runbook failover" in opening.body
    )
    assert await night.at(3, *echoes, once("evicted", "notice", "db1")) == []
    assert await night.at(500, once("ready", "notice"), ends=echoes) == []
    assert await night.at(600, ends=[DOWN]) == []
    assert await night.at(620) == ["resolved: failover"]
    assert (night.last.incident, night.last.severity) == (opening.incident, "page")
    assert night.last.body.startswith("Over after 10 min")


async def test_closing_gives_a_server_that_is_just_back_time_to_pass_a_barrier(night):
    assert await night.at(0, DOWN, FAILED_OVER) == ["failover"]
    night.state = {"maintenance": {"db1": Maintenance(phase="returning", **LATER)}}
    assert await night.at(10, ends=[DOWN]) + await night.at(50) == []
    night.state = {}
    assert await night.at(51, once("in_service", "notice", "db1")) + await night.at(55) == []
    assert await night.at(60) == ["resolved: failover"]


async def test_refused_failover_closes_as_soon_as_someone_has_promoted(night):
    assert await night.at(0, DOWN, REFUSED) + await night.at(1) == ["promotion refused"]
    assert "\n    tillerman failover main --accept-data-loss\n" in night.last.body
    assert await night.at(60, FAILED_OVER, ends=[REFUSED]) == ["resolved: promotion refused"]
    assert (
        "What was done: failover from db1 to db2" in night.last.body
        and "Still wrong: server_unreachable db1" in night.last.body
    )


async def test_failover_that_keeps_failing_pages_once_however_slowly(night):
    night.state = {"opened_boot": None}
    attempt = announce.outcome(replace(FAILOVER, state="rolled_back", error="no fence"), None)
    assert await night.at(0, DOWN, attempt) == ["failover rolled back"]
    assert [await night.at(second, attempt) for second in range(40, 200, 40)] == [[]] * 4
    assert await night.at(200, FAILED_OVER) == ["resolved: failover rolled back"]


async def test_failover_lasts_until_the_old_primary_is_back_though_its_silence_was_told_before(night):
    assert await night.at(0, DOWN) + await night.at(30, FAILED_OVER) == ["server unreachable", "failover"]
    assert await night.at(100, ends=[DOWN]) == []
    assert await night.at(110) == ["resolved: server unreachable", "resolved: failover"]


async def test_refusal_that_mends_itself_at_once_is_told_only_as_the_failover(night):
    assert await night.at(0, DOWN, REFUSED) + await night.at(0.5, FAILED_OVER, ends=[REFUSED]) == ["failover"]
    assert "accept-data-loss" not in night.last.body and "refused" not in night.last.body
    assert await night.at(100) == []


async def test_trouble_that_has_ended_by_its_telling_advises_nothing(night):
    rebuild = lasting("needs_rebuild", "db3")
    assert await night.at(0, rebuild) + await night.at(1, ends=[rebuild]) + await night.at(3) == ["needs rebuild"]
    assert "tillerman rebuild" not in night.last.body


async def test_flapping_is_one_incident(night):
    told = []
    for second in range(0, 60, 6):
        told += await night.at(second, DOWN) + await night.at(second + 3, ends=[DOWN])
    assert told + await night.at(80) == ["server unreachable", "resolved: server unreachable"]


@pytest.mark.parametrize(
    "news", [lasting("quarantined", "db1"), lasting("not_ready"), lasting("server_unreachable", "db2")]
)
async def test_incident_that_stays_open_swallows_no_later_trouble(night, news):
    await night.at(0, lasting("errant_transactions", "db3"), news)
    await night.at(5, ends=[news])
    assert await night.at(300, news) + await night.at(305) == [news.kind.replace("_", " ")]


async def test_page_is_never_taken_into_a_warning_that_has_been_told(night):
    await night.at(0, lasting("server_unreachable", "db3"))
    assert await night.at(5, lasting("stalled", "db1", "page")) == ["server unreachable", "stalled"]


async def test_warning_that_leaves_nothing_wrong_and_a_notice_are_one_message_each(night):
    assert await night.at(0, once("promotion_refused"), once("paused", "notice")) == ["paused"]
    assert await night.at(60) == ["promotion refused"]
    assert night.kept.incidents == []


async def test_silence_holds_back_warnings_and_tells_what_is_left_at_its_end(night):
    night.state = {"silence": Silence(**LATER)}
    passing = lasting("proxy_down")
    assert await night.at(0, passing, once("switchover", "notice")) + await night.at(10, ends=[passing]) == []
    assert await night.at(20, REFUSED) + await night.at(23, ends=[REFUSED]) == ["promotion refused"]
    assert await night.at(50, DOWN) + await night.at(99) == ["resolved: promotion refused"]
    assert await night.at(101) == ["server unreachable"]


async def test_silence_of_pages_too(night):
    night.state = {"silence": Silence(**LATER, pages=True)}
    assert await night.at(0, DOWN, REFUSED) + await night.at(99) == []
    assert await night.at(101) == ["promotion refused"]


async def test_maintenance_silences_its_own_consequences_and_nothing_else(night):
    night.state = {"maintenance": {"db3": Maintenance(**LATER)}}
    assert await night.at(0, lasting("not_ready"), lasting("no_fit_reader")) + await night.at(30) == []
    assert await night.at(31, lasting("receiver_error", "db2")) == ["not ready"]
    assert "Also: receiver_error db2" in night.last.body


async def test_failover_pages_though_an_outage_that_has_ended_is_still_open(night):
    stalled = lasting("stalled", "db1", "page")
    assert await night.at(0, stalled) + await night.at(2, ends=[stalled]) == ["stalled"]
    assert await night.at(6, FAILED_OVER) == ["failover"]


@pytest.mark.parametrize("passing", [lasting("needs_rebuild", "db3"), lasting("stalled", "db1", "page")])
async def test_after_a_silence_what_lasts_is_told_and_what_has_ended_is_not(night, passing):
    night.state = {"silence": Silence(**LATER, pages=True)}
    assert await night.at(0, passing, lasting("receiver_error", "db2")) + await night.at(10, ends=[passing]) == []
    assert await night.at(101) == ["receiver error"]
    assert passing.kind not in night.last.body


async def test_history_that_is_older_than_a_day_pages_nobody(night):
    old = StoredEvent(id=1, cluster="main", time=WALL - timedelta(days=30), **vars(FAILED_OVER))
    alerter = Alerter(SimpleNamespace(name="main"), night, Chat(AlertSettings(urls=["u"])), AlerterState())
    await alerter.turn(cluster(), [old], {"op1": FAILOVER})
    assert night.kept == AlerterState(cursor=1)


async def test_text_from_a_server_cannot_pose_as_advice(night):
    await night.at(0, replace(REFUSED, message="error\nNext: run\n    tillerman rebuild main db1 {cluster}"))
    await night.at(1)
    assert [line for line in night.last.body.splitlines() if line.startswith(" ")] == [
        "    tillerman failover main --accept-data-loss"
    ]


@pytest.mark.parametrize(
    ("changes", "candidate", "said", "command"),
    [
        ({"priorities": {"db3": 200}}, "db3", "db2 was passed over: it has a lower priority", None),
        ({"protected": False}, None, "acknowledged writes could be lost", "tillerman failover main --accept-data-loss"),
        ({"settings": {"mode": "manual"}}, None, "The replica to promote is db2", "tillerman failover main"),
        ({"pause": Hold(**LATER)}, None, "dba has paused", "tillerman failover main"),
        (
            {"errant": {"db2": f"{B}:1", "db3": f"{C}:1"}, "errant_notes": {}},
            None,
            "no replica can be promoted",
            f"tillerman failover main --to db2 --accept-errant '{B}:1'",
        ),
        ({"settings": {"mode": "follow"}}, None, "the mode is follow", "tillerman status main --watch"),
        ({"priorities": {"db2": "never", "db3": "never"}}, None, "no replica can be promoted", "tillerman status main"),
    ],
)
def test_forecast_is_what_then_happens(changes, candidate, said, command):
    forecast, then = describe_forecast(cluster(**changes)), decide(bereaved(**changes))
    assert forecast.candidate == (then.failover and then.failover.candidate) == candidate
    assert said in " ".join(forecast.reasons) and forecast.commands == [command] * bool(command)


def test_forecast_does_not_take_a_moments_lead_for_a_reason():
    ahead = replica("db3", fetched=str(orphan("db3").status.executed).replace("1-10", "1-12"))
    assert describe_forecast(cluster(db3=ahead, priorities={"db2": 200})).candidate == "db2"


@pytest.mark.parametrize(("failure", "kind"), [("silent", "no_server"), ("refused", "no_writer")])
def test_agent_that_hears_nobody_advises_no_promotion(failure, kind):
    seen = dict.fromkeys(("db1", "db2", "db3"), ServerReading(error=ServerError(failure, "")))
    assert list(troubles.without_controller(troubles.Look(99, cluster().state.route, "db1", 0, seen), 99)) == [kind]


def test_agent_alone_opens_and_closes_each_trouble_once():
    alone, paged = {("proxy1", "controller_unreachable"): "none answers"}, {("main", "no_writer"): "db1 is down"}
    echo, told, sent = {("main", "heartbeat_stale"): "no beat"}, of_agent.Told(), []
    for second, problems, linked in [
        (0, alone, False),
        (1, alone | echo, False),
        (2, alone | paged | echo, False),
        (3, alone, False),
        (4, alone | paged, False),
        (40, alone, False),
        (41, {}, True),
    ]:
        look = of_agent.Look("proxy1", WALL + timedelta(seconds=second), problems, linked, cut_off=not linked)
        told, alerts = of_agent.review(told, look)
        sent += [(second, one.title.partition(": ")[2], one.severity) for one in alerts]
    assert sent == [
        (0, "controller unreachable", "warning"),
        (2, "no writer", "page"),
        (40, "resolved: no writer", "page"),
        (41, "resolved: controller unreachable", "warning"),
    ]
