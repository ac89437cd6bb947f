"""A steady load that runs while something happens to the servers."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Self

from pymongo import monitoring

from tools.servers import wait_until


class Load:
    """Calls `work` with a new number each time, from many greenlets, for as long as its `with` block lasts."""

    def __init__(self, work: Callable[[int], object], greenlets: int = 30, pause: float = 0.005) -> None:
        self.done: list[int] = []
        self.failures: list[Exception] = []
        self.longest_silence = 0.0
        self._work, self._pause, self._numbers, self._stopping = work, pause, itertools.count(), False
        self._loops = [threading.Thread(target=self._loop, daemon=True) for _ in range(greenlets)]

    def _loop(self) -> None:
        while not self._stopping:
            number = next(self._numbers)
            try:
                self._work(number)
            except Exception as error:
                self.failures.append(error)
            else:
                now = time.monotonic()
                if self.done:
                    self.longest_silence = max(self.longest_silence, now - self._latest)
                self._latest = now
                self.done.append(number)
            time.sleep(self._pause)

    def flow(self, operations: int = 200) -> None:
        """Wait until this many more have succeeded."""
        target = len(self.done) + operations
        wait_until(lambda: len(self.done) >= target, "the load to flow")

    def __enter__(self) -> Self:
        for loop in self._loops:
            loop.start()
        self.flow()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping = True
        for loop in self._loops:
            loop.join()


class Connects(monitoring.ConnectionPoolListener):
    """Counts a client's attempts to open a connection."""

    count = 0

    def connection_created(self, event: object) -> None:
        self.count += 1

    def _ignore(self, event: object) -> None:
        pass

    pool_created = pool_ready = pool_cleared = pool_closed = connection_ready = connection_closed = _ignore
    connection_check_out_started = connection_check_out_failed = _ignore
    connection_checked_out = connection_checked_in = _ignore
