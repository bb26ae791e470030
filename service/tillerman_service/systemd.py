"""Tells systemd how a `Type=notify` service is doing. Without systemd it does nothing."""

import contextlib
import os
import socket


def notify(*lines: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
            channel.setblocking(False)
            message = "\n".join(line.replace("\n", "; ") for line in lines).encode(errors="replace")
            channel.sendto(message, "\0" + path[1:] if path.startswith("@") else path)
