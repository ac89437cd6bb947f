"""The eventlet runtime."""

from collections.abc import Callable
from typing import Any

from eventlet import hubs, patcher
from greenlet import getcurrent, greenlet
from zope.interface import implementer

from greenpool.interfaces import IRuntime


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


@implementer(IRuntime)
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

    def wake(self, waiter: Any, urgent: bool = False) -> None:
        hubs.get_hub().schedule_call_global(0, waiter.resume)

    def spawn(self, work: Callable[[], object]) -> None:
        hub = hubs.get_hub()
        hub.schedule_call_global(0, greenlet(work, parent=hub.greenlet).switch)

    def interrupt(self, worker: greenlet, error: BaseException) -> None:
        hubs.get_hub().schedule_call_global(0, lambda: worker.dead or worker.throw(error))

    def failed(self, ended: greenlet) -> bool:
        return False  # a green thread raises its exception on into the hub, where the tracer sees it

    def after_fork(self) -> None:
        # eventlet leaves parent and child with one epoll set, in which each would cancel the other's waits.
        hub = hubs.get_hub()
        if hasattr(getattr(hub, "poll", None), "close"):
            hub.poll.close()
            hub.poll = type(hub.poll)()
            for descriptor in {*hub.listeners[hub.READ], *hub.listeners[hub.WRITE]}:
                hub.register(descriptor, new=True)
