"""One connection in one greenlet's hands, and the rule for who may share it."""

from __future__ import annotations

import math
import weakref
from typing import Protocol

from greenlet import getcurrent

from greenpool._core.queue import ConnectionQueue
from greenpool._core.slots import Checkout
from greenpool._runtime import sites
from greenpool._runtime.sites import Site
from greenpool._runtime.state import GreenletState, OpenScope


class Block(Protocol):
    @property
    def site(self) -> Site | None:
        """None while the block is being entered or left."""


class WeakBlock(weakref.ref[Block]):
    """A block that no plain `with` statement bounds. It may be dropped, and never left."""

    __slots__ = ()

    @property
    def site(self) -> Site | None:
        block = self()
        return None if block is None else block.site


def _behind(block: Block) -> Block | None:
    return block() if isinstance(block, WeakBlock) else block


class Hold(Checkout):
    """The checkout behind `lease()` and `current()`. It ends when the last of its users has."""

    __slots__ = ("blocks", "opener", "scopes", "site")

    is_lease = True
    queue: ConnectionQueue
    blocks: list[Block]  # the open ones, outermost first
    scopes: list[OpenScope | None] | None  # those that `current()` has it for, if any; None in it is the greenlet
    site: Site | None  # of the generator's scope that it was taken in; only `current()` sets it
    opener: int | None  # the id of the block that has begun a transaction; only transactional pools set it

    def first_block(self) -> Block | None:
        return next(map(_behind, self.blocks), None)

    def remove_block(self, block: Block) -> None:
        """Harmless a second time."""
        if self.blocks and self.blocks[-1] is block:
            del self.blocks[-1]
            return
        for each in self.blocks[:]:
            if _behind(each) is block or each is block:
                self.blocks.remove(each)

    def lose_block(self, block: Block) -> None:
        """It will never be left properly. Whoever had it may have kept its client, or left work half done."""
        self.broken = True
        if len(self.blocks) <= 1:
            self.queue.release(self, inline=False)
        self.remove_block(block)

    def let_go(self, interrupted: bool, inline: bool) -> None:
        """`current()` has it no more. Blocks that are still open keep the connection."""
        if interrupted and self.scopes:
            self.interrupted = True
        self.scopes = self.site = None
        if not self.blocks:
            self.queue.take_back(self, inline)

    def scope_ended(self, scope: OpenScope, interrupted: bool, inline: bool) -> None:
        if self.blocks and self.owner.greenlet() is getcurrent():
            self.lose_those_cut_short()
        if self.scopes and self.scopes != [scope]:
            if scope in self.scopes:
                self.interrupted |= interrupted and scope is self.scopes[0]
                self.scopes.remove(scope)
        else:
            self.let_go(interrupted, inline)

    def owner_ended(self, interrupted: bool) -> None:
        for block in self.blocks[:]:
            if not isinstance(block, WeakBlock):
                self.broken = True
                self.remove_block(block)
        self.let_go(interrupted, inline=False)

    def lose_those_cut_short(self) -> None:
        for block in self.blocks[:]:
            if sites.is_cut_short(block.site):
                self.lose_block(block)


def find_hold(state: GreenletState, queue: ConnectionQueue, stop_at_intrusion: bool = False) -> Hold | None:
    """That of the innermost block which the caller runs inside, or else the one that `current()` has.

    `stop_at_intrusion` keeps a signal handler or finalizer from finding those of the code that it has cut into.
    """
    found, within = None, sites.intrusion_depth() if stop_at_intrusion else math.inf
    for hold in [*state.checkouts]:
        if type(hold) is Hold and hold.queue is queue and hold.slot is not None:
            depth: float | None = None
            # The outermost block is in charge of the connection, so it is the one that must be running.
            for block in hold.blocks[:1]:
                if (depth := sites.depth(block.site)) is None:
                    hold.lose_those_cut_short()
            if hold.scopes and not hold.blocks and not hold.broken:
                depth = math.inf if hold.site is None else sites.depth(hold.site)
            if depth is not None and depth <= within:
                found, within = hold, depth
    return found


def running_scopes(state: GreenletState) -> list[OpenScope | None]:
    """Those that a connection which `current()` returns now must outlast. None stands for the greenlet."""
    running: list[OpenScope | None] = []
    for scope in reversed(state.scopes):
        if not sites.can_suspend(scope.site):
            running = running or [scope]
        elif sites.depth(scope.site) is not None:
            # A generator that is resumed inside a later scope goes on after that has ended.
            return [scope, *running]
    # A pytest fixture's scope is suspended while the test runs.
    return running or [next((scope for scope in reversed(state.scopes) if scope.covers_greenlet), None)]
