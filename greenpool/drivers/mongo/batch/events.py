"""Gives each merged caller the command's events in its own greenlet, where tracers keep the current span."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

from bson import ObjectId
from bson.raw_bson import RawBSONDocument
from pymongo.monitoring import _EventListeners

from greenpool.runtime import monotonic

Fields = Mapping[str, Any]
_Document = MutableMapping[str, Any] | RawBSONDocument

MERGED = ("find", "insert")
_PARTED = ("cursor", "n", "writeErrors")  # the fields of a reply that tell of every caller

# Tracers pair a command's events by this number. PyMongo's own are not negative.
_request_ids = itertools.count(-1, -1)


class Started(NamedTuple):
    command: Fields
    database: str
    address: tuple[str, int | None]
    server_connection_id: int | None
    operation_id: int
    service_id: ObjectId | None


class Ended(NamedTuple):
    duration: timedelta
    document: Fields
    has_failed: bool


relay: ContextVar[Callable[[Started | Ended], None] | None] = ContextVar("greenpool batch", default=None)
"""In a sender, what takes the merged command's events in the listeners' place."""


class RelayingListeners(_EventListeners):
    def publish_command_start(
        self,
        command: _Document,
        database_name: str,
        request_id: int,
        connection_id: tuple[str, int | None],
        server_connection_id: int | None,
        op_id: int | None = None,
        service_id: ObjectId | None = None,
    ) -> None:
        if (pass_on := relay.get()) and next(iter(command)) in MERGED:
            operation_id = request_id if op_id is None else op_id
            pass_on(Started(command, database_name, connection_id, server_connection_id, operation_id, service_id))
        else:
            about = (request_id, connection_id, server_connection_id, op_id, service_id)
            super().publish_command_start(command, database_name, *about)

    def publish_command_success(
        self, duration: timedelta, reply: _Document, command_name: str, *rest: Any, **more: Any
    ) -> None:
        if (pass_on := relay.get()) and command_name in MERGED:
            pass_on(Ended(duration, reply, has_failed=False))
        else:
            super().publish_command_success(duration, reply, command_name, *rest, **more)

    def publish_command_failure(
        self, duration: timedelta, failure: _Document, command_name: str, *rest: Any, **more: Any
    ) -> None:
        if (pass_on := relay.get()) and command_name in MERGED:
            pass_on(Ended(duration, failure, has_failed=True))
        else:
            super().publish_command_failure(duration, failure, command_name, *rest, **more)


class Reporter:
    """One caller's events. Each shows the merged command or its reply, cut down to that caller's part."""

    def __init__(self, listeners: _EventListeners, own_fields: Fields) -> None:
        listeners.__class__ = RelayingListeners
        self._listeners, self._own_fields = listeners, own_fields
        self.inbox: deque[Started | Ended] = deque()
        self._started: Started | None = None  # and not yet said to have ended
        self._success: Ended | None = None  # kept until the caller has its part of the reply
        self._request_id, self._began = 0, 0.0

    def catch_up(self) -> None:
        while self.inbox:
            event = self.inbox.popleft()
            if isinstance(event, Started):
                self.finish({})
                self._started, self._request_id, self._began = event, next(_request_ids), monotonic()
                command = {**event.command, **self._own_fields}
                command.pop("batchSize", None)
                self._listeners.publish_command_start(command, event.database, *self._about(event))
            elif event.has_failed:
                self._end(event.duration, event.document, self._listeners.publish_command_failure)
            else:
                self._success = event

    def finish(self, own_reply: Fields, error: BaseException | None = None) -> None:
        if self._started is None:
            return
        if (success := self._success) is not None:
            shared = {name: success.document[name] for name in success.document if name not in _PARTED}
            self._end(success.duration, {**own_reply, **shared}, self._listeners.publish_command_success)
        else:
            failure = {"errmsg": str(error or "") or "the caller stopped waiting", "errtype": type(error).__name__}
            self._end(timedelta(seconds=monotonic() - self._began), failure, self._listeners.publish_command_failure)

    def _end(self, duration: timedelta, document: Fields, publish: Callable[..., None]) -> None:
        started, self._started, self._success = self._started, None, None
        if started is not None:
            name = next(iter(started.command))
            publish(duration, document, name, *self._about(started), database_name=started.database)

    def _about(self, event: Started) -> tuple[int, tuple[str, int | None], int | None, int, ObjectId | None]:
        return self._request_id, event.address, event.server_connection_id, event.operation_id, event.service_id
