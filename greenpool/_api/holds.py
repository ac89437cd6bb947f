"""One connection in one greenlet's hands, and the rule for who may share it."""

from __future__ import annotations

import math
import weakref
from types import FrameType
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
    """The checkout behind `lease()` and `current()`. It ends when the last of its users has.

    A plain `with` block of a greenlet that holds nothing else is its own hold, which spares it two objects.
    """

    __slots__ = ("guests", "is_block", "opener", "scope_site", "scopes", "site")

    is_lease = True
    queue: ConnectionQueue
    is_block: bool  # it is itself an open block, and then the outermost
    site: Site | None  # as a `Block`'s
    guests: list[Block] | None  # the other open blocks, outermost first
    scopes: list[OpenScope | None] | None  # those that `current()` has it for, if any; None in it is the greenlet
    scope_site: Site | None  # of the generator's scope that it was taken in; only `current()` sets it
    opener: int | None  # the id of the block that has begun a transaction; only transactional pools set it

    def blocks(self) -> list[Block]:
        """The open ones, outermost first."""
        return [self, *(self.guests or ())] if self.is_block else [*(self.guests or ())]

    def count_blocks(self) -> int:
        return self.is_block + len(self.guests) if self.guests else self.is_block

    def first_block(self) -> Block | None:
        return next(map(_behind, self.blocks()), None)

    def add_block(self, block: Block, site: Site) -> None:
        guest = block if type(site) is tuple else WeakBlock(block, self.lose_block)
        if self.guests is None:
            self.guests = [guest]
        else:
            self.guests.append(guest)

    def remove_block(self, block: Block) -> None:
        """Harmless a second time."""
        if block is self:
            self.is_block = False
        elif self.guests and self.guests[-1] is block:
            del self.guests[-1]
        elif self.guests:
            for each in self.guests[:]:
                if _behind(each) is block or each is block:
                    self.guests.remove(each)

    def lose_block(self, block: Block) -> None:
        """It will never be left properly. Whoever had it may have kept its client, or left work half done."""
        self.broken = True
        if self.count_blocks() <= 1:
            self.queue.release(self, inline=False)
        self.remove_block(block)

    def let_go(self, interrupted: bool, inline: bool) -> None:
        """`current()` has it no more. Blocks that are still open keep the connection."""
        if interrupted and self.scopes:
            self.interrupted = True
        self.scopes = self.scope_site = None
        if not (self.is_block or self.guests):
            self.queue.take_back(self, inline)

    def scope_ended(self, scope: OpenScope, interrupted: bool, inline: bool) -> None:
        if (self.is_block or self.guests) and self.owner.greenlet() is getcurrent():
            self.lose_those_cut_short()
        if self.scopes and self.scopes != [scope]:
            if scope in self.scopes:
                self.interrupted |= interrupted and scope is self.scopes[0]
                self.scopes.remove(scope)
        else:
            self.let_go(interrupted, inline)

    def owner_ended(self, interrupted: bool) -> None:
        for block in self.blocks():
            if not isinstance(block, WeakBlock):
                self.broken = True
                self.remove_block(block)
        self.let_go(interrupted, inline=False)

    def lose_those_cut_short(self) -> None:
        for block in self.blocks():
            if sites.is_cut_short(block.site):
                self.lose_block(block)


def new_hold(scopes: list[OpenScope | None] | None) -> Hold:
    """One that is no block itself."""
    hold = Hold()
    hold.is_block, hold.guests, hold.scopes = False, None, scopes
    return hold


def find_hold(
    state: GreenletState, queue: ConnectionQueue, caller: FrameType | None = None, stop_at_intrusion: bool = False
) -> Hold | None:
    """That of the innermost block which the caller runs inside, or else the one that `current()` has.

    `stop_at_intrusion` keeps a signal handler or finalizer from finding those of the code that it has cut into.
    """
    found, within = None, math.inf
    for hold in [*state.checkouts]:
        if isinstance(hold, Hold) and hold.queue is queue and hold.slot is not None:
            depth: float | None = None
            # The outermost block is in charge of the connection, so it is the one that must be running.
            first = hold if hold.is_block else hold.guests[0] if hold.guests else None
            if first is not None and (depth := sites.depth(first.site, caller)) is None:
                hold.lose_those_cut_short()
            if hold.scopes and not (hold.guests or hold.broken):
                depth = math.inf if hold.scope_site is None else sites.depth(hold.scope_site, caller)
            if depth is not None and depth <= within:
                found, within = hold, depth
    return None if stop_at_intrusion and found and within and sites.is_intruding(caller, within) else found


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
