"""Delivery, through the real Apprise to local stand-ins."""

import asyncio
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import psutil
import pytest
import uvloop

from tests.chats import Webhook, mail_server
from tests.support import free_port, one_message, tillerman
from tests.unit.test_adoption import EXAMPLES, checked
from tillerman_core import alerts
from tillerman_core.alerts import Alert, QueuedAlert
from tillerman_core.settings.values import AlertSettings
from tillerman_service import chat, notifier
from tillerman_service.chat import Chat, Outbox
from tillerman_service.notifier import Failure, Notifier
from tillerman_service.tasks import first_of

TEXT = "What happened: <script>alert(1)</script> <!channel> @channel $(id) for 'app'@'%'.\n    tillerman status shop"


def alert(kind="failover", severity="page", **changes):
    return Alert(
        about="shop", kind=kind, severity=severity, body=TEXT, time=datetime.now(UTC), incident="shop/7"
    ).model_copy(update=changes)


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(chat, "RETRY_PAUSES", (0,))
    monkeypatch.setattr(chat, "PACE", 0)


async def notify(url, one):
    async with aclosing(Notifier()) as sender:
        return await sender.notify(url, one)


async def deliver(settings, *sent):
    sender = Chat(AlertSettings(**settings))
    outbox = sender.open(Outbox())
    for one in sent:
        sender.post(outbox, one, [one.about])

    async def emptied():
        while outbox.letters:
            await asyncio.sleep(0.01)

    await first_of(sender.run(), emptied())
    return sender


async def test_webhook_gets_alerts_in_order_through_failures_with_their_facts():
    with Webhook(answers=[(500, {})]) as hook:
        await deliver({"urls": [hook.url]}, alert("slight", "info"), alert(), alert(closes=True))
    assert hook.titles == ["tillerman shop: failover", "tillerman shop: resolved: failover"]
    assert [
        (one["message"], one["type"], one["incident"], one["severity"], one["closes"]) for one in hook.messages
    ] == [
        (TEXT, "failure", "shop/7", "page", False),
        (TEXT, "success", "shop/7", "page", True),
    ]


async def test_slack_gets_text_that_mentions_nobody_and_its_rate_limit_is_read(monkeypatch, tmp_path):
    with Webhook(answers=[(429, {"Retry-After": "17"})]) as slack:
        slack.stand_in_for_https(monkeypatch, tmp_path)
        limited = await notify("slack://T000/B000/secret", alert())
        assert (limited.status, limited.retry_after) == (429, 17)
        assert await notify("slack://T000/B000/secret", alert()) is None
    [message] = slack.messages
    [attachment] = message["attachments"]
    assert (message["to"], message["mrkdwn"]) == ("hooks.slack.com/services/T000/B000/secret", False)
    assert (
        "&lt;script&gt;alert(1)&lt;/script&gt; &lt;!channel&gt; @\u200bchannel $(id) for 'app'@'%'"
        in attachment["text"]
    )


async def test_pagerduty_incident_is_triggered_and_resolved_under_one_key(monkeypatch, tmp_path):
    long = alert(body="x" * 1500 + "\n" + TEXT)
    with Webhook(success=202) as pagerduty:
        pagerduty.stand_in_for_https(monkeypatch, tmp_path)
        await deliver({"urls": ["pagerduty://routing@key"]}, long, alert(closes=True))
    opening, closing = pagerduty.messages
    assert (opening["to"], opening["payload"]["severity"]) == ("events.pagerduty.com/v2/enqueue", "critical")
    assert [(one["event_action"], one["dedup_key"]) for one in (opening, closing)] == [
        ("trigger", "shop/7"),
        ("resolve", "shop/7"),
    ]
    assert (
        opening["payload"]["summary"].startswith("tillerman shop: failover")
        and len(opening["payload"]["summary"]) <= 1024
    )
    assert opening["payload"]["custom_details"] == {"alert": long.body}


async def test_mail_has_the_text_and_no_markup():
    with mail_server() as (url, mails):
        assert await notify(url, alert()) is None
    [mail] = mails
    body = mail.get_body(("html", "plain"))
    assert mail["Subject"] == "tillerman shop: failover"
    assert ("&lt;script&gt;" if body.get_content_subtype() == "html" else "<script>") in body.get_content()
    assert "@channel" in body.get_content()


async def test_service_that_hangs_is_given_up_at_the_deadline(monkeypatch):
    monkeypatch.setattr(notifier, "PATIENCE", 1.5)
    with Webhook() as hook:
        hook.hanging = True
        assert "did not answer" in (await notify(f"{hook.url}?rto=600", alert())).cause


@pytest.fixture
def service(monkeypatch):
    """In place of Apprise. It fails as `failures` say, and notes the pauses that the sender makes."""

    class Service:
        def __init__(self):
            self.failures, self.taken, self.pauses = {}, [], []

        async def notify(self, url, one):
            if failures := self.failures.get(one.kind):
                return failures.pop(0)
            self.taken.append((url, one))
            return None

        async def sleep(self, seconds, sleep=asyncio.sleep):
            self.pauses += [seconds] * (seconds > 0.01)
            await sleep(0)

    monkeypatch.setattr(Notifier, "notify", (service := Service()).notify)
    monkeypatch.setattr(asyncio, "sleep", service.sleep)
    return service


async def test_sender_waits_as_long_as_it_is_told_and_a_message_that_is_refused_blocks_no_other(service):
    service.failures = {
        "a": [Failure("slow down", 429, 17)],
        "b": [Failure("bad", 400)] * 9,
        "c": [Failure("down")] * 9,
    }
    sender = await deliver({"urls": ["u"]}, alert("a"), alert("b"), alert("c"))
    assert ([one.kind for _, one in service.taken], service.pauses, sender.targets["urls[1]"].dropped) == (
        ["a", "c"],
        [17],
        1,
    )


async def test_url_that_is_refused_whatever_the_message_loses_none(service):
    service.failures = {kind: [Failure("wrong key", 400)] * 9 for kind in "ab"}
    sender = await deliver({"urls": ["u"]}, alert("a"), alert("b"))
    assert ([one.kind for _, one in service.taken], sender.targets["urls[1]"].dropped) == (["a", "b"], 0)


def test_sender_outlives_its_process_under_uvloop():
    async def send_around_a_kill(url):
        async with aclosing(Notifier()) as sender:
            outcomes = [await sender.notify(url, alert())]
            [child] = [one for one in psutil.Process().children() if "apprise_job" in " ".join(one.cmdline())]
            child.kill()
            return outcomes + [await sender.notify(url, alert()) for _ in range(2)]

    with Webhook() as hook:
        assert uvloop.run(send_around_a_kill(hook.url)) == [None, Failure("Apprise's process has ended"), None]


async def test_late_alert_says_so_and_one_of_yesterday_is_dropped(service):
    ages = {"old": timedelta(hours=25), "late": timedelta(minutes=12)}
    await deliver({"urls": ["u"]}, *(alert(kind, time=datetime.now(UTC) - age) for kind, age in ages.items()))
    [(_, late)] = service.taken
    assert late.body.endswith("This message is 12 min late; check that it still holds.")


async def test_alerts_are_routed_by_severity_and_cluster(service):
    targets = {"pager": {"url": "pager", "min_severity": "page"}, "blog": {"url": "blog", "clusters": ["blog"]}}
    sent = alert("a"), alert("b", "warning", about="blog"), alert("c", "info"), alert("a", closes=True)
    await deliver({"urls": ["all"], "targets": targets}, *sent)
    got = {url: "".join(one.kind for to, one in service.taken if to == url) for url in ("all", "pager", "blog")}
    assert got == {"all": "aba", "pager": "aa", "blog": "b"}


def test_full_outbox_gives_up_notices_before_pages_and_forgets_a_removed_target():
    sender = Chat(AlertSettings(urls=["u"]))
    outbox = sender.open(Outbox([QueuedAlert(alert=alert("gone"), to=["removed"])]))
    for one in [alert("first"), *[alert("noise", "notice")] * alerts.MOST_WAITING, alert("last")]:
        sender.post(outbox, one, ["shop"])
    kinds = [one.alert.kind for one in outbox.letters]
    assert (len(kinds), kinds[0], kinds[-1], sender.targets["urls[1]"].dropped) == (
        alerts.MOST_WAITING,
        "first",
        "last",
        2,
    )


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ('[alerts]\nurls = ["nonsense://s3cret"]', "alerts.urls[1] is not a URL that Apprise accepts"),
        ('[alerts.targets.a]\nurl = "json://s3cret"\nclusters = ["shpo"]', "has no cluster shpo"),
    ],
)
def test_bad_target_is_named_and_its_url_is_not(tmp_path, table, advice):
    said = one_message(checked(tmp_path, "controller", f"{(EXAMPLES / 'controller.toml').read_text()}\n{table}"), 2)
    assert advice in said and "s3cret" not in said


def test_alerts_test_sends_from_an_agents_file_and_names_the_target_that_fails(tmp_path):
    with Webhook() as hook:
        urls = f'["{hook.url}", "json://127.0.0.1:{free_port()}/s3cret"]'
        checked(tmp_path, "agent", f"{(EXAMPLES / 'agent.toml').read_text()}\n[alerts]\nurls = {urls}")
        done = tillerman("alerts", "test", "--config", tmp_path / "agent.toml")
    assert "no alert would reach urls[2]" in one_message(done, 1) and "s3cret" not in done.stdout
    assert hook.titles == ["tillerman proxy1: test", "tillerman proxy1: resolved: test"]


async def test_a_task_that_fails_is_not_silent():
    async def fail():
        raise KeyError

    with pytest.raises(KeyError):
        await first_of(asyncio.Event().wait(), fail())
