"""A batch's life: callers gather, a sender gets a socket for them, and each is woken with its own outcome."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Generic, Self, TypeVar, cast

import bson
import pymongo
from pymongo.errors import AutoReconnect, NetworkTimeout, PyMongoError, ServerSelectionTimeoutError
from pymongo.server_selectors import Selection

from greenpool.drivers import gathering
from greenpool.drivers.gathering import ALONE, PENDING, Gathering, pass_turn
from greenpool.drivers.mongo import reservation
from greenpool.drivers.mongo.batch import context, events, traffic
from greenpool.drivers.mongo.batch.seam import CodecOptions, Collection
from greenpool.drivers.mongo.batch.traffic import Traffic
from greenpool.drivers.mongo.errors import MongoPoolClosed
from greenpool.drivers.mongo.server_pool import ServerPool
from greenpool.errors import PoolTimeout
from greenpool.runtime import INHERITED, GreenletState, HubContext, check_fork, copy_exception, current_state, monotonic
from greenpool.settings import UNLIMITED

T = TypeVar("T")
P = TypeVar("P")

MOST_CALLS = 256
MOST_BYTES = 1 << 20
LARGEST_CALL = MOST_BYTES // 2

# Replies quote documents, and one strange value must not make a reply unreadable for everybody.
LENIENT: CodecOptions = bson.CodecOptions(
    unicode_decode_error_handler="replace", datetime_conversion=bson.DatetimeConversion.DATETIME_AUTO
)

_AGES = 1e6  # timers and PyMongo's log messages cannot take infinity
_NO_TIME = 1e-9  # to PyMongo, a timeout of 0 is no limit
_SERVERS_OWN = ("admin.", "config.", "local.", "$")


class Call(gathering.Call, Generic[P]):
    """One caller's operation. Use it in a `with` block, at whose end the listeners hear how it went."""

    payload: P
    since: float
    reporter: events.Reporter | None = None
    own_reply: events.Fields = MappingProxyType({})

    def __init__(self, hub: HubContext, owner: GreenletState, deadline: float) -> None:
        self.hub, self.owner, self.deadline = hub, owner, deadline

    @classmethod
    def begin(cls, here: Traffic, collection: Collection, comment: object, own_fields: events.Fields) -> Self | None:
        """None if nobody else can run this caller's operation."""
        if comment is not None and not (type(comment) is str and comment):
            return None
        check_fork()
        client, owner = collection.database.client, current_state()
        hub = owner.find_hub()
        is_servers_own = collection.full_name.startswith(_SERVERS_OWN) or collection.name.startswith(("system.", "$"))
        if hub.thread is None or is_servers_own:
            here.look_in_vain()
            return None
        if context.is_tied(collection, hub, owner):
            return None
        if (deadline := context.deadline_of(client.options.timeout)) is None:
            return None
        call = cls(hub, owner, deadline)
        if (listeners := client._event_listeners) is not None and listeners.enabled_for_commands:
            call.reporter = events.Reporter(listeners, own_fields)
        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.owner.checkouts:
            reservation.cancel(self.owner)
        if self.reporter is not None:
            self.reporter.finish(self.own_reply, error)

    def go_alone(self, operation: Callable[[], T]) -> T:
        """Run the operation by itself, in the time that is left."""
        if self.reporter is not None:
            self.reporter.finish({})
        if self.deadline == UNLIMITED:
            return operation()
        with _until(self.deadline):
            return operation()


def _until(deadline: float) -> contextlib.AbstractContextManager[object]:
    return pymongo.timeout(None if deadline == UNLIMITED else max(deadline - monotonic(), _NO_TIME))


class Batch(Gathering[Call[P]]):
    """Calls that can be sent as one command.

    - It is open until its sender has a socket. Then it is sealed: nobody joins a command that has
      been sent, and a call that was withdrawn before is never sent.
    - Its calls all have a deadline, or none has: PyMongo retries and times the two kinds differently.
    """

    operation: str
    can_repeat: bool  # whether a call may go the ordinary way after it has been sent

    _traffic: Traffic
    _likeness: object
    _deliveries: int
    _room = MOST_BYTES
    _sent = False

    def __init__(self, hub: HubContext, collection: Collection) -> None:
        super().__init__(hub)
        self.collection = collection

    # What reads and writes fill in.

    def selector(self) -> Callable[[Selection], Selection]:
        """Chooses the servers that can take it."""
        raise NotImplementedError

    def prepare(self) -> bool:
        """Runs with a socket reserved. Returns False if it has used that socket, and must be called again."""
        return True

    def send(self, calls: list[Call[P]]) -> None:
        """Send these calls and answer them. A `PyMongoError` that it raises goes to all that are left."""
        raise NotImplementedError

    # In the callers.

    @classmethod
    def merge(
        cls, here: Traffic, likeness: object, call: Call[P], size: int, collection: Collection, *options: object
    ) -> object:
        """Put `call` with others of its `likeness`, and wait. Returns its outcome, or raises its error."""
        if size > LARGEST_CALL:
            here.look_in_vain()
            return ALONE
        likeness = (call.hub, likeness, call.deadline == UNLIMITED)
        batch = cast("Batch[P] | None", here.open.get(likeness))
        if batch is None or size > batch._room or len(batch.calls) >= MOST_CALLS:
            batch = cls(call.hub, collection, *options)
            batch._traffic, batch._likeness, batch._deliveries = here, likeness, here.deliveries
            batch.start_sender()
            here.open[likeness] = batch
        batch._room -= size
        try:
            batch._attend(call)
        except BaseException:
            batch.withdraw(call)
            raise
        if call.hub.forked:
            raise MongoPoolClosed(INHERITED)  # the parent goes on with it
        if isinstance(call.outcome, BaseException):
            raise copy_exception(call.outcome)
        return call.outcome

    def _attend(self, call: Call[P]) -> None:
        runtime = self.hub.runtime
        call.since, call.waiter = monotonic(), runtime.waiter()
        self.calls[call] = None
        while call.outcome is PENDING:
            if call.deadline == UNLIMITED:
                runtime.park(call.waiter, None, False)
            elif (left := call.deadline - monotonic()) > 0:
                runtime.park(call.waiter, min(left, _AGES), False)
            elif self._sent:
                raise NetworkTimeout(f"timed out waiting for the reply to a merged {self.operation}")
            else:
                # With no time left PyMongo sends nothing, and raises the error that fits what it lacks.
                call.outcome = ALONE
                self.withdraw(call)
            if call.reporter is not None and not self.hub.forked:
                call.reporter.catch_up()
            if call.outcome is PENDING:
                call.waiter = runtime.waiter()

    # In the sender.

    def serve(self) -> None:
        try:
            if self._is_worth_sending() and self._queue():
                self._seal_and_send()
        finally:
            self.dismiss()
            reservation.cancel(current_state())

    def _is_worth_sending(self) -> bool:
        if self._deliveries != self._traffic.deliveries:
            # Those whose reply came in this turn are ready too, but behind us. Otherwise crowds would only split.
            pass_turn(self.hub)
        if len(self.calls) >= traffic.FEWEST_CALLS or reservation.would_queue(
            context.pool_of(self.collection), self.hub
        ):
            return True
        self._traffic.look_in_vain()
        return False

    def _queue(self) -> bool:
        """Wait for a server and a socket. Returns whether there is a command to send."""
        client = self.collection.database.client
        try:
            while self.calls:
                select = partial(client._get_topology().select_server, self.selector(), self.operation)
                server = self._wait_for(select, client.options.server_selection_timeout)
                if server is not None:
                    queue = cast(ServerPool, server.pool).queue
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
        self.seal()
        now = monotonic()
        for call in [call for call in self.calls if call.deadline <= now]:
            self.answer(call, ALONE)
        if self.calls:
            self._sent, self._traffic.credit = True, len(self.calls)
            token = events.relay.set(self._relay)
            try:
                with self.deadline():
                    self.send(list(self.calls))
            except PyMongoError as error:
                self.answer_all(error)
            finally:
                events.relay.reset(token)
                self._traffic.deliveries += 1

    def _relay(self, event: events.Started | events.Ended) -> None:
        for call in self.calls:
            if call.reporter is not None:
                call.reporter.inbox.append(event)
                if isinstance(event, events.Started) or event.has_failed:  # a success comes with its answer
                    self.hub.runtime.wake(call.waiter)

    def deadline(self) -> contextlib.AbstractContextManager[object]:
        """Lasts as long as the most patient caller."""
        return _until(max(call.deadline for call in self.calls))

    def seal(self) -> None:
        if self._traffic.open.get(self._likeness) is self:
            del self._traffic.open[self._likeness]

    def last_word(self) -> object:
        if self.can_repeat or not self._sent:
            return ALONE
        return AutoReconnect(f"a merged {self.operation} got no usable reply, and may have been carried out")
