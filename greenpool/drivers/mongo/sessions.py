"""Sessions whose transactions are ended on the server when nobody is left to end them."""

from __future__ import annotations

import copy
from collections import defaultdict
from functools import partial
from os import getpid
from typing import TYPE_CHECKING, Any

import pymongo
from pymongo.errors import PyMongoError
from pymongo.server_api import ServerApi
from pymongo.synchronous.client_session import ClientSession

from greenpool.drivers.mongo import seam
from greenpool.errors import PoolClosed, PoolError
from greenpool.multiplex import LOCK, SocketCheckout
from greenpool.runtime import GreenletState, HubContext, all_hubs, current_state, log, monotonic
from greenpool.settings import UNLIMITED

if TYPE_CHECKING:
    from greenpool.drivers.mongo.server_pool import ServerPool

GRACE = 0.5  # for somebody else to take over a transaction whose greenlets have ended
KILLS = 2  # an interrupted write can reach the server after the first, and open the transaction again
MOST_FAILURES = 5
NO_SUCH_TRANSACTION = 251


class Transaction:
    """A transaction that may be open on a server."""

    def __init__(self, server_session: Any, connection: Any, starter: GreenletState) -> None:
        self.server_session = server_session
        self.pool: ServerPool = connection.pool_ref()
        self.pinned: SocketCheckout | None = None
        if connection.pinned_txn:  # behind a load balancer
            lent = (slot.checkout for slot in list(self.pool.queue.slots) if slot.client is connection)
            self.pinned = next((each for each in lent if isinstance(each, SocketCheckout)), None)
        self.starter = self.user = starter
        self.orphaned_at = UNLIMITED
        self.kill_at = UNLIMITED
        self.abandoned = False
        self.kills = self.failures = 0

    def is_open(self) -> bool:
        return self in self.pool.local.transactions.open

    def abandon(self) -> None:
        """Only sets flags, so a finalizer may call it."""
        if not self.abandoned:
            self.server_session.mark_dirty()
            self.kill_at, self.abandoned = 0, True
            for hub in all_hubs():  # its own may be a thread's whose hub never runs again
                hub.watched[self.pool.local.transactions] = None


def has_open_transaction(owner: GreenletState) -> bool:
    """Whether one that the greenlet has worked in is still open."""
    return any(map(Transaction.is_open, (owner.attached or {}).get(Transaction, ())))


class Transactions:
    """One local's open transactions."""

    def __init__(self, hub: HubContext) -> None:
        self._hub = hub
        self.open: dict[Transaction, None] = {}
        self.closing = False

    def add(self, transaction: Transaction) -> None:
        with LOCK:
            self._hub.watch(self)
            self.open[transaction] = None

    def tick(self, now: float) -> bool:
        due: defaultdict[ServerPool, list[Transaction]] = defaultdict(list)
        for transaction in list(self.open):
            if transaction.starter.has_ended() and transaction.user.has_ended():
                transaction.orphaned_at = min(transaction.orphaned_at, now)
                if now - transaction.orphaned_at >= GRACE:
                    transaction.abandon()
            if transaction.kill_at <= now:
                transaction.kill_at = UNLIMITED
                if (pinned := transaction.pinned) and pinned.slot and pinned.slot.client.pinned_txn:
                    pinned.queue.revoke(pinned)
                due[transaction.pool].append(transaction)
        for pool, transactions in due.items():
            self._hub.or_current().spawn(partial(self._kill, pool, transactions))
        return bool(self.open)

    def _kill(self, pool: ServerPool, transactions: list[Transaction]) -> None:
        """On the server only: after `abort_transaction()`, a holder's next write would commit alone."""
        failure: str | None = "an interruption"
        try:
            # A connection of its own, because those of the pool may all be waiting for these very locks.
            connection = pool.open_connection()
            try:
                if (api := connection.opts.server_api) is not None:
                    # A strict API has no such command.
                    connection.opts = copy.copy(connection.opts)
                    connection.opts._PoolOptions__server_api = ServerApi(api.version)
                with pymongo.timeout(10):
                    connection.command("admin", {"killSessions": [t.server_session.session_id for t in transactions]})
                failure = None
            finally:
                connection.close_conn("idle")
        except Exception as error:
            failure = type(error).__name__
        finally:
            for transaction in transactions:
                transaction.kills += failure is None
                transaction.failures += failure is not None
                if self.closing or transaction.kills >= KILLS or transaction.failures >= MOST_FAILURES:
                    self.open.pop(transaction, None)
                else:
                    transaction.kill_at = monotonic() + GRACE
        if any(transaction.failures >= MOST_FAILURES for transaction in transactions):
            log.warning("%s: abandoned transactions are left to the server's limit: %s", pool.local.name, failure)


class Session(ClientSession):
    """An explicit session."""

    _greenpool_pid: int
    _starter: GreenletState
    _watched: Transaction | None = None

    def start_transaction(self, *args: Any, **kwargs: Any) -> Any:
        context = super().start_transaction(*args, **kwargs)
        self._starter = current_state()
        if self._watched is not None:
            # The last one's commit failed. The server ends it when this one begins.
            self._watched.starter = self._starter
        return context

    def _note_user(self, owner: GreenletState) -> None:
        if self._watched is not None:
            self._watched.user, self._watched.orphaned_at = owner, UNLIMITED
            attached = owner.attached = owner.attached or {}
            if self._watched not in (lately := attached.get(Transaction, ())):
                attached[Transaction] = (*filter(Transaction.is_open, lately), self._watched)

    def _renew(self) -> None:
        """New work gets a new server session, out of reach of the kill that is meant for the old."""
        if self._watched is not None and self._watched.abandoned and self._server_session is not None:
            self._server_session, self._watched = seam.EmptyServerSession(), None

    def _start_retryable_write(self) -> None:
        self._renew()
        super()._start_retryable_write()

    def _apply_to(self, command: Any, is_retryable: bool, read_preference: Any, conn: Any) -> None:
        if not self.in_transaction:
            self._renew()
        super()._apply_to(command, is_retryable, read_preference, conn)
        if self.in_transaction:
            if self._watched is None:
                self._watched = Transaction(self._server_session, conn, self._starter)
                self._watched.pool.local.transactions.add(self._watched)
            self._note_user(current_state())

    def _finish_transaction_with_retry(self, command_name: str) -> dict[str, Any]:
        aborting = command_name == "abortTransaction"
        if aborting and self._greenpool_pid != getpid():
            return {}
        try:
            reply = super()._finish_transaction_with_retry(command_name)
        except PyMongoError as error:
            if getattr(error, "code", None) == NO_SUCH_TRANSACTION:
                self._settle()
            elif isinstance(error, PoolError) or (aborting and error.timeout):
                self._abandon()
                if aborting and isinstance(error, PoolClosed):
                    return {}  # closing has ended it, and this error would hide the one that led to the abort
            # After any other error the caller may commit again, until the session ends.
            raise
        except BaseException:
            self._abandon()
            raise
        self._settle()
        return reply

    def _settle(self) -> None:
        watched = self._watched
        if watched is not None and not watched.abandoned:
            watched.pool.local.transactions.open.pop(watched, None)
            self._watched = None

    def _abandon(self) -> None:
        if self._watched is not None:
            self._watched.abandon()

    def _end_session(self, lock: bool) -> None:
        try:
            if self._server_session is not None and self.in_transaction:
                self.abort_transaction()
        finally:
            self._abandon()
            super()._end_session(lock)

    def __del__(self) -> None:
        self._abandon()
