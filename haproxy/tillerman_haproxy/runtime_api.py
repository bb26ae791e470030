"""One interactive connection to HAProxy's runtime API."""

import asyncio
import contextlib
from pathlib import Path

from tillerman_core.errors import ProxyError
from tillerman_core.settings.values import Address

_PROMPT = b"\n> "
_MAX_ANSWER_BYTES = 4 << 20


class RuntimeApi:
    """For one task at a time. It reconnects by itself."""

    def __init__(self, address: Path | Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def command(self, line: str) -> str:
        try:
            async with asyncio.timeout(self._timeout):
                if self._streams is None or self._streams[0].at_eof():
                    await self._connect()
                return await self._exchange(line)
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            self.close()
            cause = f"no answer within {self._timeout:g} s" if isinstance(error, TimeoutError) else error
            raise ProxyError(f"HAProxy's admin socket at {self._address}: {cause}") from None
        except asyncio.CancelledError:
            self.close()
            raise

    async def until_closed(self) -> None:
        if self._streams is None:
            await asyncio.Event().wait()
            return
        with contextlib.suppress(OSError):
            await self._streams[0].read(1)
        self.close()

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None

    async def _connect(self) -> None:
        self.close()
        if isinstance(self._address, Path):
            self._streams = await asyncio.open_unix_connection(str(self._address), limit=_MAX_ANSWER_BYTES)
        else:
            host, port = self._address.host, self._address.port
            self._streams = await asyncio.open_connection(host, port, limit=_MAX_ANSWER_BYTES)
        await self._exchange("prompt")

    async def _exchange(self, line: str) -> str:
        assert self._streams is not None
        reader, writer = self._streams
        if writer.is_closing():
            raise ConnectionResetError("the connection was closed")
        writer.write(line.encode() + b"\n")
        return (await reader.readuntil(_PROMPT)).removesuffix(_PROMPT).decode(errors="replace").strip()
