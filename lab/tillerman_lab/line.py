"""A long cable between two tap devices, for a kernel that has no netem.

vde's wirefilter would do, but its pipes block one another for good under a burst, such as a clone's.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x0002 | 0x1000
_LARGEST_FRAME = 65536
# Beyond this it drops frames, as a router does.
_MOST_FRAMES = 10_000


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def carry(near: int, far: int, delay: float) -> None:
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for end in select.select([near, far], [], [], wait)[0]:
            frame = os.read(end, _LARGEST_FRAME)
            if len(on_the_way) < _MOST_FRAMES:
                on_the_way.append((time.monotonic() + delay, far if end == near else near, frame))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, end, frame = on_the_way.popleft()
            with contextlib.suppress(BlockingIOError):
                os.write(end, frame)


if __name__ == "__main__":
    carry(_open_tap(sys.argv[1]), _open_tap(sys.argv[2]), float(sys.argv[3]))
