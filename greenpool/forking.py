"""Cuts a forked child off from its parent's connections, without a word on any of them."""

from __future__ import annotations

import _socket
import contextlib
import inspect
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from greenlet import greenlet

from greenpool import native
from greenpool.slots import GONE

if TYPE_CHECKING:
    from greenpool.lane import Lane

forks = 0  # how many forks lie between the first process and this one

pid = os.getpid()  # the process that the records belong to
steps: list[Callable[[], object]] = []
_turns: dict[int, Any] = {}


def check() -> None:
    """Start afresh if this is a forked child. uWSGI, for one, forks without running Python's hooks."""
    global pid
    own = os.getpid()
    if own != pid:
        with _turns.setdefault(own, native.thread.RLock()):
            if own != pid:
                for step in steps:
                    step()
                pid = own


# Never freed: a client's finalizer may say goodbye to the server on the parent's behalf.
_inherited: list[Any] = []


def _descriptors(item: Any, depth: int) -> Iterator[int]:
    """The sockets that `item` is, or holds within `depth` attributes."""
    if isinstance(item, type):
        return
    # eventlet's sockets have it as an instance attribute, and a client's `__getattr__` may answer to any name.
    if inspect.getattr_static(item, "fileno", None) is not None:
        with contextlib.suppress(Exception):
            descriptor = item.fileno()
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                yield descriptor
    elif depth and type(item).__dictoffset__:
        for value in list(vars(item).values()):
            yield from _descriptors(value, depth - 1)


def sever(items: Iterable[Any], depth: int = 1) -> None:
    """Put a dead socket in the place of each of theirs, so that inherited greenlets fail on it."""
    descriptors = {descriptor for item in items for descriptor in _descriptors(item, depth)}
    if descriptors:
        dead, peer = _socket.socketpair()
        peer.close()
        dead.setblocking(False)
        for descriptor in descriptors:
            os.dup2(dead.fileno(), descriptor, inheritable=False)
        dead.close()


def sever_worker(worker: greenlet) -> None:
    """A connect in progress has returned no client yet, so its socket is found in its frames."""
    if worker.gr_frame is not None:
        sever(value for frame, _ in walk_stack(worker.gr_frame) for value in frame.f_locals.values())


def forget_lane(lane: Lane) -> None:
    lane.closed = True
    lane.dismiss_all(lane.closed_error)
    for slot in lane.slots:
        if slot.claim is not None:
            slot.claim.slot = None
        if not lane.source.permits:
            _inherited.append(slot.client)
            sever([slot.client], depth=1 if lane.source.exclusive else 2)
            if slot.worker is not None:
                sever_worker(slot.worker)
        slot.state, slot.claim = GONE, None
    lane.slots.clear()
    lane.idle.clear()
