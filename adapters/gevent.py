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

    def wake(self, waiter: Any) -> None:
        self._loop.run_callback(waiter.switch, None)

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
