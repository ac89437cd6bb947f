"""Concurrent work for the contract's tests, on whichever runtime the process has."""

import threading
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar, cast
from unittest import SkipTest

from greenlet import getcurrent, greenlet

from greenpool import Pool
from greenpool.runtime import current_hub, monotonic

T = TypeVar("T")
Client = TypeVar("Client")

PATIENCE = 20.0


class Interruption(BaseException):
    """Stands for a timeout or a kill."""


def is_green() -> bool:
    return bool(current_hub().runtime.cooperative)


def needs_greenlets() -> None:
    if not is_green():
        raise SkipTest("a thread cannot be interrupted")


def pause(seconds: float) -> None:
    current_hub().pause(seconds)


def eventually(condition: Callable[[], T], timeout: float = PATIENCE, *, what: str = "the condition held") -> T:
    deadline = monotonic() + timeout
    while not (outcome := condition()):
        if monotonic() >= deadline:
            raise AssertionError(f"gave up waiting until {what}")
        time.sleep(0.002)
    return outcome


def expect(actual: object, wanted: object, what: str) -> None:
    if actual != wanted:
        raise AssertionError(f"{what}: expected {wanted!r}, got {actual!r}")


def until_stats(pool: Pool[Client], timeout: float = PATIENCE, **wanted: int) -> None:
    def actual() -> dict[str, int]:
        stats = pool.stats()
        return {name: getattr(stats, name) for name in wanted}

    try:
        eventually(lambda: actual() == wanted, timeout)
    except AssertionError:
        expect(actual(), wanted, "the pool's statistics")


class Task(Generic[T]):
    """A greenlet or thread whose outcome, be it any exception, is kept."""

    def __init__(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> None:
        self.value: T | None = None
        self.error: BaseException | None = None
        self.greenlet: greenlet | None = None
        self.done = False
        self._running = threading.Lock()  # a patched Event does not survive a second interruption of its waiter
        self._running.acquire()

        def run() -> None:
            try:
                self.greenlet = getcurrent()
                self.value = function(*args, **kwargs)
            except BaseException as error:
                self.error = error
            self.done = True
            self._running.release()

        self.spawn(run)

    @staticmethod
    def spawn(work: Callable[[], object]) -> None:
        current_hub().runtime.spawn(work)

    def join(self, timeout: float = PATIENCE) -> Self:
        if not self.done:
            expect(self._running.acquire(timeout=timeout), True, "whether the task ended in time")
            self._running.release()
        return self

    def result(self, timeout: float = PATIENCE) -> T:
        if (error := self.join(timeout).error) is not None:
            raise error
        return cast(T, self.value)

    def interrupt(self, error: BaseException | None = None) -> BaseException:
        """Throw into it in the hub's next turn, or as soon as it has begun."""
        error, runtime = error or Interruption(), current_hub().runtime
        if self.greenlet is None:
            runtime.spawn(lambda: self.interrupt(error))
        else:
            runtime.interrupt(self.greenlet, error)
        return error


def hold_together(pool: Pool[Client], count: int, use: Callable[[Client], T]) -> list[T]:
    """What `use` gives in each of `count` leases, none of which ends before all have it."""
    outcomes: list[T] = []

    def hold() -> None:
        with pool.lease(timeout=PATIENCE) as client:
            outcomes.append(use(client))
            eventually(lambda: len(outcomes) == count, what=f"{count} leases were held at once")

    for task in [Task(hold) for _ in range(count)]:
        task.result()
    return outcomes
