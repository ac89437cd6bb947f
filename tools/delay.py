"""A proxy that adds network delay between two loopback ports: `with Delay(server.port) as proxy`."""

import argparse
import asyncio
import select
import selectors
import sys
from collections import deque
from time import monotonic
from typing import Any

from tools.servers import HOST, Server


class Delay(Server):
    """Makes each round trip to `target_port` longer by `seconds`, without limiting the bandwidth."""

    def __init__(self, target_port: int, seconds: float = 0.002) -> None:
        super().__init__(str(target_port), str(seconds))

    def command(self) -> list[str]:
        return [sys.executable, "-m", "tools.delay", str(self.port)]


class PreciseSelector(selectors.DefaultSelector):
    """epoll rounds its timeout up to a whole millisecond, which is half of the usual delay."""

    def select(self, timeout: float | None = None) -> Any:
        select.select([self.fileno()], [], [], timeout)
        return super().select(0)


class End(asyncio.Protocol):
    """One socket of a proxied connection. What it receives goes out of the other, `delay` later."""

    other: "End"
    transport: Any

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._held: deque[tuple[float, bytes]] = deque()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._held.append((monotonic() + self._delay, data))
        if len(self._held) == 1:
            self._pass_on()

    def connection_lost(self, error: Exception | None) -> None:
        self.data_received(b"")

    def _pass_on(self) -> None:
        while self._held and self._held[0][0] <= monotonic():
            data, transport = self._held.popleft()[1], self.other.transport
            if not data:
                transport.close()
            elif not transport.is_closing():
                transport.write(data)
        if self._held:
            asyncio.get_running_loop().call_at(self._held[0][0], self._pass_on)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()


class ClientEnd(End):
    def __init__(self, target_port: int, delay: float) -> None:
        super().__init__(0)
        self._target_port = target_port
        self.other = End(delay)
        self.other.other = self

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: self.other, HOST, self._target_port)
        except OSError:
            self.other.transport = self.transport
            self.transport.close()
        else:
            self.transport.resume_reading()


async def serve(port: int, target_port: int, seconds: float) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: ClientEnd(target_port, seconds), HOST, port)
    await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("target_port", type=int)
    parser.add_argument("seconds", type=float)
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(PreciseSelector())) as runner:
        runner.run(serve(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
