"""One send and one receive. A reply that does not come whole and soon is read by PyMongo."""

from __future__ import annotations

import contextlib
import struct
import time
from functools import cache
from typing import Any

from greenlet import getcurrent
from pymongo import _csot
from pymongo.message import _OpMsg
from pymongo.network_layer import _POLL_TIMEOUT, NetworkingInterface

from greenpool.drivers.mongo.connection import Connection

_SMALL = 1 << 15
_MOMENT = 1e-6  # a timeout of 0 would mean something else
_HEAD = struct.Struct("<i4xiiIBi")  # length, the request answered, opcode, flags, and the first section's kind and size
_DOCUMENT_AT = _HEAD.size - 4
_OP_MSG = _OpMsg.OP_CODE


@cache
def _is_gevents(socket_class: type) -> bool:
    return hasattr(socket_class, "_read_event") and hasattr(socket_class, "hub")


@cache
def _has_tls(socket_class: type) -> bool:
    return hasattr(socket_class, "pending")


class Wire(Connection):
    """A second face of a connection. It is given the connection's `__dict__`."""

    __slots__ = ("awaits_reply",)

    awaits_reply: bool

    def send_message(self, message: bytes, max_doc_size: int) -> None:
        sock: Any = self.conn.conn
        self.awaits_reply = True
        if len(message) > _SMALL or max_doc_size > _SMALL or not _is_gevents(sock.__class__):
            super().send_message(message, max_doc_size)
            return
        try:
            # gevent's `sendall` would first ask the kernel for the size of its buffer.
            if (sent := sock.send(message)) < len(message):
                sock.sendall(message[sent:])
        except BaseException as error:
            self._raise_connection_failure(error)

    def receive_message(self, request_id: int | None) -> _OpMsg:
        return _OpMsg(0, self.receive(request_id))

    def receive(self, request_id: int | None) -> bytes | memoryview:
        """The reply's document."""
        sock: Any = self.conn.conn
        limit, patience, is_readable = self.last_timeout, _POLL_TIMEOUT, False
        if limit is not None:
            began = time.monotonic()
            patience = max(min(_csot.DEADLINE.get() - began, limit, patience), _MOMENT)
        try:
            if _is_gevents(sock.__class__) and (watcher := sock._read_event) is not None:
                # gevent's `recv` would begin with a read that must fail, and make a `Timeout`. Both are dear.
                resume, timer = getcurrent().switch, sock.hub.loop.timer(patience)
                try:
                    watcher.start(resume, True)
                    timer.start(resume, False)
                    is_readable = sock.hub.switch()
                finally:
                    watcher.stop()
                    timer.close()
                if not is_readable:
                    patience = _MOMENT
            if is_readable and not _has_tls(sock.__class__):  # with TLS, it may be only a part of a record
                arrived = sock.recv(_SMALL)
            else:
                self.set_conn_timeout(patience)
                arrived = sock.recv(_SMALL)
                self.set_conn_timeout(limit)
        except OSError as error:
            _Replay(self.conn, error)
        except BaseException as error:
            self._raise_connection_failure(error)
        else:
            whole = (size := len(arrived), request_id, _OP_MSG, 0, 0, size - _DOCUMENT_AT)
            if size > _HEAD.size and _HEAD.unpack_from(arrived) == whole:
                self.awaits_reply = False
                return arrived[_DOCUMENT_AT:]  # type: ignore[no-any-return]
            _Replay(self.conn, arrived)
        try:
            with contextlib.suppress(OSError):  # it has been closed, as PyMongo is about to find
                self.set_conn_timeout(limit and max(began + limit - time.monotonic(), _MOMENT))
            reply = super().receive_message(request_id)
        finally:
            vars(self.conn).pop("recv_into", None)
        self.set_conn_timeout(limit)
        self.awaits_reply = False
        return reply.payload_document


class _Replay:
    """Takes the place of an interface's `recv_into` until it has given out the bytes or the error that came first."""

    def __init__(self, interface: NetworkingInterface, arrived: bytes | OSError) -> None:
        self._interface = interface
        self._left = [arrived]
        vars(interface)["recv_into"] = self

    def __call__(self, buffer: memoryview) -> int:
        del vars(self._interface)["recv_into"]
        if isinstance(self._left[0], OSError):
            raise self._left.pop()  # type: ignore[misc]  # not kept, since its traceback holds this frame
        arrived = self._left[0]
        size = min(len(buffer), len(arrived))
        buffer[:size] = arrived[:size]
        if size < len(arrived):
            _Replay(self._interface, arrived[size:])
        return size
