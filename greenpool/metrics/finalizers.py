"""Keeps the exporters out of the garbage collector's finalizers.

A collection can start while a metrics library holds one of its locks. If it finalizes something that holds a
connection, recording the release on the spot would wait for that lock for ever.
"""

import gc
from collections.abc import Callable
from functools import partial

from greenpool.events import Event
from greenpool.home import current_home
from greenpool.native import thread_id

_collecting: int | None = None  # the thread


def _note(phase: str, _: object) -> None:
    global _collecting
    _collecting = thread_id() if phase == "start" else None


def outside_finalizers(record: Callable[[Event], None]) -> Callable[[Event], None]:
    """A listener that calls `record`: at once, or from a worker if a collection is under way."""
    if _note not in gc.callbacks:
        gc.callbacks.append(_note)

    def listener(event: Event) -> None:
        if _collecting is not None and _collecting == thread_id():
            current_home().spawn(partial(record, event))
        else:
            record(event)

    return listener
