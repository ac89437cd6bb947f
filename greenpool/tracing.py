"""The tracer that sees throws and deaths, in every kind of greenlet: those with no `link` too."""

import operator
from functools import partial
from typing import Any

from greenlet import gettrace, settrace

from greenpool import native


def _count_throw(_: object, switch: tuple[Any, Any]) -> None:
    if holder := getattr(switch[1], "_greenpool_holder", None):
        holder.throws += 1


class _OnlyThrows:
    """greenlet calls `tracer(event, switch)`. With `setattr` on this as the tracer, a switch runs no Python."""

    switch = property(fset=operator.is_)  # type: ignore[arg-type]
    throw = property(fset=_count_throw)


_only_throws = partial(setattr, _OnlyThrows())


def _throws_and_deaths(earlier: Any) -> Any:
    def trace(event: str, switch: tuple[Any, Any]) -> None:
        if event == "throw":
            _count_throw(None, switch)
        origin = switch[0]
        if origin.dead and (holder := getattr(origin, "_greenpool_holder", None)) and holder.claims:
            holder.ended_well = event == "switch" and not holder.home.runtime.failed(origin)
            holder.home.soon(holder.bury)
        if earlier is not None:
            earlier(event, switch)

    return trace


class Tracer:
    """Watches one native thread's switches."""

    def __init__(self) -> None:
        self._trace: Any = None
        self._earlier: Any = None

    def install(self, deaths: bool) -> None:
        """Without `deaths` it is cheaper, and a holder that has ended is found only by the next tick."""
        present = gettrace()
        if self._trace not in (None, _only_throws):
            if present is not None:
                return
            deaths = True
        elif self._trace is not None and present is not None and not deaths:
            return
        earlier = self._earlier = None if present is _only_throws else present
        trace = _throws_and_deaths(earlier) if deaths or earlier is not None else _only_throws
        settrace(trace)
        self._trace = trace

    def was_lost(self) -> bool:
        """greenlet drops a tracer that raises, as ours does when a signal handler raises inside it."""
        return self._trace is not None and gettrace() is None

    def remove(self) -> None:
        # Somebody who came later has chained to us, and then we stay.
        if self._trace is not None and gettrace() is self._trace:
            settrace(self._earlier)
            self._trace = None


_local = native.thread._local()


def thread_tracer() -> Tracer:
    tracer: Tracer = _local.__dict__.setdefault("tracer", Tracer())
    return tracer
