"""Change streams and tailing cursors never end by themselves, so closing their client or pool must end them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pymongo import CursorType
from pymongo.errors import ConnectionFailure, InvalidOperation
from pymongo.synchronous.command_cursor import CommandCursor
from pymongo.synchronous.mongo_client import MongoClient

from greenpool.drivers.mongo.errors import MongoPoolClosed
from greenpool.multiplex import SharedPool
from greenpool.runtime import current_state

Document = TypeVar("Document", bound=Mapping[str, Any])


class TailingClient(MongoClient[Document]):
    """Stamps each such cursor with how often the client had been closed when it was opened."""

    _greenpool_pool: SharedPool[object]
    _closings = 0

    def _end_tails(self) -> None:
        # Not by closing them: a change stream would resume. As in PyMongo, their next `getMore` raises.
        self._closings += 1

    if not TYPE_CHECKING:  # their parameters differ between releases

        def _retryable_read(self, *args, **kwargs):
            closings = self._closings
            outcome = super()._retryable_read(*args, **kwargs)
            if isinstance(outcome, CommandCursor) and outcome._post_batch_resume_token is not None:
                outcome._greenpool_closings = closings
            return outcome

        def _run_operation(self, operation, method, address=None):
            cursor = getattr(method, "__self__", None)
            if operation.name != "getMore":
                if operation.flags & CursorType.TAILABLE:
                    cursor._greenpool_closings = self._closings
            elif hasattr(cursor, "_greenpool_closings"):
                return self._follow(cursor, operation, method, address)
            return super()._run_operation(operation, method, address)

        def _follow(self, cursor, *arguments):
            readers, reader = self._greenpool_pool.local().tail_readers, current_state()
            try:
                readers[reader] = None
                self._raise_if_ended(cursor._greenpool_closings)
                return super()._run_operation(*arguments)
            except ConnectionFailure:
                self._raise_if_ended(cursor._greenpool_closings)
                raise
            finally:
                readers.pop(reader, None)

    def _raise_if_ended(self, closings: int) -> None:
        if self._greenpool_pool.closed:
            raise MongoPoolClosed(f"{self._greenpool_pool.name} is closed")
        if closings != self._closings:
            raise InvalidOperation("Cannot use a change stream or tailing cursor after its MongoClient's close")
