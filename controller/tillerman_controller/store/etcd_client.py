"""etcd's version 3 API, through its JSON gateway. Each call tries the members in turn."""

import asyncio
import base64
import contextlib
import json
import zlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from tillerman_controller.store.interface import StoreError
from tillerman_core.settings.controller import EtcdSettings
from tillerman_core.settings.tls import context_of
from tillerman_service.tasks import now

Message = dict[str, Any]
_RETRY_PAUSE = 0.05
# gRPC's codes for cancelled, deadline exceeded and unavailable. Another member may do better.
_PASSING = (1, 4, 14)
_ADVICE = {
    "database space exceeded": "compact and defragment etcd, and then run `etcdctl alarm disarm`",
    "authentication failed": "check store.etcd.user and its password",
    "user name is empty": "set store.etcd.user and password",
    "permission denied": "give that user's role readwrite on the prefix",
    "CommonName": "use a client certificate with no common name, and a password",
}
DAMAGED = "a record in etcd is damaged; stop the controllers, remove the prefix, and import a backup if you have one"
# The byte that marks a compressed value, and the length from which values are compressed.
_PACKED, _PACKED_FROM = b"\0", 1 << 16


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    # How often it has been put, and etcd's revision when it first was.
    version: int
    created: int


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _packed(value: str) -> str:
    """Encode a value, compressed if large: any record may quote a GTID set that exceeds etcd's request limit."""
    raw = value.encode()
    return base64.b64encode(raw if len(raw) < _PACKED_FROM else _PACKED + zlib.compress(raw, level=1)).decode()


def _unpacked(encoded: str) -> str:
    raw = base64.b64decode(encoded)
    try:
        return (zlib.decompress(raw[len(_PACKED) :]) if raw.startswith(_PACKED) else raw).decode(errors="replace")
    except zlib.error:
        raise StoreError(DAMAGED) from None


def _span(key: str, end: str | None) -> Message:
    return {"key": _encoded(key)} | ({"range_end": _encoded(end)} if end else {})


def end_of(prefix: str) -> str:
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


def get(key: str, end: str | None = None, **options: Any) -> Message:
    return {"request_range": _span(key, end) | options}


def put(key: str, value: str, lease: int = 0) -> Message:
    return {"request_put": {"key": _encoded(key), "value": _packed(value), "lease": str(lease)}}


def delete(key: str, end: str | None = None) -> Message:
    return {"request_delete_range": _span(key, end)}


def has_version(key: str, version: int) -> Message:
    return {"key": _encoded(key), "target": "VERSION", "version": str(version)}


def was_created(key: str, revision: int) -> Message:
    """A comparison that holds if the key was created at `revision`. With 0, it holds if the key does not exist."""
    return {"key": _encoded(key), "target": "CREATE", "create_revision": str(revision)}


def is_empty(prefix: str) -> Message:
    return _span(prefix, end_of(prefix)) | {"target": "CREATE", "create_revision": "0"}


def _entries(answer: Message) -> list[Entry]:
    return [
        Entry(
            _unpacked(pair["key"]), _unpacked(pair.get("value", "")), int(pair["version"]), int(pair["create_revision"])
        )
        for pair in answer.get("kvs", ())
    ]


class _Passing(Exception):
    pass


class Etcd:
    def __init__(self, settings: EtcdSettings, patience: float) -> None:
        self.revision = 0
        self._settings = settings
        self._urls = [url.rstrip("/") for url in settings.urls]
        self._patience = patience
        self._tokens: dict[str, str] = {}
        secure = any(url.startswith("https") for url in self._urls)
        self._client = httpx.AsyncClient(verify=context_of(settings.tls) or secure, trust_env=False, timeout=None)

    async def read(self, key: str, end: str | None = None, **options: Any) -> list[Entry]:
        return _entries(await self.call("kv/range", _span(key, end) | options))

    async def transact(
        self, then: Sequence[Message], when: Sequence[Message] = (), otherwise: Sequence[Message] = ()
    ) -> tuple[bool, list[list[Entry]]]:
        """Whether `when` held, and what each request of that branch read. A lost answer can make it run twice."""
        answer = await self.call("kv/txn", {"compare": when, "success": then, "failure": otherwise})
        return answer.get("succeeded", False), [
            _entries(response.get("response_range", {})) for response in answer.get("responses", ())
        ]

    async def call(self, path: str, body: Message) -> Message:
        deadline, causes = now() + self._patience, {}
        while True:
            url = self._urls[0]
            try:
                # Short enough for the lease to outlast a silent member.
                async with asyncio.timeout(self._patience / 4):
                    answer = await self._post(url, path, body)
                self.revision = int(answer.get("header", {}).get("revision", self.revision))
                return answer
            except (httpx.HTTPError, OSError, _Passing) as error:
                causes[url] = str(error) or "no answer in time"
            except StoreError:
                # The fault may be that member's alone.
                self._pass_over(url)
                raise
            self._pass_over(url)
            if now() > deadline:
                listed = "; ".join(f"{url}: {cause}" for url, cause in sorted(causes.items()))
                raise StoreError(f"etcd has no quorum, or cannot be reached ({listed})")
            await asyncio.sleep(_RETRY_PAUSE)

    async def stay_logged_in(self, key: str) -> None:
        """Use each member's token, which expires after five idle minutes and cannot be renewed without a quorum."""
        for url in list(self._urls) if self._settings.password else ():
            with contextlib.suppress(httpx.HTTPError, OSError, _Passing, StoreError):
                async with asyncio.timeout(self._patience / 4):
                    await self._post(url, "kv/range", _span(key, None) | {"serializable": True})

    async def changes(self, prefix: str) -> AsyncIterator[None]:
        """Yields at the start and at each change, until the watch breaks. It is a hint: some may be missed."""
        url = self._urls[0]
        request = {"create_request": _span(prefix, end_of(prefix))}
        try:
            async with self._client.stream("POST", f"{url}/v3/watch", json=request, headers=self._login(url)) as answer:
                async for line in answer.aiter_lines():
                    if (result := json.loads(line).get("result")) is None or result.get("canceled"):
                        return
                    yield
        except (httpx.HTTPError, OSError, ValueError):
            return

    @property
    def member(self) -> str:
        return self._urls[0]

    async def aclose(self) -> None:
        await self._client.aclose()

    def _pass_over(self, url: str) -> None:
        if self._urls[0] == url:
            self._urls = [*self._urls[1:], url]

    def _login(self, url: str) -> dict[str, str]:
        return {"Authorization": self._tokens[url]} if url in self._tokens else {}

    async def _post(self, url: str, path: str, body: Message) -> Message:
        user, password = self._settings.user, self._settings.password
        if password and url not in self._tokens and path != "auth/authenticate":
            given = {"name": user, "password": password.get_secret_value()}
            token: str = (await self._post(url, "auth/authenticate", given))["token"]
            # A token from one member is valid on all of them.
            self._tokens = {**dict.fromkeys(self._urls, token), **self._tokens}
        response = await self._client.post(f"{url}/v3/{path}", json=body, headers=self._login(url))
        try:
            answer: Message = response.json()
            answer = answer.get("result", answer)
        except (ValueError, AttributeError):
            answer = {"error": response.text[:200] or f"status {response.status_code}", "code": _PASSING[-1]}
        if response.is_success and "error" not in answer:
            return answer
        raise self._refusal(url, answer["error"] if isinstance(answer.get("error"), dict) else answer)

    def _refusal(self, url: str, answer: Message) -> Exception:
        message = str(answer.get("message") or answer.get("error")).removeprefix("etcdserver: ")
        if "invalid auth token" in message or "revision of auth store is old" in message:
            self._tokens.pop(url, None)
            return _Passing(message)
        if answer.get("code", answer.get("grpc_code")) in _PASSING or "deadline exceeded" in message:
            return _Passing(message)
        advice = next((f"; {advice}" for cause, advice in _ADVICE.items() if cause in message), "")
        return StoreError(f"etcd at {url} refuses: {message}{advice}")
