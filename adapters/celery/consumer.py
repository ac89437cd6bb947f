"""Celery's consumer of results, fed from the shared subscriptions instead of a socket of its own."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial

from celery import states
from celery.backends import asynchronous, redis
from celery.result import AsyncResult, ResultBase, ResultSet
from redis import TimeoutError as RedisTimeout
from vine import promise

from greenpool.adapters.celery.subscriptions import Subscription, Subscriptions
from greenpool.runtime import ChangeNotifier, HubContext, current_hub, log


class Inbox:
    """One consumer's unread messages, in the order in which they came. Each step is safe in a finalizer."""

    def __init__(self) -> None:
        self.subscriptions: dict[str, Subscription] = {}
        self.messages: OrderedDict[int, tuple[str, bytes | None]] = OrderedDict()
        self.waiters: dict[ChangeNotifier, None] = {}
        self.on_arrival: weakref.WeakMethod[Callable[[], None]] | None = None
        self.kept: dict[int, AsyncResult] = {}  # those with callbacks, which the program need not hold on to
        self._count = itertools.count()

    def open(self, task_id: str, channel: bytes) -> Subscription:
        return self.subscriptions.setdefault(task_id, Subscription(channel, partial(self._put, task_id)))

    def close(self, task_id: str) -> None:
        if (subscription := self.subscriptions.pop(task_id, None)) is not None:
            subscription.close()
            for number in list(subscription.unread):
                self.messages.pop(number, None)

    def _put(self, task_id: str, payload: bytes | None) -> None:
        if (subscription := self.subscriptions.get(task_id)) is not None:
            subscription.unread.add(number := next(self._count))
            self.messages[number] = task_id, payload
            ((self.on_arrival and self.on_arrival()) or self.wake_waiters)()

    def take(self) -> tuple[str, bytes | None] | None:
        try:
            number, message = self.messages.popitem(last=False)
        except KeyError:
            return None
        if (subscription := self.subscriptions.get(message[0])) is not None:
            subscription.unread.discard(number)
        return message

    def wake_waiters(self) -> None:
        for waiter in list(self.waiters):
            waiter.notify_all()


class ResultConsumer(redis.ResultConsumer):  # type: ignore[misc]
    """For gevent and eventlet. As in Celery, a background greenlet handles the messages."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.inbox = Inbox()
        super().__init__(*args, **kwargs)
        self.drainer = _Drainer(self)
        self._shared: Subscriptions = self.backend.connections.subscriptions
        self._handling_in: HubContext | None = None
        self._error: Exception | None = None  # what the background greenlet met, for those who wait
        self._suspended = False  # it has no listener, and only a waiter is reason to try for another

    def __del__(self) -> None:
        self.stop()

    def start(self, initial_task_id: str, **_: object) -> None:
        self.consume_from(initial_task_id)

    def stop(self) -> None:
        for task_id in list(self.inbox.subscriptions):
            self.inbox.close(task_id)

    def on_after_fork(self) -> None:
        """Whoever waits next subscribes anew, so this needs no hook."""

    def consume_from(self, task_id: str) -> None:
        self._subscribe([self.inbox.open(str(task_id), self.backend.get_key_for_task(task_id))])

    def cancel_for(self, task_id: str) -> None:
        self.inbox.close(str(task_id))

    def _subscribe(self, subscriptions: list[Subscription]) -> None:
        with self.reconnect_on_error():
            self._send(subscriptions, confirmed=False)

    def _send(self, subscriptions: list[Subscription], confirmed: bool) -> None:
        for subscription in subscriptions:
            self._shared.add(subscription)
        for subscription in subscriptions:
            subscription.wait(confirmed)

    def _reconnect_pubsub(self) -> None:
        """Celery calls this under its retry policy."""
        subscriptions = list(self.inbox.subscriptions.values())
        try:
            self._catch_up(subscriptions)
        except RedisTimeout:
            # The listener gives up early. A command has Celery's own limits, so it outlasts a stall as Celery would.
            self.backend.mget([self.backend.get_key_for_task("greenpool-probe")])
            self._catch_up(subscriptions)

    def _catch_up(self, subscriptions: list[Subscription]) -> None:
        self._send(subscriptions, confirmed=True)
        if subscriptions:
            for payload in filter(None, self.backend.mget([each.channel for each in subscriptions])):
                if (meta := self.backend.decode_result(payload))["status"] in states.READY_STATES:
                    self.on_state_change(meta, None)

    def on_wait_for_pending(self, result: ResultBase, **kwargs: object) -> None:
        self._error = None
        # They may date from before a fork, from another hub, or from a connection that has been lost.
        known = list(filter(None, map(self.inbox.subscriptions.get, _task_ids(result))))
        self._subscribe(known)
        for subscription in known:
            subscription.recheck = subscription.recheck or not subscription.confirmed
        super().on_wait_for_pending(result, **kwargs)

    def drain_events(self, timeout: float | None = None) -> None:
        self.wait_for(None, timeout)

    def wait_for(self, ready: promise | None, timeout: float | None) -> None:
        inbox, waiter = self.inbox, ChangeNotifier(current_hub())
        inline = inbox.on_arrival is None  # the program drains by itself
        if self._suspended:
            self._suspended = False
            with self.reconnect_on_error():
                self._reconnect_pubsub()
        try:
            inbox.waiters[waiter] = None
            if not ((ready and ready.ready) or self._error or (inline and inbox.messages)):
                waiter.wait(0, 1.0 if timeout is None else timeout)
        finally:
            inbox.waiters.pop(waiter, None)
        if inline:
            self._handle_next()
        elif self._error is not None and not (ready and ready.ready):
            raise self._error

    def _handle_next(self) -> None:
        if (message := self.inbox.take()) is None:
            return
        task_id, payload = message
        if payload is not None:
            self.on_state_change(self.backend.decode_result(payload), None)
        elif (subscription := self.inbox.subscriptions.get(task_id)) is not None:
            if (listener := subscription.listener) is not None and listener.pool.closed:
                self._suspended = True
            else:
                with self.reconnect_on_error():
                    self._catch_up([subscription])
        self.inbox.wake_waiters()

    def handle_in_background(self) -> None:
        """From now on, so that `then()` needs no waiter."""
        if self.inbox.on_arrival is None:
            self.inbox.on_arrival = weakref.WeakMethod(self._start_handling)
            if self.inbox.messages:
                self._start_handling()

    def _start_handling(self) -> None:
        if (hub := current_hub()) is not self._handling_in:
            hub.spawn(self._handle_all)
            self._handling_in = hub

    def _handle_all(self) -> None:
        try:
            while self.inbox.messages:
                try:
                    self._handle_next()
                except Exception as error:
                    self._error = error
                    if not self.inbox.waiters:
                        log.exception("a task's result could not be handled")
                    self.inbox.wake_waiters()
        finally:
            self._handling_in = None


class _Drainer(asynchronous.Drainer):  # type: ignore[misc]
    """Celery's own would keep a greenlet for each backend, for good."""

    result_consumer: ResultConsumer

    def start(self) -> None:
        self.result_consumer.handle_in_background()

    def wait_for(self, p: promise, wait: object, timeout: float | None = None) -> None:
        self.result_consumer.wait_for(p, timeout)


def _task_ids(result: ResultBase) -> Iterator[str]:
    if isinstance(result, ResultSet):
        for member in result.results:
            yield from _task_ids(member)
    else:
        yield str(result.id)
