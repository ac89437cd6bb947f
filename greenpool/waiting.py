"""Waiting that survives interruptions, for work outside a lane. Patched conditions do not."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from greenpool.errors import PoolClosed
from greenpool.home import Home
from greenpool.native import LOCK
from greenpool.settings import UNLIMITED

INHERITED = "this work began before a fork, so it belongs to the parent process"


class Signal:
    """Wakes everybody who waits for a change."""

    def __init__(self, home: Home) -> None:
        self.changes = 0
        self._home = home
        self._waiters: dict[Any, None] = {}

    def notify_all(self) -> None:
        with LOCK:
            self.changes += 1
            for waiter in list(self._waiters):
                self._home.wake(waiter)

    def wait(self, seen: int, timeout: float) -> None:
        """Block until there have been more than `seen` changes, or for `timeout`."""
        runtime = self._home.runtime
        waiter = runtime.waiter()
        try:
            with LOCK:
                self._waiters[waiter] = None
                changed = self.changes != seen
            if not changed:
                runtime.park(waiter, timeout, False)
        finally:
            self._waiters.pop(waiter, None)
        if self._home.forked:
            raise PoolClosed(INHERITED)


class Errand:
    """Runs `work` in the background, so that interrupting those who wait for it cannot leave it half done."""

    def __init__(self, home: Home, work: Callable[[], object]) -> None:
        self.done = False
        self.error: Exception | None = None
        self._finished = Signal(home)
        home.spawn(lambda: self._run(work))

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.error = error
        finally:
            self.done = True
            self._finished.notify_all()

    def wait(self, timeout: float = UNLIMITED) -> bool:
        """Whether the work ended in time. Raises what it raised."""
        deadline = monotonic() + timeout
        while not self.done and (left := deadline - monotonic()) > 0:
            self._finished.wait(0, min(left, 0.5))
        if self.error is not None:
            raise self.error
        return self.done


def poll(home: Home, condition: Callable[[], bool], deadline: float) -> bool:
    """Wait for a rare condition, such as a finished drain, that is not worth a check on every release."""
    delay = 0.0005
    while not condition():
        left = deadline - monotonic()
        if left <= 0 or home.forked:
            return False
        home.pause(min(delay, left))
        delay = min(delay * 2, 0.02)
    return True
