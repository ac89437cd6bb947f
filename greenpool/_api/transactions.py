"""Leases whose `with` blocks are transactions."""

from __future__ import annotations

from collections.abc import Callable

from greenpool._api.holds import Block, Hold
from greenpool._api.interfaces import ITransactional
from greenpool._api.lease import Steps
from greenpool._runtime.forks import UNFORKED, check_fork
from greenpool.errors import PoolError


class Transactions(Steps):
    """Those of an `ITransactional` driver. The outermost open block commits or rolls back."""

    def __init__(self, driver: ITransactional) -> None:
        self._driver = driver
        self._is_lost: Callable[[object], bool] | None = getattr(driver, "is_lost", None)

    def begin(self, block: Block, hold: Hold, client: object) -> object:
        if hold.count_blocks() == 1:
            hold.opener = None
            # What was thrown at an earlier holder of the connection is not this one's concern.
            self._begin(block, hold, client, hold.scopes is not None and hold.queue.was_interrupted(hold))
        return client

    def is_usable(self, hold: Hold) -> bool:
        if self._is_lost is None or hold.slot is None or not self._is_lost(hold.slot.client):
            return hold.slot is not None
        hold.broken = True
        hold.queue.release(hold)
        return False

    def end(self, block: Block, hold: Hold, kind: type[BaseException] | None, error: BaseException | None) -> None:
        if not UNFORKED[0]:
            check_fork()
        if kind is GeneratorExit:
            # Perhaps the collector is closing its generator, and that must do no I/O. The reset rolls back.
            if hold.count_blocks() == 1 and not hold.scopes:
                hold.opener, hold.interrupted = None, True
        elif hold.slot is None or hold.broken:
            if error is None:
                raise _lost_error(hold)
        elif hold.opener != id(block) and not self._inherit(block, hold, hold.slot.client):
            _note(hold, error)
        elif error is None:
            return self._commit(hold)
        else:
            self._roll_back(hold, error)
        self.drop_transaction(block, hold)

    def drop_transaction(self, block: Block, hold: Hold) -> None:
        if getattr(hold, "opener", None) == id(block):
            hold.opener, hold.broken = None, True

    def _begin(self, block: Block, hold: Hold, client: object, interrupted: bool) -> bool:
        """Put this block in charge of the transaction, unless the holder's own is."""
        try:
            if not self._driver.begin(client, interrupted):
                return False
        except BaseException as error:
            self._roll_back(hold, error)
            raise
        hold.opener = id(block)
        return True

    def _inherit(self, block: Block, hold: Hold, client: object) -> bool:
        """A generator's block may outlive the one that it began in, and then ends what it has done since."""
        return hold.opener is None and hold.first_block() is block and self._begin(block, hold, client, False)

    def _commit(self, hold: Hold) -> None:
        slot, hold.opener = hold.slot, None
        if slot is None:
            raise _lost_error(hold)
        try:
            interrupted = hold.queue.was_interrupted(hold)
            if self._driver.commit(slot.client, interrupted) is True and interrupted:
                hold.queue.vouch_for(hold)
        except BaseException as error:
            self._roll_back(hold, error)
            raise

    def _roll_back(self, hold: Hold, error: BaseException) -> None:
        slot, throws, hold.opener = hold.slot, hold.owner.throws, None
        if slot is None:
            return
        try:
            hold.broken = True
            _note(hold, error)
            fit = self._driver.rollback(slot.client, hold.queue.was_interrupted(hold)) is not False
            # Blocks that are still open have lost half of their work, and must not commit the rest.
            hold.broken = not fit or hold.count_blocks() > 1
        except Exception as failure:
            if hold.owner.was_interrupted_by(failure, throws):
                raise


def _note(hold: Hold, error: BaseException | None) -> None:
    if error is not None and (not isinstance(error, Exception) or hold.owner.was_interrupted_by(error, hold.throws)):
        hold.interrupted = True


def _lost_error(hold: Hold) -> Exception:
    if hold.queue.closed:
        return hold.queue.closed_error()
    return PoolError(
        f"{hold.queue.name}: nothing was committed, because a block that shared its transaction was rolled back"
    )
