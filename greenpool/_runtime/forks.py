"""Notices forks, and cuts a child off from its parent's sockets without a word on any of them."""

import _socket
import contextlib
import inspect
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from os import getpid
from threading import RLock
from traceback import walk_stack
from typing import Any

from greenlet import greenlet

from greenpool._runtime import native

INHERITED = "this work began before a fork, so it belongs to the parent process"
_SUBPROCESS_MODULES = ("subprocess", "gevent.subprocess")
_MADV_WIPEONFORK = 18

UNFORKED = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)
"""`UNFORKED[0]` is true only if `check_fork` has nothing to do. Reading it takes a tenth of the time of `getpid`."""


def _is_wiped_by_forks(page: mmap.mmap) -> bool:
    """Linux can zero a page in every child. An emulator that takes any advice, even nonsense, does not."""

    def takes(advice: int) -> bool:
        try:
            page.madvise(advice)
        except OSError:
            return False
        return True

    return sys.platform == "linux" and not takes(-1) and takes(_MADV_WIPEONFORK)


class Process:
    """The process that greenpool's records belong to."""

    def __init__(self) -> None:
        self.pid = getpid()
        self.inherited: list[object] = []  # never freed: a finalizer may say goodbye on the parent's behalf
        self._steps: list[Callable[[], object]] = [native.reset_lock]
        self._turns: dict[int, RLock] = {}  # by process, since the parent's may have been held at the fork
        self._stepping_in = 0
        self._can_mark = UNFORKED[0] = _is_wiped_by_forks(UNFORKED)

    def after_fork(self, step: Callable[[], object]) -> None:
        """Have a forked child call `step` before it uses any pool, after those given earlier. It must not yield."""
        self._steps.append(step)

    def check_fork(self) -> None:
        """Start afresh if this is a forked child. uWSGI, for one, forks without running Python's hooks."""
        if UNFORKED[0] or (pid := getpid()) == self.pid:
            return
        with self._turns.setdefault(pid, native.thread.RLock()):
            if pid not in (self.pid, self._stepping_in):
                try:
                    self._stepping_in = pid
                    for step in self._steps:
                        step()
                    self.pid, UNFORKED[0] = pid, self._can_mark
                finally:
                    self._stepping_in = 0

    def process_id(self) -> int:
        """`check_fork`, and then what `os.getpid` would return, in less time."""
        if not UNFORKED[0]:
            self.check_fork()
        return self.pid


process = Process()
after_fork, check_fork, process_id = process.after_fork, process.check_fork, process.process_id


def _before_fork() -> None:
    """Holding the lock over the fork keeps the child from inheriting half of another thread's move."""
    check_fork()
    native.LOCK.acquire()


def _in_child() -> None:
    """A child of `subprocess` is about to run another program. Should its `preexec_fn` use a pool, that notices."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_execute_child" and frame.f_globals.get("__name__") in _SUBPROCESS_MODULES:
            return
    check_fork()


os.register_at_fork(before=_before_fork, after_in_parent=native.LOCK.release, after_in_child=_in_child)


def find_sockets(item: Any, depth: int) -> Iterator[int]:
    """The descriptors of the sockets that `item` is, or holds within `depth` attributes."""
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
            yield from find_sockets(value, depth - 1)


def sever(items: Iterable[object], depth: int = 1) -> None:
    """Put a dead socket in the place of each of theirs, so that inherited greenlets fail on it."""
    descriptors = {descriptor for item in items for descriptor in find_sockets(item, depth)}
    if descriptors:
        dead, peer = _socket.socketpair()
        peer.close()
        dead.setblocking(False)
        for descriptor in descriptors:
            os.dup2(dead.fileno(), descriptor, inheritable=False)
        dead.close()


def shut_down(client: object, depth: int = 1) -> None:
    """End the sockets that `client` is or holds, so that whoever waits on one wakes with an error."""
    for descriptor in find_sockets(client, depth):
        with contextlib.suppress(OSError), contextlib.closing(_socket.socket(fileno=os.dup(descriptor))) as copy:
            copy.shutdown(_socket.SHUT_RDWR)


def sever_worker(worker: greenlet) -> None:
    """A connect in progress has returned no client yet, so its socket is found in its frames."""
    if worker.gr_frame is not None:
        sever(value for frame, _ in walk_stack(worker.gr_frame) for value in frame.f_locals.values())
