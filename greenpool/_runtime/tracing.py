"""The tracer that sees throws and deaths, in every kind of greenlet: those with no `link` too."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Literal

from greenlet import gettrace, greenlet, settrace

Switch = tuple[greenlet, greenlet]
Trace = Callable[[Literal["switch", "throw"], Switch], object]


def _on_throw(_: object, switch: Switch) -> None:
    if state := getattr(switch[1], "_greenpool_state", None):
        state.note_throw(switch[0])


class _OnlyThrows:
    """greenlet calls `tracer(event, switch)`. With `setattr` on this as the tracer, a switch runs no Python."""

    switch = property(fset=operator.is_)  # type: ignore[arg-type]
    throw = property(fset=_on_throw)


_only_throws = partial(setattr, _OnlyThrows())


def _throws_and_deaths(earlier: Trace | None) -> Trace:
    def trace(event: Literal["switch", "throw"], switch: Switch) -> None:
        if event == "throw":
            _on_throw(None, switch)
        origin = switch[0]
        if origin.dead and (state := getattr(origin, "_greenpool_state", None)):
            state.note_end(origin, raised=event == "throw")
        if earlier is not None:
            earlier(event, switch)

    vars(trace)["_greenpool_earlier"] = earlier
    return trace


def install(deaths: bool) -> Trace:
    """Put ours first among this thread's tracers, and return it.

    Without `deaths` it is cheaper, and a greenlet that has ended is found only by the next tick.
    """
    present = gettrace()
    if present is not None and hasattr(present, "_greenpool_earlier"):
        return present
    earlier = None if present is _only_throws else present
    trace = _throws_and_deaths(earlier) if deaths or earlier is not None else _only_throws
    settrace(trace)
    return trace


def remove(trace: Trace) -> None:
    # Somebody who came later may have chained to it, and then it stays.
    if gettrace() is trace:
        settrace(getattr(trace, "_greenpool_earlier", None))
