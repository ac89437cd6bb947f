"""Leases whose `with` blocks are transactions."""

from __future__ import annotations

from typing import TypeVar, cast

from greenpool._api.factories import TransactionalHooks
from greenpool._api.holds import Hold
from greenpool._api.lease import Lease
from greenpool._runtime.forks import check_fork
from greenpool.errors import PoolError
from greenpool.interfaces import ITransactional

T_co = TypeVar("T_co", covariant=True)


class TransactionLease(Lease[T_co]):
    """A lease of an `ITransactional` driver. The outermost open block commits or rolls back."""

    __slots__ = ()

    has_steps = True

    def begin(self, hold: Hold, client: object) -> object:
        if len(hold.blocks) == 1:
            hold.opener = None
            # What was thrown at an earlier holder of the connection is not this one's concern.
            self._begin(hold, client, hold.scopes is not None and hold.queue.was_interrupted(hold))
        return client

    @staticmethod
    def is_usable(hold: Hold) -> bool:
        is_lost = cast(TransactionalHooks, hold.queue.hooks).is_lost
        if is_lost is None or hold.slot is None or not is_lost(hold.slot.client):
            return hold.slot is not None
        _discard(hold)
        return False

    def end(self, hold: Hold, kind: type[BaseException] | None, error: BaseException | None) -> None:
        check_fork()
        if kind is GeneratorExit:
            # Perhaps the collector is closing its generator, and that must do no I/O. The reset rolls back.
            if len(hold.blocks) == 1 and not hold.scopes:
                hold.opener, hold.interrupted = None, True
        elif hold.slot is None or hold.broken:
            if error is None:
                raise _lost_error(hold)
        elif hold.opener != id(self) and not self._inherit(hold, hold.slot.client):
            _note(hold, error)
        elif error is None:
            _commit(hold)
        else:
            _roll_back(hold, error)
        self.drop_transaction(hold)

    def drop_transaction(self, hold: Hold) -> None:
        if getattr(hold, "opener", None) == id(self):
            hold.opener, hold.broken = None, True

    def _begin(self, hold: Hold, client: object, interrupted: bool) -> bool:
        """Put this block in charge of the transaction, unless the holder's own is."""
        try:
            if not _driver(hold).begin(client, interrupted):
                return False
        except BaseException as error:
            _roll_back(hold, error)
            raise
        hold.opener = id(self)
        return True

    def _inherit(self, hold: Hold, client: object) -> bool:
        """A generator's block may outlive the one that it began in, and then ends what it has done since."""
        return hold.opener is None and hold.first_block() is self and self._begin(hold, client, False)


def _driver(hold: Hold) -> ITransactional:
    hooks: TransactionalHooks = hold.queue.hooks  # type: ignore[assignment]
    return hooks.driver


def _discard(hold: Hold) -> None:
    hold.broken = True
    hold.queue.release(hold)


def _note(hold: Hold, error: BaseException | None) -> None:
    if error is not None and (not isinstance(error, Exception) or hold.owner.was_interrupted_by(error, hold.throws)):
        hold.interrupted = True


def _lost_error(hold: Hold) -> Exception:
    if hold.queue.closed:
        return hold.queue.closed_error()
    return PoolError(
        f"{hold.queue.name}: nothing was committed, because a block that shared its transaction was rolled back"
    )


def _commit(hold: Hold) -> None:
    slot, hold.opener = hold.slot, None
    if slot is None:
        raise _lost_error(hold)
    try:
        interrupted = hold.queue.was_interrupted(hold)
        if _driver(hold).commit(slot.client, interrupted) is True and interrupted:
            hold.queue.vouch_for(hold)
    except BaseException as error:
        _roll_back(hold, error)
        raise


def _roll_back(hold: Hold, error: BaseException) -> None:
    slot, throws, hold.opener = hold.slot, hold.owner.throws, None
    if slot is None:
        return
    try:
        hold.broken = True
        _note(hold, error)
        fit = _driver(hold).rollback(slot.client, hold.queue.was_interrupted(hold)) is not False
        # Blocks that are still open have lost half of their work, and must not commit the rest.
        hold.broken = not fit or len(hold.blocks) > 1
    except Exception as failure:
        if hold.owner.was_interrupted_by(failure, throws):
            raise
