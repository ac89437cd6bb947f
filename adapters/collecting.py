"""Frees what only an ended greenlet refers to, without waiting for Python's collector to come by."""

import gc
import inspect
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

from greenlet import greenlet

from greenpool.runtime import current_hub, monotonic, poll

_REST = 20  # times as long as the last collection took, so that collecting stays a small part of the work


class _Collector:
    def __init__(self) -> None:
        self._runs = 0
        self._rested_at = 0.0

    def collect_unless(self, is_freed: Callable[[], bool]) -> None:
        """Run the collector once, unless `is_freed()` first. Callers who come together share one run."""
        runs = self._runs
        while not is_freed() and runs == self._runs:
            if (started := monotonic()) < self._rested_at:
                poll(current_hub(), is_freed, self._rested_at)
                continue
            self._runs += 1
            gc.collect()
            self._rested_at = started + (monotonic() - started) * _REST


collect_unless = _Collector().collect_unless


def _last_exception(ended: Any) -> object:
    """gevent keeps a kill as the greenlet's value, and eventlet gives its exception only by raising it."""
    if hasattr(ended, "exception"):
        return ended.exception or ended.value
    try:
        if hasattr(ended, "wait"):
            ended.wait()
    except BaseException as error:
        return error
    return None


def drop_locals(ended: greenlet | None) -> bool:
    """Whoever keeps the greenlet keeps its exception, and so the variables of each function that it left.

    Returns whether there was an exception.
    """
    error, seen = _last_exception(ended), set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in walk_tb(error.__traceback__):
            # Clearing would close a generator that is only suspended.
            if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
                try:
                    frame.clear()
                except RuntimeError:
                    continue  # it is still running
        error = error.__cause__ or error.__context__
    return bool(seen)
