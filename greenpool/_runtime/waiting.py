"""Waiting that survives interruptions, for work outside a queue. Patched conditions do not."""

from collections.abc import Callable

from greenpool._runtime.forks import INHERITED
from greenpool._runtime.hub import HubContext
from greenpool._runtime.native import LOCK, is_locked, monotonic
from greenpool.errors import PoolClosed, PoolError
from greenpool.settings import UNLIMITED


class ChangeNotifier:
    """Wakes everybody who waits for a change."""

    def __init__(self, hub: HubContext) -> None:
        self.changes = 0
        self._hub = hub
        self._waiters: dict[object, None] = {}

    def notify_all(self) -> None:
        with LOCK:
            self.changes += 1
            for waiter in list(self._waiters):
                self._hub.wake(waiter)

    def wait(self, seen: int, timeout: float) -> None:
        """Block until there have been more than `seen` changes, or for `timeout`."""
        _refuse_under_lock()
        runtime = self._hub.runtime
        waiter = runtime.waiter()
        try:
            with LOCK:
                self._waiters[waiter] = None
                changed = self.changes != seen
            if not changed:
                runtime.park(waiter, timeout, False)
        finally:
            self._waiters.pop(waiter, None)
        if self._hub.forked:
            raise PoolClosed(INHERITED)


class BackgroundCall:
    """Runs `work` in the background, so that interrupting those who wait for it cannot leave it half done."""

    def __init__(self, hub: HubContext, work: Callable[[], object]) -> None:
        self.done = False
        self.error: Exception | None = None
        self._finished = ChangeNotifier(hub)
        hub.spawn(lambda: self._run(work))

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.error = error
        finally:
            self.done = True
            self._finished.notify_all()

    def wait(self, timeout: float = UNLIMITED) -> bool:
        """Whether the work ended in time. Raises what it raised."""
        deadline = monotonic() + timeout
        while not self.done and (left := deadline - monotonic()) > 0:
            self._finished.wait(0, min(left, 0.5))
        if self.error is not None:
            raise self.error
        return self.done


def poll(hub: HubContext, condition: Callable[[], bool], deadline: float) -> bool:
    """Wait for a rare condition, such as a finished drain, that is not worth a check on every release."""
    delay = 0.0005
    while not condition():
        left = deadline - monotonic()
        if left <= 0 or hub.forked:
            return False
        _refuse_under_lock()
        hub.pause(min(delay, left))
        delay = min(delay * 2, 0.02)
    return True


def _refuse_under_lock() -> None:
    if is_locked():
        raise PoolError("a signal handler or finalizer that has interrupted greenpool cannot wait for its workers")


def copy_exception(error: BaseException) -> BaseException:
    """One exception object raised in many greenlets would collect all their tracebacks."""
    try:
        other = type(error).__new__(type(error), *error.args)
    except TypeError:
        return error
    other.args = error.args
    for name, value in vars(error).items():
        vars(other)[name] = value.copy() if isinstance(value, dict | list | set) else value
    if isinstance(other, OSError) and isinstance(error, OSError) and error.filename is not None:
        other.filename = error.filename
    other.__cause__ = error.__cause__
    return other.with_traceback(error.__traceback__)
