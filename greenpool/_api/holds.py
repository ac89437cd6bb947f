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
    def site(self) -> Site | None: ...


class _Outliving(weakref.ref[Block]):
    """An open block whose scope or greenlet has ended. Perhaps nobody will ever leave it."""

    __slots__ = ()

    @property
    def site(self) -> Site | None:
        block = self()
        return None if block is None else block.site


def _behind(block: Block) -> Block | None:
    return block() if isinstance(block, _Outliving) else block


class Hold(Checkout):
    """The checkout behind `lease()` and `current()`. It ends when the last of its users has."""

    __slots__ = ("blocks", "opener", "scopes")

    is_lease = True
    queue: ConnectionQueue
    blocks: list[Block]  # the open ones, outermost first
    scopes: list[OpenScope | None] | None  # those that `current()` has it for, if any; None in it is the greenlet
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

    def keep_for(self, state: GreenletState) -> None:
        """`current()` returns it, so it must last as long as the caller's scope."""
        if self.scopes is None:
            self.scopes = []
        for scope in reversed(state.scopes):
            if scope not in self.scopes:
                self.scopes.append(scope)
            # A generator's scope may end while its consumer, who is the caller, goes on with the connection.
            if not sites.can_suspend(scope.site) or sites.depth(scope.site) is not None:
                break
        if not self.scopes:
            self.scopes.append(None)

    def let_go(self, interrupted: bool, inline: bool) -> None:
        """`current()` has it no more. Blocks that are still open keep the connection."""
        if interrupted and self.scopes:
            self.interrupted = True
        self.scopes = None
        if not self.blocks:
            self.queue.take_back(self, inline)

    def scope_ended(self, scope: OpenScope, interrupted: bool, inline: bool) -> None:
        if scope is self.scope:
            self._loosen_blocks()
        if self.scopes and self.scopes != [scope]:
            if scope in self.scopes:
                self.interrupted |= interrupted and scope is self.scope
                self.scopes.remove(scope)
        else:
            self.let_go(interrupted, inline)

    def owner_ended(self, interrupted: bool) -> None:
        self._loosen_blocks()
        self.let_go(interrupted, inline=False)

    def _loosen_blocks(self) -> None:
        """From now on a block keeps the connection until it is left or collected."""
        can_tell = self.owner.has_ended() or self.owner.greenlet() is getcurrent()
        for index, block in reversed(list(enumerate(self.blocks))):
            if isinstance(block, _Outliving):
                continue
            site = block.site
            if can_tell and isinstance(site, FrameType | None) and sites.depth(site) is None:
                self.broken = True  # a signal handler cut its end short
                self.remove_block(block)
            else:
                outliving = _Outliving(block, self._lose_block)
                if self.blocks[index : index + 1] == [block]:  # another thread may have left it meanwhile
                    self.blocks[index] = outliving

    def _lose_block(self, block: _Outliving) -> None:
        if block in self.blocks:
            self.broken = True  # whoever dropped the block may have kept its client
            self.remove_block(block)
            if not (self.blocks or self.scopes):
                self.queue.release(self, inline=False)


def find_hold(state: GreenletState, queue: ConnectionQueue) -> Hold | None:
    """That of the innermost block which the caller runs inside, or else the one that `current()` has."""
    found, nearest = None, math.inf
    for hold in [*state.checkouts]:
        if type(hold) is Hold and hold.queue is queue and hold.slot is not None:
            if hold.blocks:
                # The outermost block is in charge of the connection, so it is the one that must be running.
                for block in hold.blocks[:1]:
                    depth = sites.depth(block.site)
                    if depth is not None and depth <= nearest:
                        found, nearest = hold, depth
            elif hold.scopes and nearest == math.inf:
                found = hold
    return found
