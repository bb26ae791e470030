"""MaxScale's REST API."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from tillerman_core.errors import ProxyError
from tillerman_core.settings.agent import MaxscaleSettings
from tillerman_core.settings.tls import context_of

# A change to a monitor waits for its tick, and holds up every other call meanwhile: 8 s with a silent server.
TIMEOUT = 15.0
Document = dict[str, Any]


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: Document | None = None
    # For the log.
    effect: str = ""
    may_be_gone: bool = False


class Rest:
    def __init__(self, settings: MaxscaleSettings) -> None:
        self._url = settings.admin
        self._client = httpx.AsyncClient(
            base_url=f"{settings.admin.rstrip('/')}/v1/",
            auth=(settings.admin_user, settings.admin_password.get_secret_value()),
            timeout=TIMEOUT,
            verify=context_of(settings.tls) or settings.admin.startswith("https"),
            trust_env=False,
        )

    async def get(self, path: str) -> Any:
        response = await self.send(Call("GET", path))
        try:
            return response.json()["data"]
        except (ValueError, LookupError, TypeError):
            raise ProxyError(f"{self._url} is not MaxScale's REST API; check maxscale.admin") from None

    async def send(self, call: Call) -> httpx.Response:
        # Under config_sync_cluster, MaxScale would first store a change on the primary, which may be dead.
        url = call.path if call.method == "GET" else httpx.URL(call.path).copy_set_param("sync", "false")
        try:
            async with asyncio.timeout(TIMEOUT):
                response = await self._client.request(call.method, url, json=call.body)
        except (httpx.HTTPError, OSError) as error:
            raise ProxyError(f"MaxScale's REST API at {self._url}: {str(error) or 'no answer'}") from None
        if response.status_code == 401:
            raise ProxyError(
                "MaxScale denies access; check admin_user and admin_password, and that the account's type is admin"
            )
        if response.is_error and not (call.may_be_gone and response.status_code == 404):
            raise ProxyError(f"MaxScale refused {call.method} {call.path.partition('?')[0]}: {_detail(response)}")
        return response

    async def close(self) -> None:
        await self._client.aclose()


def _detail(response: httpx.Response) -> str:
    try:
        return "; ".join(error["detail"] for error in response.json()["errors"])[:500]
    except (ValueError, LookupError, TypeError):
        return f"status {response.status_code}"


@contextlib.contextmanager
def making_sense() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ProxyError(f"MaxScale's answer is not understood ({error!r}); the agent is tested with 24.02") from None
