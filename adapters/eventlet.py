"""The eventlet runtime."""

from collections.abc import Callable
from traceback import walk_stack
from typing import Any

from eventlet import hubs, patcher, queue
from eventlet.greenthread import GreenThread
from eventlet.hubs.timer import Timer
from eventlet.semaphore import Semaphore
from greenlet import getcurrent, greenlet
from zope.interface import implementer

from greenpool.interfaces import IExpiringWaits, IRuntime


class _Waiter:
    __slots__ = ("parked", "woken")

    def __init__(self) -> None:
        self.parked: greenlet | None = None
        self.woken = False

    def resume(self) -> None:
        # It may have been thrown out of its wait since, and be waiting for something else by now.
        self.woken = True
        if self.parked is not None:
            self.parked.switch()


@implementer(IRuntime, IExpiringWaits)
class EventletRuntime:
    cooperative = True

    @staticmethod
    def is_patched() -> bool:
        return bool(patcher.is_monkey_patched("socket"))

    def waiter(self) -> Any:
        return _Waiter()

    def park(self, waiter: Any, timeout: float | None, background: bool) -> None:
        if waiter.woken:
            return
        hub = hubs.get_hub()
        timer = None if timeout is None else hub.schedule_call_global(timeout, waiter.resume)
        try:
            waiter.parked = getcurrent()
            hub.switch()
        finally:
            waiter.parked = None
            if timer is not None:
                timer.cancel()

    def wake(self, waiter: Any) -> None:
        hubs.get_hub().schedule_call_global(0, waiter.resume)

    def spawn(self, work: Callable[[], object]) -> None:
        hub = hubs.get_hub()
        hub.schedule_call_global(0, greenlet(work, parent=hub.greenlet).switch)

    def interrupt(self, worker: greenlet, error: BaseException) -> None:
        hubs.get_hub().schedule_call_global(0, lambda: worker.dead or worker.throw(error))

    def failed(self, ended: greenlet) -> bool:
        # The tracer sees other exceptions, which go on into the hub, but a kill looks like a return.
        return isinstance(ended, GreenThread) and bool(ended._exit_event.has_exception())

    def is_expired_wait(self, origin: greenlet) -> bool:
        frame = origin.gr_frame
        if frame is None or frame.f_code is not Timer.__call__.__code__:
            return False
        thrown = next(iter(frame.f_locals["args"]), None)
        if thrown is queue.Empty or thrown is queue.Full:
            return True
        # Locks, and so events and conditions, wait in a semaphore, inside a silent timeout of its own.
        waits = (each for each, _ in walk_stack(None) if each.f_code is Semaphore.acquire.__code__)
        is_silent = getattr(thrown, "exception", None) is False
        return is_silent and any(each.f_locals["timeout"] is getattr(thrown, "seconds", None) for each in waits)

    def after_fork(self) -> None:
        # eventlet leaves parent and child with one epoll set, in which each would cancel the other's waits.
        hub = hubs.get_hub()
        if hasattr(getattr(hub, "poll", None), "close"):
            hub.poll.close()
            hub.poll = type(hub.poll)()
            for descriptor in {*hub.listeners[hub.READ], *hub.listeners[hub.WRITE]}:
                hub.register(descriptor, new=True)
