"""Starts a lab's controllers and agents by forking a process that has done their imports.

Importing is over half of what it costs to start a lab. From `main` on, a forked daemon runs as any other does.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

_LONGEST_REQUEST = 1 << 18


class Parent:
    """Of one kind of daemon, so that neither has the other's imports. Make it outside any lab's network."""

    def __init__(self, daemon):
        self.command = [sys.executable, "-m", "tillerman_cli", daemon]
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # -P keeps this folder's modules out of the daemon's path.
            self._process = subprocess.Popen([sys.executable, "-P", __file__, daemon], stdin=theirs)

    def close(self):
        self._requests.close()
        self._process.wait()

    def spawn(self, pidfile, command):
        """As `processes.spawn` does: in the network of the calling thread, with its log beside its pidfile."""
        request = {"arguments": list(map(str, command[3:])), "folder": str(pidfile.parent), "env": dict(os.environ)}
        answer, theirs = socket.socketpair()
        with answer:
            with theirs, pidfile.with_suffix(".log").open("ab") as log, Path("/proc/thread-self/ns/net").open() as net:
                files = [theirs.fileno(), log.fileno(), net.fileno()]
                socket.send_fds(self._requests, [json.dumps(request).encode()], files)
            pidfile.write_text(f"{int(answer.recv(32))}\n")


def _fork_on_request():
    """Returns only in a child."""
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, files, _, _ = socket.recv_fds(requests, _LONGEST_REQUEST, 3)
        if not request:
            sys.exit()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            requests.detach()
            return json.loads(request), files
        for file in files:
            os.close(file)


def _serve(daemon):
    # `main` sets it too, but by then pydantic would have looked.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    from tillerman_cli.main import main
    from tillerman_lab.network import join

    for module in (f"tillerman_cli.{daemon}_commands", f"tillerman_{daemon}.daemon", "tillerman_service.daemon"):
        import_module(module)
    # Or each child's collector would copy every page.
    gc.freeze()

    request, (answer, log, net) = _fork_on_request()
    os.setsid()
    join(net)
    os.chdir(request["folder"])
    nothing = os.open(os.devnull, os.O_RDONLY)
    for standard, file in enumerate((nothing, log, log)):
        os.dup2(file, standard)
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[1:] = request["arguments"]
    os.write(answer, str(os.getpid()).encode())
    for file in (answer, log, net, nothing):
        os.close(file)
    main()


if __name__ == "__main__":
    _serve(sys.argv[1])
