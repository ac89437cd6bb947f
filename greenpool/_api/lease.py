"""`with pool.lease()` blocks, and `pool.current()`."""

from __future__ import annotations

from sys import _getframe
from types import FrameType, TracebackType
from typing import Any, Generic, TypeVar

from greenlet import getcurrent

from greenpool._api.holds import Hold, find_hold
from greenpool._core.local import PoolCore
from greenpool._core.queue import Asleep
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool._runtime.sites import Indirect, Site, can_suspend, locate
from greenpool._runtime.state import GreenletState, current_state

T_co = TypeVar("T_co", covariant=True)


class Lease(Generic[T_co]):
    """The context manager that `Pool.lease()` returns. Use each one once."""

    # `Pool.lease` sets the first three. A constructor would cost a lease a tenth more.
    __slots__ = ("core", "timeout", "hold", "site", "__weakref__")  # noqa: RUF023

    core: PoolCore
    timeout: float | None
    hold: Hold | None
    site: Site | None  # while it is open

    def __enter__(self, caller: FrameType | None = None) -> T_co:
        if self.hold is not None:
            raise RuntimeError("this lease has been used; call pool.lease() for each block")
        if not UNFORKED[0]:
            check_fork()
        client: T_co
        self.site = site = locate(caller or _getframe(1))
        state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
        local = self.core.by_hub.get(state.hub)
        while True:
            queue = (local or self.core.local(state)).queue
            hold = find_hold(state, queue) if state.checkouts else None
            # While a block is suspended, `current()`'s caller would work in its transaction, or beside its thread.
            if hold and (hold.blocks or (not can_suspend(site) and self.is_usable(hold))) and (slot := hold.slot):
                self.hold = hold
                hold.blocks.append(self)
                client = slot.client
                return client
            self.hold = hold = Hold()
            hold.blocks, hold.scopes = [self], None
            try:
                client = queue.acquire(hold, state, self.timeout)
            except Asleep:
                local = None
            except BaseException:
                self.site = None
                hold.blocks.clear()
                raise
            else:
                return client

    @staticmethod
    def is_usable(hold: Hold) -> bool:
        """Whether `current()` can go on with its connection."""
        return True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        hold = self.hold
        assert hold is not None
        if kind is not None or (type(self.site) is Indirect and has_moved(hold)):
            hold.interrupted = True
        self.site = None
        hold.remove_block(self)
        if not (hold.blocks or hold.scopes):
            # The collector may be what closes a generator, and it must do no I/O.
            hold.queue.release(hold, kind is not GeneratorExit)


def has_moved(hold: Hold) -> bool:
    """Whether another greenlet has taken a block over. What was thrown into that one went uncounted."""
    return hold.queue.hub.thread is not None and hold.owner.greenlet() is not getcurrent()


def current(core: PoolCore, kind: type[Lease[object]], timeout: float | None = None) -> Any:
    """The calling greenlet's client."""
    if not UNFORKED[0]:
        check_fork()
    state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
    local = core.by_hub.get(state.hub)
    hold = find_hold(state, local.queue) if local is not None and state.checkouts else None
    if hold is not None and (slot := hold.slot) is not None and (hold.blocks or kind.is_usable(hold)):
        if hold.scopes and hold.scopes[0] is not None:
            hold.keep_for(state)
        return slot.client
    if state.scope is None:
        state.watch_end()
    while True:
        hold = Hold()
        hold.blocks, hold.scopes = [], None
        hold.keep_for(state)
        try:
            return (local or core.local(state)).queue.acquire(hold, state, timeout)
        except Asleep:
            local = None


def release_current(core: PoolCore) -> None:
    """Give back what `current()` took in the caller's scope."""
    check_fork()
    state = current_state()
    local = core.by_hub.get(state.hub)
    for hold in list(state.checkouts) if local is not None else ():
        if isinstance(hold, Hold) and hold.queue.parent is local and hold.scopes and hold.scopes[0] is state.scope:
            hold.let_go(interrupted=False, inline=True)
