"""The gevent runtime."""

from collections.abc import Callable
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
        self._hub = get_hub()
        self._loop: Any = self._hub.loop

    @staticmethod
    def is_patched() -> bool:
        return bool(monkey.is_module_patched("socket"))

    def waiter(self) -> Any:
        return Waiter(self._hub)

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
