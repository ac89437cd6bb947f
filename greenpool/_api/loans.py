"""`pool.checkout()`: a connection with no block, no scope and no sharing, for a framework's own pool."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from greenlet import getcurrent

from greenpool._core.local import PoolCore
from greenpool._core.queue import ConnectionQueue
from greenpool._core.slots import Checkout
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool._runtime.native import LOCK
from greenpool._runtime.state import GreenletState, current_state

T_co = TypeVar("T_co", covariant=True)


class _Lent(Checkout):
    __slots__ = ("loan", "on_abandon")

    queue: ConnectionQueue
    loan: object  # a weak reference, whose callback takes the connection back
    on_abandon: Callable[[], object] | None

    def owner_ended(self, interrupted: bool) -> None:
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon is not None:
            self.queue.hub.or_current().spawn(partial(self._adopt, on_abandon))

    def _adopt(self, on_abandon: Callable[[], object]) -> None:
        """In a worker, which takes it over so that throws into the clean-up are counted too."""
        self.interrupted = self.queue.was_interrupted(self)
        self.queue.transfer(self, current_state())
        on_abandon()

    def lose_loan(self, _: object) -> None:
        self.interrupted, self.on_abandon, self.loan = True, None, None
        self.queue.release(self, inline=False)


class Loan(Generic[T_co]):
    """A connection that is the holder's until `release()`, or until this object is collected."""

    __slots__ = ("__weakref__", "_lent", "client")

    client: T_co

    def __init__(self, core: PoolCore, timeout: float | None, on_abandon: Callable[[], object] | None) -> None:
        if not UNFORKED[0]:
            check_fork()
        state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
        if on_abandon is not None and not state.scopes:
            state.watch_end()
        self._lent = lent = _Lent()
        lent.on_abandon = None
        try:
            self.client = core.acquire(lent, state, timeout)
            lent.loan, lent.on_abandon = weakref.ref(self, lent.lose_loan), on_abandon
        except BaseException:
            if hasattr(lent, "since"):  # a signal handler may have raised with the connection in hand
                lent.queue.release(lent, inline=False)
            raise

    @property
    def interrupted(self) -> bool:
        """Whether a timeout or kill may have left a reply unread. In another greenlet than its own, it may."""
        lent = self._lent
        return lent.queue.was_interrupted(lent) or lent.queue.has_moved(lent)

    @property
    def is_held(self) -> bool:
        """False once it is released, closed with its pool, or left behind in the parent of a fork."""
        check_fork()
        return self._lent.slot is not None

    def vouch(self) -> None:
        """Say that no reply is unread, whatever has hit the greenlet, so that `release()` keeps the connection."""
        lent = self._lent
        lent.queue.transfer(lent, current_state())
        lent.queue.vouch_for(lent)

    def release(self, broken: bool = False, stale: bool = False) -> None:
        """Give it back, from any greenlet or thread. Harmless a second time.

        A `broken` connection is closed as it is. A `stale` one is closed too, but counts as no failure.
        """
        lent = self._lent
        if broken:
            lent.broken = True
        elif stale:
            with LOCK:
                if lent.slot is not None:
                    lent.queue.expire(lent.slot)
        if lent.queue.has_moved(lent):
            lent.interrupted = True
        lent.on_abandon = None
        lent.queue.release(lent)
        lent.loan = None
