"""The command's side of the REST API."""

import os

import httpx

from tillerman_cli.talk import Document
from tillerman_core.errors import Refused, TillermanError, UsageError

DEFAULT_URL = "http://127.0.0.1:7480"
TIMEOUT = 30


class Api:
    def __init__(self) -> None:
        url = os.environ.get("TILLERMAN_URL") or DEFAULT_URL
        token = os.environ.get("TILLERMAN_TOKEN", "").strip()
        if not token or not token.isascii() or not token.isprintable():
            raise UsageError("set TILLERMAN_TOKEN to one of the controller's api.tokens")
        try:
            self._url = httpx.URL(url).copy_with(userinfo=b"")
        except httpx.InvalidURL:
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UsageError(f"TILLERMAN_URL must be a URL such as {DEFAULT_URL}")
        self._client = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(TIMEOUT, connect=5),
            # Loading the certificates takes longer than the call, and plain HTTP has no use for them.
            verify=self._url.scheme == "https",
            # A web proxy from the environment must not see the token.
            trust_env=False,
        )

    def get(self, path: str) -> Document:
        return self._call("GET", path, None)

    def post(self, path: str, body: Document | None = None) -> Document:
        return self._call("POST", path, body)

    def delete(self, path: str) -> Document:
        return self._call("DELETE", path, None)

    def _call(self, method: str, path: str, body: Document | None) -> Document:
        try:
            response = self._client.request(method, path, json=body)
            document = response.json()
        except httpx.HTTPError as error:
            sent = method != "GET" and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            advice = (
                "it may have acted, so look at `tillerman status`" if sent else "check TILLERMAN_URL, and that it runs"
            )
            raise TillermanError(f"no answer from the controller at {self._url} ({error}); {advice}") from None
        except ValueError:
            document = None
        if not isinstance(document, dict) or (not response.is_success and "code" not in document):
            raise TillermanError(
                f"{self._url} is no tillerman controller ({response.status_code}); check TILLERMAN_URL"
            )
        if response.is_success:
            return document
        detail = document["detail"]
        if response.status_code == 409 and document["code"] != "unknown_server":
            raise Refused(document["code"], detail)
        if response.status_code in (401, 403):
            raise UsageError(f"{detail}; check TILLERMAN_TOKEN")
        raise UsageError(detail) if response.is_client_error else TillermanError(detail)
