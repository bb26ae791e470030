"""What the person on call does: reads chat, and types at a terminal."""

import os
import pty
import select
import shlex
import subprocess

from tests.chats import Webhook
from tests.support import TILLERMAN, edited
from tillerman_core.errors import TillermanError
from tillerman_lab import access, lifecycle
from tillerman_lab.model import CLIENT_ADDRESS
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

ODD_TEXT = "<script>document.title='hit'</script> @channel $(id) `id` [red]"
VIEWER = "a-token-that-only-reads"
CHAT_PORT = 7491
CHAT_URL = f"json://{CLIENT_ADDRESS}:{CHAT_PORT}/s3cret"


def chat_of(lab):
    with inside(lab.client_netns):
        return Webhook(CLIENT_ADDRESS, CHAT_PORT)


def with_chat(make_lab, *arguments, **options):
    return make_lab(*arguments, alert_url=CHAT_URL, **options)


def heard(chat, title):
    return wait_for(
        f"{title!r} in {chat.titles}",
        lambda: [one for one in chat.messages if one["title"] == f"tillerman lab: {title}"],
    )[0]["message"]


def commands_in(message):
    return [line.strip() for line in message.splitlines() if line.startswith("    ")]


def add_viewer(lab, **clusters):
    with edited(lab, "ctl1", "controller") as settings:
        settings["api"]["tokens"].append({"name": "dashboard", "role": "viewer", "token": VIEWER})
        settings["clusters"] |= {name: change(settings["clusters"]["lab"]) for name, change in clusters.items()}
    lifecycle.wait_until_ready(lab)


class Terminal:
    def __init__(self, lab, command):
        self._screen, side = pty.openpty()
        self.shown = ""
        environment = os.environ | access.variables(lab) | {"TERM": "xterm", "COLUMNS": "160"}
        with inside(lab.client_netns):
            self.process = subprocess.Popen(
                # Tests that run in the background of a shell would hand down an ignored Ctrl-C.
                ["env", "--default-signal=INT", *TILLERMAN, *shlex.split(command)[1:]],
                stdin=side,
                stdout=side,
                stderr=side,
                env=environment,
            )
        os.close(side)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)

    def _read(self):
        try:
            while select.select([self._screen], [], [], 0)[0] and (more := os.read(self._screen, 1 << 16)):
                self.shown += more.decode(errors="replace")
        except OSError:  # The command has ended.
            pass

    def expect(self, text):
        try:
            wait_for(repr(text), lambda: self._read() or text in self.shown)
        except TillermanError:
            print(self.shown[-3000:])
            raise

    def finish(self, answer="y", meanwhile=lambda: None):
        """Answers the question, if one comes. Returns the exit status."""
        wait_for(
            "a question or the end", lambda: self._read() or "Go on?" in self.shown or self.process.poll() is not None
        )
        if self.process.poll() is None:
            os.write(self._screen, f"{answer}\n".encode())
        wait_for("the end", lambda: meanwhile() or self._read() or self.process.poll() is not None)
        self._read()
        return self.process.returncode


def typed(lab, command, **how):
    """At a terminal, with a yes to any question. It succeeded, and showed this."""
    with Terminal(lab, command) as terminal:
        assert terminal.finish(**how) == 0, terminal.shown
        return terminal.shown
