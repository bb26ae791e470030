"""Stand-ins for many database servers. Each speaks the MySQL protocol by repeating what a real server has answered.

Run as a program, it listens on a port for each server of each cluster. SIGUSR1 makes the first clusters silent.
"""

import asyncio
import contextlib
import signal
import sys
import uuid
from functools import partial

import uvloop

FIRST_PORT = 20000
# Only the first cluster can have more servers than the real one.
MOST_SERVERS = 30
_ANSWER_ENDS_AFTER = 0.1
_OK = b"\x07\x00\x00\x02\x00\x00\x00\x02\x00\x00\x00"


async def _packet(reader: asyncio.StreamReader) -> bytes:
    header = await reader.readexactly(4)
    return header + await reader.readexactly(int.from_bytes(header[:3], "little"))


class Recording:
    """Of one real server. The first client logs in to that, and each new statement is put to it once."""

    def __init__(self, host: str, server_id: int | None = None) -> None:
        """With `server_id`, it passes for another server than the one that it repeats."""
        self._host = host
        self._server_id = server_id
        self._greeting = b""
        self._answers: dict[bytes, bytes] = {}
        self._real: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._turn = asyncio.Lock()

    async def greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with self._turn:
            if not self._greeting:
                self._real = await asyncio.open_connection(self._host, 3306)
                writer.write(greeting := await _packet(self._real[0]))
                writer.write(await self._ask(await _packet(reader)))
                self._greeting = greeting
                return
        writer.write(self._greeting)
        await _packet(reader)
        writer.write(_OK)

    async def answer(self, statement: bytes) -> bytes:
        if statement not in self._answers:
            async with self._turn:
                self._answers[statement] = self._answers.get(statement) or await self._ask(self._disguised(statement))
        return self._answers[statement]

    def _disguised(self, packet: bytes) -> bytes:
        if self._server_id is None:
            return packet
        text = packet[4:].replace(b"@@server_id", b"%d" % self._server_id)
        text = text.replace(b"@@server_uuid", f"'{uuid.UUID(int=self._server_id << 64)}'".encode())
        return len(text).to_bytes(3, "little") + packet[3:4] + text

    async def _ask(self, packet: bytes) -> bytes:
        assert self._real is not None
        reader, writer = self._real
        writer.write(packet)
        answer = await reader.read(1 << 20)
        with contextlib.suppress(TimeoutError):
            while more := await asyncio.wait_for(reader.read(1 << 20), _ANSWER_ENDS_AFTER):
                answer += more
        return answer


async def _serve(clusters: int, to_silence: int, hosts: list[str]) -> None:
    recordings, silence = [Recording(host) for host in hosts], asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, silence.set)

    async def talk(
        cluster: int, recording: Recording, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        def is_silent() -> bool:
            return silence.is_set() and cluster < to_silence

        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            if not is_silent():
                await recording.greet(reader, writer)
            while (statement := await _packet(reader))[4:] != b"\x01":
                if not is_silent():
                    writer.write(await recording.answer(statement))

    further = [Recording(hosts[-1], server_id) for server_id in range(len(hosts) + 1, MOST_SERVERS + 1)]
    for cluster in range(clusters):
        for number, recording in enumerate(recordings + further * (cluster == 0)):
            await asyncio.start_server(partial(talk, cluster, recording), "0.0.0.0", port_of(cluster, number))
    print("listening", flush=True)
    await asyncio.Event().wait()


def port_of(cluster: int, server: int) -> int:
    return FIRST_PORT + MOST_SERVERS * cluster + server


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
