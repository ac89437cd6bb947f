"""Concurrent work for the contract's tests, on whichever runtime the process has."""

from collections.abc import Callable
from typing import Any
from unittest import SkipTest

from greenlet import getcurrent, greenlet

from greenpool import Pool
from greenpool.runtime import current_hub, monotonic, poll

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


def eventually(condition: Callable[[], object], what: str) -> None:
    if not poll(current_hub(), lambda: bool(condition()), monotonic() + PATIENCE):
        raise AssertionError(f"gave up waiting until {what}")


def expect(actual: object, wanted: object, what: str) -> None:
    if actual != wanted:
        raise AssertionError(f"{what}: expected {wanted!r}, got {actual!r}")


def until_stats(pool: Pool[Any], **wanted: int) -> None:
    def actual() -> dict[str, int]:
        stats = pool.stats()
        return {name: getattr(stats, name) for name in wanted}

    if not poll(current_hub(), lambda: actual() == wanted, monotonic() + PATIENCE):
        expect(actual(), wanted, "the pool's statistics")


class Task:
    """A greenlet or thread whose outcome, be it any exception, is kept."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = False
        self._greenlet: greenlet | None = None

        def run() -> None:
            try:
                self._greenlet = getcurrent()
                self.value = function(*args)
            except BaseException as error:
                self.error = error
            self.done = True

        current_hub().runtime.spawn(run)

    def join(self) -> BaseException | None:
        eventually(lambda: self.done, "a task had ended")
        return self.error

    def result(self) -> Any:
        if (error := self.join()) is not None:
            raise error
        return self.value

    def interrupt(self) -> Interruption:
        error = Interruption()
        if self._greenlet is not None:
            current_hub().runtime.interrupt(self._greenlet, error)
        return error


def hold_together(pool: Pool[Any], count: int, use: Callable[[Any], Any]) -> list[Any]:
    """What `use` gives in each of `count` leases, none of which ends before all have it."""
    outcomes: list[Any] = []

    def hold() -> None:
        with pool.lease(timeout=PATIENCE) as client:
            outcomes.append(use(client))
            eventually(lambda: len(outcomes) == count, f"{count} leases were held at once")

    for task in [Task(hold) for _ in range(count)]:
        task.result()
    return outcomes
