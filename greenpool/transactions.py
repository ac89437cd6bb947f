"""Leases whose `with` blocks are transactions."""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import Any, TypeVar

from greenpool.errors import PoolError
from greenpool.lease import Lease
from greenpool.native import LOCK

T_co = TypeVar("T_co", covariant=True)


class TransactionLease(Lease[T_co]):
    """A lease of an `ITransactional` driver. The block that opens a transaction commits it or rolls it back.

    With generators, blocks can end in any order, so that need not be the last one to end.
    """

    __slots__ = ("joined", "opener")

    lane: Any
    # These two are kept by the lease that has the connection, for all the blocks that share it.
    opener: int | None  # that block's id, since a reference could be a cycle
    joined: dict[int, FrameType] | None  # the other open blocks, and the frames that they are in

    def __enter__(self) -> T_co:
        client = Lease.__enter__(self)
        lease: Any = self.shared
        if lease is None:
            lease = self
            self.opener = self.joined = None
            if self.from_current:
                return client
        try:
            if not lease._open(self, client, lease.interrupted or lease.throws != lease.holder.throws):
                lease.joined = lease.joined or {}
                lease.joined[id(self)] = _frame_of_block(sys._getframe(1))
        except BaseException:
            self._leave(lease)
            raise
        return client

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lease: Any = self.shared or self
        if lease.joined:
            lease.joined.pop(id(self), None)
        if kind is GeneratorExit:
            return self._abandon(lease)
        try:
            if lease.slot is None or lease.broken:
                if error is None:
                    raise lease._lost_error()
            elif lease.opener != id(self) and not lease._open(self, lease.slot.client, False):
                lease._note(error)
            elif error is None:
                lease._commit()
            else:
                lease._roll_back(error)
        finally:
            self._leave(lease)

    def _leave(self, lease: TransactionLease[Any]) -> None:
        if lease.opener == id(self):  # a signal handler has cut this block short, or the connection is gone
            lease.opener, lease.broken = None, True
        Lease.__exit__(self, None, None, None)

    def _open(self, block: Lease[Any], client: Any, interrupted: bool) -> bool:
        """Put `block` in charge of the transaction, unless something else is."""
        if self.opener is not None:
            return False
        try:
            if not self.lane.source.driver.begin(client, interrupted):
                return False
        except BaseException as error:
            self._roll_back(error)
            raise
        self.opener = id(block)
        return True

    def _note(self, error: BaseException | None) -> None:
        if error is None:
            return
        if not isinstance(error, Exception) or self.holder.was_interrupted_by(error, self.throws):
            self.interrupted = True

    def _lost_error(self) -> Any:
        if self.lane.closed:
            return self.lane.closed_error()
        return PoolError(
            f"{self.lane.branch.name}: nothing was committed, because the block outlived its scope, "
            "or the block that opened its transaction was rolled back"
        )

    def _commit(self) -> None:
        self.opener = None
        if self.joined:
            # A generator that ends inside a running block must not commit the first half of that block's work.
            running = {frame for frame, _ in walk_stack(sys._getframe())}
            self.opener = next((block for block, frame in list(self.joined.items()) if frame in running), None)
            if self.opener is not None:
                return
        slot = self.slot
        if slot is None:
            raise self._lost_error()
        try:
            self.lane.source.driver.commit(slot.client, self.interrupted or self.throws != self.holder.throws)
        except BaseException as error:
            self._roll_back(error)
            raise

    def _roll_back(self, error: BaseException) -> None:
        slot, throws, self.opener = self.slot, self.holder.throws, None
        if slot is None:
            return
        try:
            self.broken = True
            self._note(error)
            fit = self.lane.source.driver.rollback(slot.client, self.interrupted) is not False
            # Blocks that are still open have lost half of their work, and must not commit the rest.
            self.broken = not fit or bool(self.joined)
        except Exception as failure:
            if self.holder.was_interrupted_by(failure, throws):
                raise
        finally:
            # At once, even if `current()` has it too: a later block must not commit this one's work.
            if self.broken:
                self.lane.release(self)

    def _abandon(self, lease: TransactionLease[Any]) -> None:
        """This block's generator is being closed, perhaps by the collector, which must do no I/O."""
        slot, lane = lease.slot, lease.lane
        if lease.blocks == 1 or slot is None:
            return Lease.__exit__(self, GeneratorExit, None, None)  # the reset rolls back
        if lease.opener == id(self):
            lease.opener = None
            if lease.joined or not lane.source.driver.abandon(slot.client):
                lease.broken = True
                if LOCK._is_owned():  # type: ignore[attr-defined]
                    lane.home.later(partial(lane.release, lease))
                else:
                    lane.release(lease)
        lease.blocks -= 1  # it stopped at a `yield`, so it has cut no reply short


def _frame_of_block(frame: FrameType) -> FrameType:
    """The frame that runs the block's body: `ExitStack` and `@contextmanager` enter it on their caller's behalf."""
    helpers = vars(contextlib)
    while frame.f_back is not None and (frame.f_globals is helpers or frame.f_back.f_globals is helpers):
        frame = frame.f_back
    return frame
