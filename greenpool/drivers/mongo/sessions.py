"""Sessions that know their process, and keep a record of their open transaction."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, cast

from pymongo.client_session import SessionOptions  # type: ignore[attr-defined]
from pymongo.errors import PyMongoError
from pymongo.read_preferences import _ServerMode
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.pool import Connection

from greenpool.drivers.mongo import seam
from greenpool.drivers.mongo.transactions import Server, Transaction
from greenpool.errors import PoolClosed
from greenpool.multiplex import SocketCheckout
from greenpool.runtime import GreenletState, current_state, process_id

NO_SUCH_TRANSACTION = 251

_IMPLICIT = SessionOptions(causal_consistency=False)


def start(client: seam.Client, implicit: bool, options: dict[str, Any]) -> ClientSession:
    if implicit:
        session = ClientSession(client, seam.EmptyServerSession(), _IMPLICIT, True)
    else:
        session = Session(client, seam.EmptyServerSession(), SessionOptions(**options), False)
        session.maker = current_state()
    session._greenpool_pid = process_id()  # type: ignore[attr-defined]  # noqa: SLF001
    return session


def is_inherited(session: ClientSession | None) -> bool:
    pid = getattr(session, "_greenpool_pid", None)  # a plain client's has none, and PyMongo refuses it later
    return pid is not None and pid != process_id()


class Session(ClientSession):
    """An explicit session."""

    maker: GreenletState
    _starter: GreenletState
    _watched: Transaction | None = None

    if not TYPE_CHECKING:

        def start_transaction(self, *args, **kwargs):
            context = super().start_transaction(*args, **kwargs)
            self._starter = current_state()
            if self._watched is not None:
                # The last one's commit failed. The server ends it when this one begins.
                self._watched.starter = self._starter
            return context

    def note_user(self, user: GreenletState) -> None:
        if self._watched is not None:
            self._watched.note_user(user)

    def _renew(self) -> None:
        """New work gets a new server session, out of reach of the kill that is meant for the old."""
        if self._watched is not None and self._watched.abandoned and self._server_session is not None:
            self._server_session, self._watched = seam.EmptyServerSession(), None

    def _start_retryable_write(self) -> None:
        self._renew()
        super()._start_retryable_write()

    def _apply_to(  # type: ignore[override]
        self, command: MutableMapping[str, object], is_retryable: bool, read_preference: _ServerMode, conn: Connection
    ) -> None:
        if not self.in_transaction:
            self._renew()
        super()._apply_to(command, is_retryable, read_preference, conn)
        if self.in_transaction:
            user = current_state()
            if self._watched is None:
                held = (each for each in list(user.checkouts) if isinstance(each, SocketCheckout))
                pinned = next((each for each in held if each.client is conn), None) if conn.pinned_txn else None
                server = cast(Server, conn.pool_ref())
                self._watched = Transaction(self._server_session, server, pinned, self.maker, self._starter)
            self.note_user(user)

    def _finish_transaction_with_retry(self, command_name: str) -> dict[str, object]:
        aborting = command_name == "abortTransaction"
        if aborting and is_inherited(self):
            return {}
        try:
            reply = super()._finish_transaction_with_retry(command_name)
        except PoolClosed:
            self._abandon("its pool was closed")
            if aborting:
                return {}  # this error would hide the one that led to the abort
            raise
        except PyMongoError as error:
            if getattr(error, "code", None) == NO_SUCH_TRANSACTION:
                self._settle()
            elif aborting:
                self._abandon("its abort failed")
            # A commit that failed may be tried again, until the session ends.
            raise
        except BaseException:
            self._abandon(f"its {'abort' if aborting else 'commit'} was interrupted")
            raise
        self._settle()
        return reply

    def _settle(self) -> None:
        if self._watched is not None and not self._watched.abandoned:
            self._watched.settle()
            self._watched = None

    def _abandon(self, why: str) -> None:
        if self._watched is not None:
            self._watched.abandon(why)

    def _end_session(self, lock: bool) -> None:
        try:
            if self._server_session is not None and self.in_transaction:
                self.abort_transaction()
        finally:
            self._abandon("its session was ended after a failed commit")
            super()._end_session(lock)

    def __del__(self) -> None:
        self._abandon("its session was dropped")
