"""`with pool.lease()` blocks, and `pool.current()`."""

from __future__ import annotations

from sys import _getframe
from types import FrameType, TracebackType
from typing import Any, Generic, Literal, TypeVar

from greenlet import getcurrent

from greenpool._api.holds import Block, Hold, find_hold, new_hold, running_scopes
from greenpool._core.local import PoolCore
from greenpool._core.queue import Asleep
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool._runtime.sites import Indirect, Site, can_suspend, depth, plain_site
from greenpool._runtime.state import GreenletState, current_state

T_co = TypeVar("T_co", covariant=True)


class Steps:
    """What a kind of pool does as its blocks begin and end. A pool of plain clients has none."""

    def begin(self, block: Lease[object], hold: Hold, client: object) -> Any:
        """Returns what the block is given."""

    def end(self, block: Block, hold: Hold, kind: type[BaseException] | None, error: BaseException | None) -> None:
        """The block has ended, and still has its connection."""

    def drop_transaction(self, block: Block, hold: Hold) -> None:
        """If this block has begun a transaction and not ended it, have the connection closed."""

    def is_usable(self, hold: Hold) -> bool:
        """Whether `current()` can go on with its connection."""
        return True


class Lease(Hold, Generic[T_co]):
    """The context manager that `Pool.lease()` returns. Use each one once."""

    # `Pool.lease` sets these. A constructor would cost a lease a tenth more.
    __slots__ = ("__weakref__", "core", "hold", "pool", "steps", "timeout")

    pool: object  # which may have no other reference
    core: PoolCore
    steps: Steps | None
    timeout: float | None
    hold: Hold | Literal[False] | None  # None until it is entered, and False if it is its own

    def __enter__(self) -> T_co:
        if self.hold is not None:
            raise RuntimeError("this lease has been used; call pool.lease() for each block")
        if not UNFORKED[0]:
            check_fork()
        site = plain_site(_getframe(1))
        state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
        client: T_co
        try:
            if site is None or state.checkouts:
                site = site or Indirect(_getframe(1))
                client = self._join_or_acquire(state, site, _getframe(1))
            else:
                self.hold = False
                self.is_block = True
                self.guests = self.scopes = None
                while True:  # `PoolCore.acquire`, less the call
                    try:
                        local = self.core.by_hub.get(state.hub) or self.core.local(state)
                        client = local.queue.acquire(self, state, self.timeout)
                        break
                    except Asleep:
                        continue
            if self.steps is not None:
                client = self.steps.begin(self, self.hold or self, client)
        except BaseException:
            self._leave_early()
            raise
        self.site = site
        return client

    def _join_or_acquire(self, state: GreenletState, site: Site, caller: FrameType) -> Any:
        """Either way as a guest, since its greenlet keeps the hold and must not keep a block that may be dropped."""
        local = self.core.by_hub.get(state.hub)
        hold = None if local is None else find_hold(state, local.queue, caller, stop_at_intrusion=True)
        if hold is not None and self._may_join(hold, site) and (slot := hold.slot) is not None:
            self.hold = hold
            hold.add_block(self, site)
            return slot.client
        self.hold = hold = new_hold(None)
        hold.add_block(self, site)
        return self.core.acquire(hold, state, self.timeout)

    def _may_join(self, hold: Hold, site: Site) -> bool:
        if hold.is_block or hold.guests:
            return True
        # While a block is suspended, `current()`'s caller would work in its transaction, or beside its thread.
        return not can_suspend(site) and (self.steps is None or self.steps.is_usable(hold))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self.hold is False and kind is None and self.steps is None and not self.guests:
                # All that `_leave` would come to.
                self.site = None
                self.is_block = False
                self.queue.release(self)
            else:
                self._leave(self.hold or self, kind, error)
        except BaseException:
            if kind is not None and self.steps is None:
                (self.hold or self).interrupted = True
            self._leave_early()
            raise

    def _leave(self, hold: Hold, kind: type[BaseException] | None, error: BaseException | None) -> None:
        site, steps, self.site = self.site, self.steps, None
        if type(site) is not tuple and hold.queue.has_moved(hold):
            hold.interrupted = True
        if steps is not None:
            steps.end(self, hold, kind, error)
        elif kind is not None:
            hold.interrupted = True
        hold.remove_block(self)
        if (hold.broken and steps is not None) or not (hold.is_block or hold.guests or hold.scopes):
            # The collector may be what closes a generator, and it must do no I/O.
            hold.queue.release(hold, kind is not GeneratorExit)

    def _leave_early(self) -> None:
        """Whatever it had come to when an exception cut in."""
        hold, self.site = self.hold or self, None
        if hasattr(hold, "since"):
            if self.steps is not None:
                self.steps.drop_transaction(self, hold)
            hold.remove_block(self)
            if hold.broken or not (hold.is_block or hold.guests or hold.scopes):
                hold.queue.release(hold, inline=False)


def current(core: PoolCore, steps: Steps | None, timeout: float | None = None) -> Any:
    """The calling greenlet's client."""
    if not UNFORKED[0]:
        check_fork()
    state: GreenletState = getattr(getcurrent(), "_greenpool_state", None) or current_state()
    local = core.by_hub.get(state.hub)
    hold = find_hold(state, local.queue) if local is not None and state.checkouts else None
    slot = None if hold is None else hold.slot
    if hold is not None and slot is not None and (steps is None or hold.count_blocks() or steps.is_usable(hold)):
        if hold.scopes and hold.scopes[0] is not None and state.scopes != hold.scopes:
            hold.scopes += [scope for scope in running_scopes(state) if scope and scope not in hold.scopes]
        return slot.client
    scopes = running_scopes(state)
    hold, own = new_hold(scopes), scopes[0]
    if own is None:
        state.watch_end()
    # What a generator takes in its own scope is not for those who run while it is suspended.
    hold.scope_site = own.site if own and can_suspend(own.site) and depth(own.site) is not None else None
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
