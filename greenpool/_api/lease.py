"""`with pool.lease()` blocks, and `pool.current()`."""

from __future__ import annotations

from sys import _getframe
from types import TracebackType
from typing import Any, Generic, TypeVar

from greenlet import getcurrent

from greenpool._api.holds import Hold, WeakBlock, find_hold, running_scopes
from greenpool._core.local import PoolCore
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool._runtime.sites import Site, can_suspend, depth, locate
from greenpool._runtime.state import GreenletState, current_state

T_co = TypeVar("T_co", covariant=True)


class Lease(Generic[T_co]):
    """The context manager that `Pool.lease()` returns. Use each one once."""

    # `Pool.lease` sets the first four. A constructor would cost a lease a tenth more.
    __slots__ = ("pool", "core", "timeout", "hold", "site", "__weakref__")  # noqa: RUF023

    pool: object  # which may have no other reference
    core: PoolCore
    timeout: float | None
    hold: Hold | None
    site: Site | None  # while its body runs

    def __enter__(self) -> T_co:
        if self.hold is not None:
            raise RuntimeError("this lease has been used; call pool.lease() for each block")
        if not UNFORKED[0]:
            check_fork()
        self.site, site = None, locate(_getframe(1))
        state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
        try:
            hold = self._joinable(state, site) if state.checkouts else None
            if hold is not None and (slot := hold.slot) is not None:
                self.hold = hold
                hold.blocks.append(self if type(site) is tuple else WeakBlock(self, hold.lose_block))
                client: T_co = slot.client
            else:
                self.hold = hold = Hold()
                hold.blocks, hold.scopes = [self if type(site) is tuple else WeakBlock(self, hold.lose_block)], None
                client = self.core.acquire(hold, state, self.timeout)
            if self.has_steps:
                client = self.begin(hold, client)
        except BaseException:
            self._leave_early()
            raise
        self.site = site
        return client

    def _joinable(self, state: GreenletState, site: Site) -> Hold | None:
        if (local := self.core.by_hub.get(state.hub)) is None:
            return None
        # The second search is the slower, and seldom needed.
        hold = find_hold(state, local.queue) and find_hold(state, local.queue, stop_at_intrusion=True)
        if hold is None:
            return None
        # While a block is suspended, `current()`'s caller would work in its transaction, or beside its thread.
        return hold if hold.blocks or (not can_suspend(site) and self.is_usable(hold)) else None

    def _leave_early(self) -> None:
        """Whatever it had come to when an exception cut in."""
        hold, self.site = self.hold, None
        if hold is not None and hasattr(hold, "since"):
            self.drop_transaction(hold)
            hold.remove_block(self)
            if hold.broken or not (hold.blocks or hold.scopes):
                hold.queue.release(hold, inline=False)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        hold, site, self.site = self.hold, self.site, None
        assert hold is not None
        try:
            if type(site) is not tuple and hold.queue.has_moved(hold):
                hold.interrupted = True
            if self.has_steps:
                self.end(hold, kind, error)
            elif kind is not None:
                hold.interrupted = True
            hold.remove_block(self)
            if (hold.broken and self.has_steps) or not (hold.blocks or hold.scopes):
                # The collector may be what closes a generator, and it must do no I/O.
                hold.queue.release(hold, kind is not GeneratorExit)
        except BaseException:
            hold.interrupted |= kind is not None and not self.has_steps
            self._leave_early()
            raise

    # What other kinds of lease fill in.

    has_steps = False

    def begin(self, hold: Hold, client: Any) -> Any:
        """Returns what the block is given."""

    def end(self, hold: Hold, kind: type[BaseException] | None, error: BaseException | None) -> None:
        """The block has ended, and still has its connection."""

    def drop_transaction(self, hold: Hold) -> None:
        """If this block has begun a transaction and not ended it, have the connection closed."""

    @staticmethod
    def is_usable(hold: Hold) -> bool:
        """Whether `current()` can go on with its connection."""
        return True


def current(core: PoolCore, kind: type[Lease[object]], timeout: float | None = None) -> Any:
    """The calling greenlet's client."""
    if not UNFORKED[0]:
        check_fork()
    state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
    local = core.by_hub.get(state.hub)
    hold = find_hold(state, local.queue) if local is not None and state.checkouts else None
    if hold is not None and (slot := hold.slot) is not None and (hold.blocks or kind.is_usable(hold)):
        if hold.scopes and hold.scopes[0] is not None and state.scopes != hold.scopes:
            hold.scopes += [scope for scope in running_scopes(state) if scope and scope not in hold.scopes]
        return slot.client
    hold = Hold()
    hold.blocks, hold.scopes = [], running_scopes(state)
    own = hold.scopes[0]
    if own is None:
        state.watch_end()
    # What a generator takes in its own scope is not for those who run while it is suspended.
    hold.site = own.site if own and can_suspend(own.site) and depth(own.site) is not None else None
    return core.acquire(hold, state, timeout)


def release_current(core: PoolCore) -> None:
    """Give back what `current()` took in the caller's scope."""
    check_fork()
    state = current_state()
    local = core.by_hub.get(state.hub)
    scope = running_scopes(state)[0]
    for hold in list(state.checkouts) if local is not None else ():
        if isinstance(hold, Hold) and hold.queue.parent is local and hold.scopes and hold.scopes[0] is scope:
            hold.let_go(interrupted=False, inline=True)
