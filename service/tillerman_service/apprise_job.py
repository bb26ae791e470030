"""A program that takes a job on each line of standard input: to check some Apprise URLs, or to send an alert."""

import contextlib
import functools
import json
import logging
import os
import re
import sys
from typing import Any

_TYPES = {"info": "info", "notice": "info", "warning": "warning", "page": "failure"}
# These take a message as data. The others are chats, where @channel would wake everyone.
_NO_MENTIONS = ("json", "xml", "form", "mailto", "pagerduty")
_MENTION = re.compile(r"(?<![\w@])@(?=[\w&!])")
_LONGEST_WAIT = 3600.0
_PAGERDUTY_SUMMARY = 1000


def _service(url: str) -> Any:
    import apprise

    # With no images, a message makes nobody load anything.
    asset = apprise.AppriseAsset(app_id="tillerman", app_desc="tillerman", image_url_mask="", image_url_logo="")
    return apprise.Apprise.instantiate(url, asset=asset)


@functools.cache
def _watch_responses() -> list[Any]:
    """Record HTTP responses in the returned list, since Apprise passes on neither the status nor Retry-After."""
    import requests

    responses, send = [], requests.Session.send

    def watched(*arguments: Any, **options: Any) -> Any:
        responses.append(send(*arguments, **options))
        return responses[-1]

    requests.Session.send = watched  # type: ignore[method-assign]
    return responses


def _failure(response: Any) -> dict[str, Any]:
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    if response is None:
        return {"cause": "it cannot be reached, or refused the login"}
    wait = 0.0
    with contextlib.suppress(InvalidHeader, ValueError, OverflowError):
        wait = min(Retry().parse_retry_after(response.headers.get("Retry-After", "0")), _LONGEST_WAIT)
    status = response.status_code
    return {"cause": f"it refused the message, with HTTP status {status}", "status": status, "retry_after": wait}


def _send(url: str, alert: dict[str, Any]) -> dict[str, Any] | None:
    import apprise

    service, responses, body = _service(url), _watch_responses(), alert["body"]
    responses.clear()
    scheme = service.protocol or service.secure_protocol
    if scheme not in _NO_MENTIONS:
        body = _MENTION.sub("@\u200b", body)
    if scheme == "pagerduty":
        service.action, service.dedup = "resolve" if alert["closes"] else "trigger", alert["incident"]
        service.details |= {"alert": body}
        body = body.partition("\n")[0][: _PAGERDUTY_SUMMARY - len(alert["title"])]
    elif service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        # The commands come last, and must not be cut off.
        service.overflow_mode = apprise.OverflowMode.SPLIT
    if scheme == "json":
        facts = {key: alert[key] for key in ("about", "kind", "severity", "time", "incident", "closes")}
        service.payload_extras = facts | service.payload_extras
    kind = apprise.NotifyType("success" if alert["closes"] else _TYPES[alert["severity"]])
    if apprise.Apprise(service).notify(body, alert["title"], notify_type=kind, body_format="text"):
        return None
    return _failure(responses[-1] if responses else None)


def _main() -> None:
    # Apprise logs URLs, and they hold secrets.
    logging.disable()
    answers, sys.stdout = sys.stdout, sys.stderr
    for job in map(json.loads, sys.stdin):
        if "check" in job:
            print(json.dumps([name for name, url in job["check"].items() if _service(url) is None]), file=answers)
        else:
            # Lower the priority so that a failover goes first, but only a little, or a busy host would send no page.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, 0, 5)
            print(json.dumps(_send(job["url"], job["alert"])), file=answers, flush=True)


if __name__ == "__main__":
    _main()
