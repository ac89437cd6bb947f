"""WSGI middleware that gives each request a scope."""

import io
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from itertools import chain, islice
from types import TracebackType
from typing import Any, Protocol, TypeGuard, cast
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from greenpool.errors import PoolFull, PoolTimeout
from greenpool.frameworks import ScopeHandle, open_scope, refusals
from greenpool.runtime import log
from greenpool.settings import UNLIMITED, Seconds, seconds

Headers = list[tuple[str, str]]
ExcInfo = tuple[type[BaseException], BaseException, TracebackType] | tuple[None, None, None]

_UNAVAILABLE = "503 Service Unavailable"
_APOLOGY = b"The service is busy. Try again shortly.\n"
_BLOCK = 1 << 16
_CLOSED: Iterable[bytes] = iter(())


class Middleware:
    """Gives each request a scope that lasts until the server closes the response's body.

    With `retry_after`, a request that fails on an exhausted pool before its response has begun is
    answered with 503 and that many seconds in `Retry-After`.
    """

    def __init__(self, app: WSGIApplication, *, retry_after: Seconds | None = None) -> None:
        if not callable(app):
            raise TypeError(f"app must be a WSGI application, not {type(app).__name__}")
        self._app, self._app_under_waitress = (
            each if retry_after is None else _Shedding(each, seconds("retry_after", retry_after))
            for each in (app, partial(_measuring, app))
        )

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = _Request()
        request.start_response = start_response
        app = self._app_under_waitress if "waitress.client_disconnected" in environ else self._app
        scope = open_scope()
        try:
            body = app(environ, request.start)
            if type(body) is list or _is_finished(body):
                scope.close(request.failed)
                return body
        except BaseException:
            scope.close(True)
            raise
        if hasattr(body, "__len__"):
            request.__class__ = _SizedRequest
        request.scope, request.body = scope, body
        return request


def _is_finished(body: object) -> bool:
    """Whether sending it needs no lease. Servers must get these as they are, for their length and for `sendfile`."""
    if type(body) in (list, tuple):
        return True
    # uWSGI's wrapper is the file itself. waitress's keeps it as `file`, and the others' as `filelike`.
    file: Any = body.file if _is_measurable(body) else getattr(body, "filelike", body)
    if type(file) is io.BytesIO:
        return True
    try:
        return hasattr(file, "fileno") and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except (AttributeError, OSError, TypeError, ValueError):
        return False


class _Measurable(Protocol):
    """waitress's file wrapper, from which that server takes the `Content-Length`."""

    file: object

    def prepare(self, size: int | None) -> int: ...


def _is_measurable(body: object) -> TypeGuard[_Measurable]:
    return type(body).__module__ == "waitress.buffers" and hasattr(body, "prepare")


def _chunks(body: Any) -> Iterator[bytes]:
    if hasattr(body, "read") and not hasattr(body, "__iter__"):  # from uWSGI's file wrapper
        return iter(partial(body.read, _BLOCK), b"")
    return iter(body)


def _close(body: object) -> None:
    if hasattr(body, "close"):
        body.close()


class _Request:
    """One request's scope, and the body that the server is given. A constructor would double its cost."""

    start_response: StartResponse
    scope: ScopeHandle
    body: Iterable[bytes]
    failed = False
    passes = finished_passes = 0  # over the body

    def start(self, status: str, headers: Headers, exc_info: ExcInfo | None = None) -> Callable[[bytes], object]:
        # Frameworks catch a view's exception, so this is all that shows of one that left a reply unread.
        if status >= "5":
            self.failed = True
        if exc_info is None:
            return self.start_response(status, headers)
        return self.start_response(status, headers, exc_info)

    def __iter__(self) -> Iterator[bytes]:
        self.passes += 1
        for chunk in _chunks(self.body):  # noqa: UP028 (`yield from` would close the body a second time)
            yield chunk
        self.finished_passes += 1

    def close(self) -> None:
        body, self.body = self.body, _CLOSED
        if body is _CLOSED:
            return
        try:
            _close(body)
            # A stream that stopped half-way may have stopped half-way through a reply.
            self.scope.close(self.failed or not 0 < self.passes == self.finished_passes)
        except BaseException:
            self.scope.close(True)
            raise


class _SizedRequest(_Request):
    """Servers work out the `Content-Length` of a body that has a length, some by iterating over it twice."""

    def __len__(self) -> int:
        return len(cast(Sized, self.body))


def _measuring(app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Does for a file that must be read inside the scope what waitress would do, if it saw its wrapper."""
    response = _HeldResponse(start_response)
    body = app(environ, response.start)
    try:
        if _is_measurable(body) and not _is_finished(body):
            stated = {name.lower(): value for name, value in response.headers}.get("content-length")
            if size := body.prepare(None if stated is None else int(stated)):
                response.set_header("Content-Length", str(size))
        response.begin()
    except BaseException:
        _close(body)
        raise
    return body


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
            body = self._app(environ, response.start)
            if not _is_finished(body):
                body = (_SizedBegun if hasattr(body, "__len__") else _Begun)(body)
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
            response.set_header(*self._header)
        try:
            response.begin()
        except BaseException:
            _close(body)
            raise
        return body


class _HeldResponse:
    """Keeps the headers back until `begin`. Given a second set, gunicorn would send both."""

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
        self.status = ""
        self.headers: Headers = []
        self.has_begun = False

    def set_header(self, name: str, value: str) -> None:
        self.headers = [*(each for each in self.headers if each[0].lower() != name.lower()), (name, value)]

    def start(self, status: str, headers: Headers, exc_info: ExcInfo | None = None) -> Callable[[bytes], object]:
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


class _Begun:
    """A body whose first chunk has been read."""

    def __init__(self, body: Iterable[bytes]) -> None:
        self.body = body
        try:
            rest = _chunks(body)
            self._first_pass: Iterator[bytes] | None = chain(list(islice(rest, 1)), rest)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        chunks, self._first_pass = self._first_pass, None
        return chunks or _chunks(self.body)

    def close(self) -> None:
        _close(self.body)


class _SizedBegun(_Begun):
    def __len__(self) -> int:
        return len(cast(Sized, self.body))
