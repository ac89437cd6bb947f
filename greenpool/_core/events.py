"""Tells listeners what happens to connections."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from greenlet import getcurrent

from greenpool._runtime.hub import HubContext, log
from greenpool._runtime.native import is_locked, thread_id
from greenpool._runtime.state import GreenletState, current_state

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


class Listeners:
    def __init__(self) -> None:
        self.every: dict[Listener, bool] = {}  # and whether its failure has been logged
        self._collecting: int | None = None  # the thread in which the garbage collector is running

    def add(self, listener: Listener) -> None:
        if self._note_collection not in gc.callbacks:
            gc.callbacks.append(self._note_collection)
        self.every.setdefault(listener, False)

    def remove(self, listener: Listener) -> None:
        self.every.pop(listener, None)
        if not self.every and self._note_collection in gc.callbacks:
            gc.callbacks.remove(self._note_collection)

    def _note_collection(self, phase: str, _: object) -> None:
        """The collector can cut in anywhere, even where a listener's own lock is held."""
        self._collecting = thread_id() if phase == "start" else None

    def emit(self, event: Event, hub: HubContext, owner: GreenletState | None) -> None:
        """Deliver it now if the caller is a worker or the `owner` itself, and free to block. Otherwise soon."""
        for_another = owner is not None and owner.greenlet() is not getcurrent()
        if for_another or self._collecting == thread_id() or is_locked():
            hub.spawn(partial(self._deliver, event))
        else:
            self._deliver(event)

    def _deliver(self, event: Event) -> None:
        state = current_state()
        if state.is_listening:
            return  # a listener that uses a pool would otherwise call itself without end
        try:
            state.is_listening = True
            for listener, logged in list(self.every.items()):
                throws = state.throws
                try:
                    listener(event)
                except Exception as error:
                    if state.was_interrupted_by(error, throws):
                        raise
                    if not logged and listener in self.every:
                        self.every[listener] = True
                        log.exception(
                            "a listener failed on a %s event; its further failures are not logged", event.kind
                        )
        finally:
            state.is_listening = False
