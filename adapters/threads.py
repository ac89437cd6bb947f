"""The runtime of an unpatched process, whose threads share each pool."""

from collections.abc import Callable
from typing import Any

from greenlet import greenlet
from zope.interface import implementer

from greenpool.interfaces import IRuntime
from greenpool.runtime import thread


@implementer(IRuntime)
class ThreadRuntime:
    cooperative = False

    @staticmethod
    def is_patched() -> bool:
        return False

    def waiter(self) -> Any:
        lock = thread.allocate_lock()
        lock.acquire()
        return lock

    def park(self, waiter: Any, timeout: float | None, background: bool) -> None:
        waiter.acquire(timeout=-1 if timeout is None else timeout)

    def wake(self, waiter: Any) -> None:
        if waiter.locked():
            waiter.release()

    def spawn(self, work: Callable[[], object]) -> None:
        # Unlike threading.Thread.start, this does not wait for the thread, and takes no lock.
        thread.start_new_thread(work, ())

    def interrupt(self, worker: greenlet, error: BaseException) -> None:
        """A thread cannot be interrupted."""

    def failed(self, ended: greenlet) -> bool:
        return True  # there is no telling

    def after_fork(self) -> None:
        """There is no hub."""
