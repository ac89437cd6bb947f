"""WSGI middleware that gives each request a scope."""

import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from greenpool.errors import PoolFull, PoolTimeout
from greenpool.frameworks import ScopeHandle, open_scope, refusals
from greenpool.runtime import log
from greenpool.settings import UNLIMITED, Seconds, seconds

Headers = list[tuple[str, str]]

_UNAVAILABLE = "503 Service Unavailable"
_APOLOGY = b"The service is busy. Try again shortly.\n"
_CLOSED: Iterable[bytes] = iter(())


class Middleware:
    """Gives each request a scope that lasts until the server closes the response's body.

    With `retry_after`, a request that fails on an exhausted pool before its response has begun is
    answered with 503 and that many seconds in `Retry-After`.
    """

    def __init__(self, app: WSGIApplication, *, retry_after: Seconds | None = None) -> None:
        if not callable(app):
            raise TypeError(f"app must be a WSGI application, not {type(app).__name__}")
        self._app = app if retry_after is None else _Shedding(app, seconds("retry_after", retry_after))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = _Request()
        request.start_response = start_response
        scope = open_scope()
        try:
            body = self._app(environ, request.start)
            if type(body) is list or _is_finished(body):
                scope.close(request.failed)
                return body
        except BaseException:
            scope.close(True)
            raise
        request.scope, request.body = scope, body
        return request


def _is_finished(body: Any) -> bool:
    """Whether sending it needs no lease. Servers must get these as they are, for their length and for `sendfile`."""
    if not hasattr(body, "filelike"):
        return type(body) in (list, tuple)
    try:
        return stat.S_ISREG(os.fstat(body.filelike.fileno()).st_mode)
    except (AttributeError, OSError):
        return False


def _close(body: object) -> None:
    if hasattr(body, "close"):
        body.close()


class _Request:
    """One request's scope, and the body that the server is given. A constructor would double its cost."""

    start_response: StartResponse
    scope: ScopeHandle
    body: Iterable[bytes]
    failed = False
    sent = False

    def start(self, status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
        # Frameworks catch a view's exception, so this is all that shows of one that left a reply unread.
        if status >= "5":
            self.failed = True
        if exc_info is None:
            return self.start_response(status, headers)
        return self.start_response(status, headers, exc_info)

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self.body:  # noqa: UP028 (`yield from` would close the body a second time)
            yield chunk
        self.sent = True

    def close(self) -> None:
        body, self.body = self.body, _CLOSED
        if body is _CLOSED:
            return
        try:
            _close(body)
            # A stream that stopped half-way may have stopped half-way through a reply.
            self.scope.close(self.failed or not self.sent)
        except BaseException:
            self.scope.close(True)
            raise


class _Shedding:
    """Answers 503 when the application fails on an exhausted pool before its first chunk."""

    def __init__(self, app: WSGIApplication, retry_after: float) -> None:
        if retry_after == UNLIMITED:
            raise ValueError("retry_after must be finite")
        self._app = app
        self._header = ("Retry-After", str(math.ceil(retry_after)))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        earlier_refusals = refusals()
        response = _HeldResponse(start_response)
        try:
            body = response.run(self._app, environ)
        except (PoolTimeout, PoolFull) as error:
            if response.has_begun:
                raise
            log.warning("answered 503: %s", error)
            length = ("Content-Length", str(len(_APOLOGY)))
            start_response(_UNAVAILABLE, [("Content-Type", "text/plain"), length, self._header])
            return [_APOLOGY]
        if refusals() != earlier_refusals and response.status.startswith("500"):
            # A framework has caught the error, and made its own page of it.
            response.status = _UNAVAILABLE
            response.headers = [*(each for each in response.headers if each[0].lower() != "retry-after"), self._header]
        try:
            response.begin()
        except BaseException:
            _close(body)
            raise
        return body


class _HeldResponse:
    """Keeps the headers back until the first chunk. Given a second set, gunicorn would send both."""

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
        self.status = ""
        self.headers: Headers = []
        self.has_begun = False

    def run(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterable[bytes]:
        body = self._body = app(environ, self._start)
        if _is_finished(body):
            return body
        try:
            rest = iter(body)
            self._chunks = chain(list(islice(rest, 1)), rest)
        except BaseException:
            self.close()
            raise
        return self

    def _start(self, status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
        if self.has_begun:
            return self._start_response(status, headers, exc_info)
        self.status, self.headers = status, headers
        return self._write

    def begin(self) -> None:
        if self.status and not self.has_begun:
            self._servers_write = self._start_response(self.status, self.headers)
        self.has_begun = True

    def _write(self, chunk: bytes) -> None:
        self.begin()
        self._servers_write(chunk)

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        _close(self._body)
