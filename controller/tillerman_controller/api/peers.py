"""The other controllers. A request about a cluster is passed to its leader, with the caller's own token."""

import httpx
from fastapi import Request, Response

from tillerman_core.settings.controller import ApiSettings
from tillerman_core.settings.tls import context_of

# It has the caller's address. A request that has it is not passed on again.
FORWARDED = "tillerman-forwarded-for"
_SENT = ("authorization", "content-type", "idempotency-key", "tillerman-user")
_RETURNED = ("content-type", "location", "idempotent-replayed", "www-authenticate")


class Elsewhere(Exception):
    def __init__(self, cluster: str, url: str) -> None:
        self.cluster, self.url = cluster, url


class Peers:
    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings
        self._client: httpx.AsyncClient | None = None

    async def ask(self, url: str, request: Request, seconds: float) -> Response | None:
        """None if it does not answer, or would get in the clear a token that came over TLS."""
        if self._settings.tls and url.startswith("http:"):
            return None
        self._client = self._client or httpx.AsyncClient(verify=context_of(self._settings.tls) or True, trust_env=False)
        headers = [(name, value) for name, value in request.headers.raw if name.decode() in _SENT]
        headers.append((FORWARDED.encode(), (request.client.host if request.client else "").encode()))
        try:
            answer = await self._client.request(
                request.method,
                url + path_of(request),
                content=await request.body(),
                headers=headers,
                timeout=httpx.Timeout(seconds, connect=1),
            )
        except (httpx.HTTPError, httpx.InvalidURL, OSError):
            return None
        return Response(
            answer.content,
            answer.status_code,
            {name: answer.headers[name] for name in _RETURNED if name in answer.headers},
        )

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()


def path_of(request: Request) -> str:
    """As it was sent, and so in ASCII."""
    return str(b"?".join(filter(None, (request.scope["raw_path"], request.scope["query_string"]))), "latin-1")
