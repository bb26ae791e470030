import asyncio

import pytest

from tests.support import webhook
from tillerman_core.errors import UsageError
from tillerman_service import chat
from tillerman_service.chat import Alert, Chat
from tillerman_service.tasks import first_of


async def test_alerts_arrive_in_order_through_a_failing_service(monkeypatch):
    monkeypatch.setattr(chat, "RETRY_PAUSES", (0, 0, 0))

    async def both_arrive():
        while len(messages) < 2:
            await asyncio.sleep(0.01)

    with webhook(failures=2) as (url, messages):
        sender = Chat([url])
        sender.send(Alert("page", "first", "<b>as text</b>"))
        sender.send(Alert("notice", "second", "more"))
        await first_of(sender.run(), both_arrive())
    assert [(one["title"], one["message"]) for one in messages] == [("first", "<b>as text</b>"), ("second", "more")]


def test_bad_url_is_named_without_being_shown():
    with pytest.raises(UsageError, match=r"alerts.urls\[1\]") as caught:
        Chat(["nonsense://s3cret"])
    assert "s3cret" not in str(caught.value)


async def test_a_task_that_fails_is_not_silent():
    async def fail():
        raise KeyError

    with pytest.raises(KeyError):
        await first_of(asyncio.Event().wait(), fail())
