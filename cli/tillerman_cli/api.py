"""The command's side of the REST API. It uses http.client, since loading httpx takes half of a command's time."""

import contextlib
import getpass
import http.client
import json
import os
import ssl
import time
from collections.abc import Iterator
from urllib.parse import quote, urlencode, urlsplit

from tillerman_cli.output import Document
from tillerman_core.errors import Refused, TillermanError, UsageError
from tillerman_core.trust import client_context

DEFAULT_URL = "http://127.0.0.1:7480"
USUAL_CA = "/etc/tillerman/ca.pem"
CONNECT_TIMEOUT, TIMEOUT = 2, 50
_LONGEST_ANSWER = 64 << 20
# Together longer than a controller's restart.
_RETRY_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)


class NoAnswer(TillermanError):
    def __init__(self, message: str, was_sent: bool) -> None:
        super().__init__(message)
        self.was_sent = was_sent


class _Controller:
    def __init__(self, text: str) -> None:
        try:
            url = urlsplit(text)
            self._host, self._port = (url.hostname or "").encode("idna").decode(), url.port
            if url.scheme not in ("http", "https") or not self._host or " " in self._host:
                raise ValueError
        except ValueError:
            raise UsageError(f"TILLERMAN_URL must be a URL such as {DEFAULT_URL}, or several with commas") from None
        self._is_secure, self.prefix = url.scheme == "https", quote(url.path.rstrip("/"), safe="/%")
        self.is_in_the_clear = not self._is_secure and self._host not in ("127.0.0.1", "::1", "localhost")
        self.url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"

    def connection(self, timeout: float) -> http.client.HTTPConnection:
        if not self._is_secure:
            return http.client.HTTPConnection(self._host, self._port or 80, timeout=timeout)
        try:
            context = client_context(os.environ.get("TILLERMAN_CA") or None)
            if not os.environ.get("TILLERMAN_CA") and os.access(USUAL_CA, os.R_OK):
                context.load_verify_locations(USUAL_CA)
        except OSError:
            raise UsageError("TILLERMAN_CA must name a readable file of PEM certificates") from None
        return http.client.HTTPSConnection(self._host, self._port or 443, timeout=timeout, context=context)


class Api:
    def __init__(self, timeout: float = TIMEOUT) -> None:
        token = os.environ.get("TILLERMAN_TOKEN", "").strip()
        if not token or not token.isascii() or not token.isprintable():
            raise UsageError("set TILLERMAN_TOKEN to one of the controller's api.tokens")
        self._headers, self._timeout = {"Authorization": f"Bearer {token}"}, timeout
        urls = os.environ.get("TILLERMAN_URL", "").replace(",", " ").split() or [DEFAULT_URL]
        self._controllers = [_Controller(url) for url in urls]

    @property
    def _url(self) -> str:
        return self._controllers[0].url

    def get(self, path: str, query: Document | None = None) -> Document:
        return self._call("GET", _with_query(path, query), None, {})

    def post(self, path: str, body: Document | None = None) -> Document:
        return self._change("POST", path, body)

    def patch(self, path: str, body: Document) -> Document:
        return self._change("PATCH", path, body)

    def delete(self, path: str, query: Document | None = None) -> Document:
        return self._change("DELETE", _with_query(path, query), None)

    def stream(self, path: str, query: Document) -> Iterator[Document]:
        with self._exchange("GET", _with_query(path, query), None, {}) as response:
            if response.status != 200:
                self._read(response)
            while line := response.readline(_LONGEST_ANSWER):
                if line.startswith(b"data: ") and line.endswith(b"\n"):
                    yield json.loads(line.removeprefix(b"data: "))

    def _change(self, method: str, path: str, body: Document | None) -> Document:
        """With the key, a request whose answer was lost can be sent again, and is carried out once."""
        headers, was_sent = {"Idempotency-Key": os.urandom(16).hex(), "Tillerman-User": _person()}, False
        for pause in _RETRY_PAUSES:
            time.sleep(pause)
            try:
                return self._call(method, path, body, headers)
            except NoAnswer as error:
                if not (was_sent := was_sent or error.was_sent):
                    raise
                last = error
        raise TillermanError(f"{last}. It may have acted, so look at `tillerman audit`")

    def _call(self, method: str, path: str, body: Document | None, headers: dict[str, str]) -> Document:
        """Any controller answers any request, so each is tried in turn."""
        failures: list[NoAnswer] = []
        for _ in self._controllers:
            try:
                with self._exchange(method, path, body, headers) as response:
                    return self._read(response)
            except NoAnswer as failure:
                failures.append(failure)
        raise NoAnswer(". ".join(dict.fromkeys(map(str, failures))), any(answer.was_sent for answer in failures))

    @contextlib.contextmanager
    def _exchange(
        self, method: str, path: str, body: Document | None, headers: dict[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        controller, was_sent = self._controllers[0], False
        try:
            with contextlib.closing(controller.connection(min(CONNECT_TIMEOUT, self._timeout))) as connection:
                connection.connect()
                if len(self._controllers) > 1 or controller.is_in_the_clear:
                    # A frozen controller still accepts connections, and the real request may take long.
                    # And the token must not go in the clear to one that has TLS.
                    connection.request("HEAD", f"{controller.prefix}/v1/")
                    connection.getresponse().read()
                connection.timeout = self._timeout
                if connection.sock:
                    connection.sock.settimeout(self._timeout)
                was_sent, text = True, None if body is None else json.dumps(body)
                headers = self._headers | headers | ({"Content-Type": "application/json"} if text else {})
                connection.request(method, controller.prefix + path, text, headers)
                yield connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            self._pass_over()
            is_distrusted = isinstance(error, ssl.SSLCertVerificationError)
            advice = "set TILLERMAN_CA to its authority" if is_distrusted else "check TILLERMAN_URL, and that it runs"
            if controller.is_in_the_clear and isinstance(error, ConnectionResetError | http.client.BadStatusLine):
                advice = "if it has TLS, write https:// in TILLERMAN_URL"
            raise NoAnswer(f"no answer from the controller at {controller.url} ({error}); {advice}", was_sent) from None

    def _pass_over(self) -> None:
        self._controllers.append(self._controllers.pop(0))

    def _read(self, response: http.client.HTTPResponse) -> Document:
        try:
            document = json.loads(response.read(_LONGEST_ANSWER))
        except ValueError:
            document = None
        succeeded = 200 <= response.status < 300
        if not isinstance(document, dict) or not (succeeded or {"code", "detail"} <= document.keys()):
            raise TillermanError(f"{self._url} is no tillerman controller ({response.status}); check TILLERMAN_URL")
        if succeeded:
            return document
        code, detail = document["code"], document["detail"]
        if response.status == 409 and not code.startswith("unknown_"):
            facts = {key: document[key] for key in ("server", "errant", "operation") if key in document}
            raise Refused(code, detail, **facts)
        if code == "no_leader":
            self._pass_over()
            raise NoAnswer(detail, was_sent=True)
        if response.status in (401, 403):
            raise UsageError(f"{detail}; check TILLERMAN_TOKEN")
        raise UsageError(detail) if response.status < 500 else TillermanError(detail)


def _with_query(path: str, query: Document | None) -> str:
    given = {
        key: json.dumps(value) if isinstance(value, bool) else value
        for key, value in (query or {}).items()
        if value is not None
    }
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def _person() -> str:
    try:
        return quote(os.environ.get("SUDO_USER") or getpass.getuser(), safe="@", errors="replace")[:200]
    except (KeyError, OSError):
        return f"uid-{os.getuid()}"
