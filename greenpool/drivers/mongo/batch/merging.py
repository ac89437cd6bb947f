"""A batch's life: callers gather, a sender gets a socket for them, and each is woken with its own outcome."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pymongo
from bson.codec_options import CodecOptions, DatetimeConversion
from greenlet import GreenletExit, getcurrent, greenlet
from pymongo.errors import AutoReconnect, NetworkTimeout, PyMongoError, ServerSelectionTimeoutError

from greenpool.drivers.mongo import reservation
from greenpool.drivers.mongo.batch import context
from greenpool.drivers.mongo.batch.traffic import Traffic
from greenpool.errors import PoolTimeout
from greenpool.runtime import TICK, GreenletState, copy_exception, current_state, monotonic
from greenpool.settings import UNLIMITED

T = TypeVar("T")

MOST_CALLS = 256
MOST_BYTES = 1 << 20
LARGEST_CALL = MOST_BYTES // 2

# Replies quote documents, and one strange value must not make a reply unreadable for everybody.
LENIENT: CodecOptions[Any] = CodecOptions(
    unicode_decode_error_handler="replace", datetime_conversion=DatetimeConversion.DATETIME_AUTO
)

ALONE: Any = object()
"""The outcome that tells a caller to go the ordinary way."""
_PENDING: Any = object()
_AGES = 1e6  # timers and PyMongo's log messages cannot take infinity
_NO_TIME = 1e-9  # to PyMongo, a timeout of 0 is no limit


class _Deserted(BaseException):
    """Thrown into a sender whose callers have all given up."""


class Call:
    """One caller's operation."""

    __slots__ = ("deadline", "outcome", "owner", "payload", "since", "waiter")

    payload: Any
    since: float
    waiter: Any

    def __init__(self, owner: GreenletState, deadline: float) -> None:
        self.owner = owner
        self.deadline = deadline
        self.outcome = _PENDING

    def go_alone(self, operation: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run PyMongo's own method, in the time that is left."""
        try:
            if self.deadline == UNLIMITED:
                return operation(*args, **kwargs)
            with _until(self.deadline):
                return operation(*args, **kwargs)
        finally:
            reservation.cancel(self.owner)


def new_call(collection: Any, comment: object) -> Call | None:
    """None if nobody else can run this caller's operation."""
    if comment is not None and not (type(comment) is str and comment):
        return None
    deadline = context.deadline_of(collection.database.client.options.timeout)
    return None if deadline is None else Call(current_state(), deadline)


def _until(deadline: float) -> contextlib.AbstractContextManager[Any]:
    return pymongo.timeout(None if deadline == UNLIMITED else max(deadline - monotonic(), _NO_TIME))


class Batch:
    """Calls that can be sent as one command.

    The rules:

    - It belongs to one hub, and nothing yields in the middle of a change to it.
    - No caller does its I/O, so interrupting a caller only withdraws that call.
    - It is open until its sender has a socket. Then it is sealed: nobody joins a command that has
      been sent, and a call that was withdrawn before is never sent.
    - Its calls all have a deadline, or none has: PyMongo retries and times the two kinds differently.
    """

    operation: str
    can_repeat: bool  # whether a call may go the ordinary way after it has been sent

    def __init__(self, traffic: Traffic, likeness: object, collection: Any) -> None:
        self.collection = collection
        self.calls: dict[Call, None] = {}  # those that wait for an outcome, oldest first
        self.hub = traffic.hub
        self._traffic = traffic
        self._likeness = likeness
        self._room = MOST_BYTES
        self._deliveries = traffic.deliveries
        self._sent = False
        self._spawned_at: float | None = None
        self._sender: greenlet | None = None

    # What reads and writes fill in.

    def selector(self) -> Any:
        """Chooses the servers that can take it."""
        raise NotImplementedError

    def prepare(self) -> bool:
        """Runs with a socket reserved. Returns False if it has used that socket, and must be called again."""
        return True

    def send(self, calls: list[Call]) -> None:
        """Send these calls and answer them. A `PyMongoError` that it raises goes to all that are left."""
        raise NotImplementedError

    def follow_up(self) -> None:
        """Runs when nobody waits any more."""

    # In the callers.

    @classmethod
    def merge(cls, traffic: Traffic, likeness: object, call: Call, size: int, collection: Any, *options: Any) -> Any:
        """Put `call` with others of its `likeness`, and wait. Returns its outcome, or raises its error."""
        if size > LARGEST_CALL:
            return ALONE
        likeness = (likeness, call.deadline == UNLIMITED)
        batch = traffic.open.get(likeness)
        if batch is None or size > batch._room or len(batch.calls) >= MOST_CALLS:
            batch = traffic.open[likeness] = cls(traffic, likeness, collection, *options)
            traffic.batches[batch] = None
        batch._room -= size
        try:
            batch._attend(call)
        except BaseException:
            batch._withdraw(call)
            reservation.cancel(call.owner)
            raise
        traffic.refuse_if_inherited()
        if isinstance(call.outcome, BaseException):
            raise copy_exception(call.outcome)
        return call.outcome

    def _attend(self, call: Call) -> None:
        runtime = self.hub.runtime
        call.since, call.waiter = monotonic(), runtime.waiter()
        self.calls[call] = None
        if self._spawned_at is None:
            if len(self.calls) == 1:
                self._traffic.pass_turn()
                self._let_answered_callers_run()
            if self._spawned_at is None:
                if len(self.calls) == 1 and not reservation.would_queue(self._traffic.pool, self.hub):
                    call.outcome = ALONE
                    self._withdraw(call)
                else:
                    self._spawn_sender()
        while call.outcome is _PENDING:
            if call.deadline == UNLIMITED:
                runtime.park(call.waiter, None, False)
            elif (left := call.deadline - monotonic()) > 0:
                runtime.park(call.waiter, min(left, _AGES), False)
            elif self._sent:
                raise NetworkTimeout(f"timed out waiting for the reply to a merged {self.operation}")
            else:
                # With no time left PyMongo sends nothing, and raises the error that fits what it lacks.
                call.outcome = ALONE
                self._withdraw(call)
            if call.outcome is _PENDING:
                call.waiter = runtime.waiter()

    def _let_answered_callers_run(self) -> None:
        """Those whose reply came in this turn are ready too, but behind us. Otherwise crowds would only split."""
        if self._deliveries != self._traffic.deliveries:
            self._deliveries = self._traffic.deliveries
            self._traffic.pass_turn()

    def _spawn_sender(self) -> None:
        self.hub.watch(self)
        self.hub.spawn(self._serve)
        self._spawned_at = monotonic()

    def _withdraw(self, call: Call) -> None:
        if call in self.calls:
            del self.calls[call]
            if not self.calls:
                self._end()
                if self._sender is not None and not self.hub.forked:
                    self.hub.runtime.interrupt(self._sender, _Deserted())

    # In the sender.

    def _serve(self) -> None:
        if self._sender is not None:
            return
        try:
            try:
                self._sender = getcurrent()
                if self._queue():
                    self._seal_and_send()
            finally:
                self.dismiss()
                reservation.cancel(current_state())
            if self._sent and not self.hub.forked:
                self.follow_up()
        except (_Deserted, GreenletExit):
            pass

    def _queue(self) -> bool:
        """Wait for a server and a socket. Returns whether there is a command to send."""
        client = self.collection.database.client
        try:
            self._let_answered_callers_run()
            while self.calls:
                select = partial(client._get_topology().select_server, self.selector(), self.operation)
                server = self._wait_for(select, client.options.server_selection_timeout)
                if server is not None:
                    queue = server.pool.queue
                    self._wait_for(partial(reservation.take, queue), queue.settings.acquire_timeout)
                if len(self.calls) == 1:
                    reservation.hand_over(next(iter(self.calls)).owner)
                    break
                if self.calls and self.prepare():
                    return True
        except Exception:
            # Nothing was sent. Each caller meets the cause for itself, and has PyMongo's retries for it.
            return False
        return False

    def _wait_for(self, wait: Callable[[float], T], limit: float) -> T | None:
        """Give each call `limit` seconds, counted from when it joined. One with a deadline leaves by itself."""
        began, timeout = monotonic(), limit
        while self.calls:
            if next(iter(self.calls)).deadline != UNLIMITED:
                timeout = limit = _AGES
            try:
                return wait(timeout)
            except (PoolTimeout, ServerSelectionTimeoutError) as error:
                now = monotonic()
                for call in list(self.calls):
                    timeout = max(call.since, began) + limit - now
                    if timeout > 0:
                        break
                    self.answer(call, error)
        return None

    def _seal_and_send(self) -> None:
        self._close()
        now = monotonic()
        for call in [call for call in self.calls if call.deadline <= now]:
            self.answer(call, ALONE)
        if self.calls:
            self._sent = True
            try:
                with self.deadline():
                    self.send(list(self.calls))
            except PyMongoError as error:
                self.answer_all(error)

    def deadline(self) -> contextlib.AbstractContextManager[Any]:
        """Lasts as long as the most patient caller."""
        return _until(max(call.deadline for call in self.calls))

    def answer(self, call: Call, outcome: object) -> None:
        if call in self.calls:
            self.hub.runtime.wake(call.waiter)
            call.outcome = outcome
            del self.calls[call]
            self._traffic.deliveries += 1

    def answer_all(self, outcome: object) -> None:
        for call in list(self.calls):
            self.answer(call, outcome)

    def dismiss(self) -> None:
        """Nothing more will be sent or heard. Tell whoever still waits."""
        self._close()
        if self.calls:
            unknown = AutoReconnect(f"a merged {self.operation} got no usable reply, and may have been carried out")
            self.answer_all(unknown if self._sent and not self.can_repeat else ALONE)
        self._end()

    def _close(self) -> None:
        if self._traffic.open.get(self._likeness) is self:
            del self._traffic.open[self._likeness]

    def _end(self) -> None:
        self._close()
        self._traffic.batches.pop(self, None)
        self.hub.watched.pop(self, None)

    # In the housekeeper.

    def tick(self, now: float) -> bool:
        """A signal handler can raise in a sender before it has begun, or while it cleans up."""
        if self.hub.is_dead():
            self._traffic.forget()
            return False
        if self._sender is not None and self._sender.dead:
            self.dismiss()
        elif self._sender is None and now - (self._spawned_at or now) > TICK:
            self._spawn_sender()
        return bool(self.calls)
