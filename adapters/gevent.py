"""The gevent runtime."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gevent import Greenlet, get_hub, monkey, spawn_raw
from gevent.hub import Waiter
from greenlet import greenlet
from zope.interface import implementer

from greenpool.interfaces import IRuntime


@implementer(IRuntime)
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

    def wake(self, waiter: Any) -> None:
        self._loop.run_callback(waiter.switch, None)

    def spawn(self, work: Callable[[], object]) -> None:
        spawn_raw(work)

    def interrupt(self, worker: greenlet, error: BaseException) -> None:
        self._loop.run_callback(lambda: worker.dead or worker.throw(error))

    def failed(self, ended: greenlet) -> bool:
        return isinstance(ended, Greenlet) and not ended.successful()

    def after_fork(self) -> None:
        self._loop.reinit()
