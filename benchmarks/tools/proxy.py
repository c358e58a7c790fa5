"""A TCP proxy on loopback, as a process. It delays every byte, each way."""

from __future__ import annotations

import asyncio
import contextlib
import sys

from benchmarks.tools.ports import port_of

_READS_IN_FLIGHT = 4096


async def _forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """Reading goes on while earlier bytes wait, so the delay costs latency and not bandwidth."""
    clock = asyncio.get_running_loop().time
    waiting: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_READS_IN_FLIGHT)

    async def read() -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 18):
                await waiting.put((clock() + delay, data))
        await waiting.put((clock() + delay, b""))

    reading = asyncio.create_task(read())
    with contextlib.suppress(OSError):
        while True:
            due, data = await waiting.get()
            await asyncio.sleep(due - clock())
            if not data:
                break
            sink.write(data)
            await sink.drain()
    reading.cancel()
    sink.close()


async def _serve(target: str, delay: float) -> None:
    async def join(from_near: asyncio.StreamReader, to_near: asyncio.StreamWriter) -> None:
        try:
            from_far, to_far = await asyncio.open_connection("127.0.0.1", port_of(target))
        except OSError:
            to_near.close()
            return
        await asyncio.gather(_forward(from_near, to_far, delay), _forward(from_far, to_near, delay))

    server = await asyncio.start_server(join, "127.0.0.1", 0)
    print(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], float(sys.argv[2])))
