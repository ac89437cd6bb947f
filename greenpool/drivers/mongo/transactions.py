"""Ends on the server the transactions that nobody is left to end."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Protocol

from greenpool.multiplex import LOCK, SocketCheckout
from greenpool.runtime import GreenletState, HubContext, all_hubs, log, monotonic
from greenpool.settings import UNLIMITED

GRACE = 0.5  # for somebody else to take over a transaction whose greenlets have ended
KILLS = 2  # an interrupted write can reach the server after the first, and open the transaction again
MOST_FAILURES = 5


class ServerSession(Protocol):
    @property
    def session_id(self) -> object: ...

    def mark_dirty(self) -> None: ...


class Server(Protocol):
    transactions: Transactions

    def kill_sessions(self, ids: list[object]) -> None: ...


class Transaction:
    """A transaction that may be open on a server."""

    def __init__(
        self,
        server_session: ServerSession,
        server: Server,
        pinned: SocketCheckout | None,
        maker: GreenletState,
        starter: GreenletState,
    ) -> None:
        self.server_session, self.server = server_session, server
        self.pinned = pinned  # its connection, behind a load balancer
        self.maker = maker  # of its session
        self.starter = self.user = starter
        self.orphaned_at = self.kill_at = UNLIMITED
        self.abandoned = ""  # why it is
        self.kills = self.failures = 0
        server.transactions.add(self)

    def is_open(self) -> bool:
        return self in self.server.transactions.open

    def settle(self) -> None:
        self.server.transactions.open.pop(self, None)

    def note_user(self, user: GreenletState) -> None:
        self.user, self.orphaned_at = user, UNLIMITED
        attached = user.attached = user.attached or {}
        if self not in (lately := attached.get(Transaction, ())):
            attached[Transaction] = (*filter(Transaction.is_open, lately), self)
            user.watch_end()

    def is_left_to(self, last: GreenletState) -> bool:
        """Whether `last` has had a part in it, and all others that have are gone."""
        parties = (self.maker, self.starter, self.user)
        return last in parties and all(each is last or each.has_ended() for each in parties)

    def abandon(self, why: str) -> None:
        """Only sets flags, so a finalizer may call it."""
        if not self.abandoned:
            self.server_session.mark_dirty()
            self.kill_at, self.abandoned = 0, why
            for hub in all_hubs():  # its own may be a thread's whose hub never runs again
                hub.watched[self.server.transactions] = None


def has_open_transaction(owner: GreenletState) -> bool:
    """Whether one that the greenlet has worked in is still open."""
    return any(map(Transaction.is_open, (owner.attached or {}).get(Transaction, ())))


class Transactions:
    """One key's open transactions in one hub."""

    def __init__(self, hub: HubContext, name: str) -> None:
        self._hub, self._name = hub, name
        self.open: dict[Transaction, None] = {}
        self.closing = False

    def add(self, transaction: Transaction) -> None:
        with LOCK:
            self._hub.watch(self)
            self.open[transaction] = None

    def tick(self, now: float) -> bool:
        due: defaultdict[Server, list[Transaction]] = defaultdict(list)
        for transaction in list(self.open):
            if transaction.user.failed and transaction.is_left_to(transaction.user):
                transaction.orphaned_at = min(transaction.orphaned_at, now)
                if now - transaction.orphaned_at >= GRACE:
                    transaction.abandon("its last user was killed or raised, and the greenlets that began it are gone")
            if transaction.kill_at <= now:
                transaction.kill_at = UNLIMITED
                if (pinned := transaction.pinned) and pinned.slot and pinned.client.pinned_txn:
                    pinned.queue.revoke(pinned)
                due[transaction.server].append(transaction)
        for server, transactions in due.items():
            self._hub.or_current().spawn(partial(self._kill, server, transactions))
        return bool(self.open)

    def _kill(self, server: Server, transactions: list[Transaction]) -> None:
        """On the server only: after `abort_transaction()`, a holder's next write would commit alone."""
        failure: str | None = "an interruption"
        try:
            for transaction in transactions:
                if not transaction.kills and not transaction.failures:
                    log.warning("%s: ending a transaction, because %s", self._name, transaction.abandoned)
            server.kill_sessions([transaction.server_session.session_id for transaction in transactions])
            failure = None
        except Exception as error:
            failure = type(error).__name__
        finally:
            for transaction in transactions:
                transaction.kills += failure is None
                transaction.failures += failure is not None
                if self.closing or transaction.kills >= KILLS or transaction.failures >= MOST_FAILURES:
                    transaction.settle()
                else:
                    transaction.kill_at = monotonic() + GRACE
        if any(transaction.failures >= MOST_FAILURES for transaction in transactions):
            log.warning("%s: abandoned transactions are left to the server's limit: %s", self._name, failure)
