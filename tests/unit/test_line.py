import multiprocessing
import socket

from tillerman_lab import line


def test_line_between_the_sites_outlives_a_burst_that_nobody_reads():
    (east, near), (west, far) = (socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(2))
    near.setblocking(False)
    far.setblocking(False)
    carrier = multiprocessing.get_context("fork").Process(target=line.carry, args=(near.fileno(), far.fileno(), 0.001))
    with east, near, west, far:
        carrier.start()
        try:
            for end in [east, west] * 5000:
                end.settimeout(30)
                end.send(bytes(1500))
            for sender, receiver in ((east, west), (west, east)):
                sender.send(b"after")
                while receiver.recv(2000) != b"after":
                    sender.send(b"after")
        finally:
            carrier.kill()
            carrier.join()
