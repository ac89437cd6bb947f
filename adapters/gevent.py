"""The gevent runtime."""

from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from typing import Any

from gevent import Greenlet, Timeout, get_hub, monkey, queue, reinit, spawn_raw, with_timeout
from gevent.hub import Waiter
from greenlet import GreenletExit, greenlet
from zope.interface import implementer

from greenpool.interfaces import IDescriptorWaits, IExpiringWaits, IRuntime

_EXPIRATION = vars(Timeout)["_on_expiration"].__code__


@implementer(IRuntime, IExpiringWaits, IDescriptorWaits)
class GeventRuntime:
    cooperative = True

    def __init__(self) -> None:
        hub = get_hub()
        self._loop: Any = hub.loop
        self.waiter = partial(Waiter, hub)
        # Only the default loop, libev in C, can put an event at the head of those that it is dispatching.
        self._express: Any = self._loop.idle() if type(self._loop).__module__ == "gevent.libev.corecext" else None
        self._express_is_free = self._express is not None

    @staticmethod
    def is_patched() -> bool:
        return bool(monkey.is_module_patched("socket"))

    def park(self, waiter: Any, timeout: float | None, background: bool) -> None:
        if timeout is None:
            waiter.get()
            return
        with self._loop.timer(timeout, ref=not background) as timer:
            timer.start(waiter.switch, None, update=True)
            waiter.get()

    def wait_for(self, descriptor: int, events: int, timeout: float | None) -> int:
        waiter: Waiter[int] = self.waiter()
        watcher = self._loop.io(descriptor, events)
        timer = None if timeout is None else self._loop.timer(timeout)
        try:
            # An error on the descriptor counts as ready, so that the caller meets it.
            watcher.start(lambda ready: waiter.switch(ready & events or events), pass_events=True)
            if timer is not None:
                timer.priority = -1  # so that what is ready at the timeout is not missed
                timer.start(waiter.switch, 0, update=True)
            return waiter.get()
        finally:
            watcher.stop()
            watcher.close()
            if timer is not None:
                timer.close()

    def wake(self, waiter: Any, urgent: bool = False) -> None:
        # Callbacks wait for the end of the turn's events. Connections would then be used in waves, whose
        # allocations keep the collector busy. One at a time, so that a chain of them cannot starve the loop.
        if urgent and self._express_is_free and self._loop.pendingcnt and not self._express.pending:
            self._express.feed(0, self._resume, waiter)
        else:
            self._loop.run_callback(waiter.switch, None)

    def _resume(self, waiter: Any) -> None:
        try:
            self._express_is_free = False
            waiter.switch(None)
        finally:
            self._express_is_free = True

    def spawn(self, work: Callable[[], object]) -> None:
        spawn_raw(work)

    def interrupt(self, worker: greenlet, error: BaseException) -> None:
        self._loop.run_callback(lambda: worker.dead or worker.throw(error))

    def failed(self, ended: greenlet) -> bool:
        return isinstance(ended, Greenlet) and (not ended.successful() or isinstance(ended.value, GreenletExit))

    def is_expired_wait(self, origin: greenlet) -> bool:
        frame = origin.gr_frame
        if frame is None or frame.f_code is not _EXPIRATION:
            return False
        # gevent marks the timeouts that it makes for itself, but also those of sockets and of `with_timeout`.
        timeout = frame.f_locals["self"]
        if not timeout._one_shot or timeout.exception not in (None, queue.Empty, queue.Full):
            return False
        callers = (each for each, _ in walk_stack(None) if each.f_code is with_timeout.__code__)
        return not any(each.f_locals.get("timeout") is timeout for each in callers)

    def after_fork(self) -> None:
        reinit()  # the loop, and the thread pool that looks up names
