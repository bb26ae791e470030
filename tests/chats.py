"""Local stand-ins for the services that alerts go to."""

import contextlib
import email
import email.policy
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme
from aiosmtpd.controller import Controller

from tests.support import free_port


class Webhook:
    """It takes what is posted, after it has given each of `answers`. While `hanging` it answers nothing."""

    def __init__(self, host="127.0.0.1", port=0, answers=(), success=200):
        self.messages, self.answers, self.attempts, self.hanging = [], list(answers), 0, False
        self.success, self.authority, self.ended = success, None, threading.Event()
        self._server = ThreadingHTTPServer((host, port), self._handler())
        self.address = f"{host}:{self._server.server_port}"
        self.url = f"json://{self.address}/hook"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ended.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def titles(self):
        return [one["title"] for one in self.messages]

    def stand_in_for_https(self, monkeypatch, folder):
        """Slack's and PagerDuty's addresses are fixed, so it poses as the web proxy, and ends their TLS itself."""
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(folder / "ca.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(folder / "ca.pem"))
        monkeypatch.setenv("https_proxy", f"http://{self.address}")
        monkeypatch.setenv("no_proxy", "")

    def _handler(self):
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                self.send_response(200)
                self.end_headers()
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                hook.authority.issue_cert(self.path.partition(":")[0]).configure_cert(context)
                with context.wrap_socket(self.connection, server_side=True) as inner:
                    Handler(inner, self.client_address, self.server)

            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                hook.attempts += 1
                if hook.hanging:
                    hook.ended.wait()
                    return
                status, headers = hook.answers.pop(0) if hook.answers else (hook.success, {})
                if status == hook.success:
                    hook.messages.append(message | {"to": self.headers["Host"] + self.path})
                self.send_response(status)
                for name, value in ({"Content-Length": "2"} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_):
                pass

        return Handler


@contextlib.contextmanager
def mail_server():
    """Yields its Apprise URL, and the mails that it has taken."""
    mails = []

    class Handler:
        async def handle_DATA(self, _server, _session, envelope):
            mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    server = Controller(Handler(), hostname="127.0.0.1", port=free_port())
    server.start()
    try:
        yield f"mailto://127.0.0.1:{server.port}?from=tillerman@example.com&to=dba@example.com&mode=insecure", mails
    finally:
        server.stop()
