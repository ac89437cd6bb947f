"""Tells listeners what happens to connections. Each call to `emit` is behind `if listeners`."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from greenlet import getcurrent

from greenpool.holders import Holder, current_holder
from greenpool.home import log
from greenpool.native import LOCK, thread_id

if TYPE_CHECKING:
    from greenpool.lane import Lane

Kind = Literal["checkout", "release", "connect", "close", "timeout"]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to one connection, or to one wait for it."""

    kind: Kind
    key: str
    name: str
    """The pool's name. What stands before its `#` is the same for every suffix."""
    seconds: float
    """The wait (checkout, timeout), the time held (release), the time to open (connect) or the age (close)."""
    reason: str | None = None
    """Of a close: "broken", "idle", "stale" or "pool_closed"."""


Listener = Callable[[Event], object]

listeners: dict[Listener, bool] = {}  # and whether its failure has been logged
_collecting: int | None = None  # the thread in which the garbage collector is running


def add_listener(listener: Listener) -> None:
    """Call `listener` with each `Event` of every pool in this process. Its exceptions reach nobody."""
    if not callable(listener):
        raise TypeError(f"listener must be callable, not {type(listener).__name__}")
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)
    listeners.setdefault(listener, False)


def remove_listener(listener: Listener) -> None:
    """Harmless if it is not listening."""
    listeners.pop(listener, None)
    if not listeners and _note_collection in gc.callbacks:
        gc.callbacks.remove(_note_collection)


def _note_collection(phase: str, _: object) -> None:
    """The collector can cut in anywhere, even where a listener's own lock is held."""
    global _collecting
    _collecting = thread_id() if phase == "start" else None


def emit(lane: Lane, kind: Kind, seconds: float, holder: Holder | None = None, reason: str | None = None) -> None:
    """Deliver it now if the caller is a worker or the `holder` itself, and free to block. Otherwise soon."""
    if lane.source.permits and kind != "timeout":
        return
    event = Event(kind, lane.branch.key, lane.branch.name, seconds, reason)
    for_another = holder is not None and holder.greenlet() is not getcurrent()
    if for_another or _collecting == thread_id() or LOCK._is_owned():  # type: ignore[attr-defined]
        lane.home.spawn(partial(_deliver, event))
    else:
        _deliver(event)


def _deliver(event: Event) -> None:
    holder = current_holder()
    if holder.is_listening:
        return  # a listener that uses a pool would otherwise call itself without end
    try:
        holder.is_listening = True
        for listener, logged in list(listeners.items()):
            throws = holder.throws
            try:
                listener(event)
            except Exception as error:
                if holder.was_interrupted_by(error, throws):
                    raise
                if not logged and listener in listeners:
                    listeners[listener] = True
                    log.exception("a listener failed on a %s event; its further failures are not logged", event.kind)
    finally:
        holder.is_listening = False
