"""Scopes: units of work whose end returns the leases taken in them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from sys import _getframe
from types import TracebackType
from typing import Any, TypeVar, cast, overload

from greenpool._runtime import sites
from greenpool._runtime.hub import current_hub
from greenpool._runtime.state import OpenScope, current_state

F = TypeVar("F", bound=Callable[..., Any])


class ScopeHandle(OpenScope):
    """An open scope. It ends its own leases and no other's, in whatever order scopes end."""

    __slots__ = ("_state",)

    def __init__(self, site: sites.Site | None = None, covers_greenlet: bool = True) -> None:
        self.site, self.covers_greenlet = site, covers_greenlet
        state = self._state = current_state()
        if state.scopes:
            self._close_those_cut_short(state.scopes[-1:], inline=True)
        state.scopes.append(self)

    def release(self, failed: bool = False) -> None:
        """End the leases taken so far, and stay open. `failed` says that an exception may have left a reply unread."""
        self._state.release_scope(self, failed)

    def close(self, failed: bool = False, *, inline: bool = True) -> None:
        """End it, from any greenlet. Harmless a second time. Unless `inline`, resets run in the background."""
        try:
            self._close(failed, inline)
        except BaseException:
            # A signal handler raised in the middle. Nothing else would finish this for a lasting greenlet.
            self._close(True, inline)
            raise

    def _close(self, failed: bool, inline: bool) -> None:
        state = self._state
        scopes = state.scopes
        if scopes and scopes[-1] is self:
            del scopes[-1]
        elif self in scopes:
            self._close_those_cut_short(scopes[scopes.index(self) + 1 :], inline)
            scopes.remove(self)
        self.site = None
        if state.checkouts:
            state.release_scope(self, failed, inline)

    def _close_those_cut_short(self, inner: list[OpenScope], inline: bool) -> None:
        for scope in inner if self._state is current_state() else ():
            if sites.is_cut_short(scope.site):
                cast(ScopeHandle, scope).close(True, inline=inline)


class Scope:
    """A context manager and a decorator. Make one with `scope()`."""

    _handle: ScopeHandle | None = None
    _covers_greenlet = True

    def __enter__(self) -> None:
        if self._handle is not None:
            raise RuntimeError("this scope is already open; call greenpool.scope() for each block")
        site = sites.plain_site(_getframe(1)) or sites.Indirect(_getframe(1))
        self._handle = ScopeHandle(site, self._covers_greenlet)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        handle, self._handle = self._handle, None
        assert handle is not None
        if kind is GeneratorExit:
            # The collector may close a generator at any moment, in any greenlet, and must do no I/O.
            current_hub().when_unlocked(functools.partial(handle.close, True, inline=False))
        else:
            handle.close(kind is not None)

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a scope belongs to a greenlet or thread, so it cannot decorate an async function")

        def call(*args: object, **kwargs: object) -> object:
            with Scope():
                return function(*args, **kwargs)

        def generate(*args: object, **kwargs: object) -> Generator[object, object, object]:
            with _GeneratorsScope():
                return (yield from function(*args, **kwargs))

        return cast(F, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


class _GeneratorsScope(Scope):
    """That of a decorated generator, whose consumer has no part in it."""

    _covers_greenlet = False


@overload
def scope() -> Scope: ...
@overload
def scope(function: F, /) -> F: ...
def scope(function: F | None = None, /) -> Scope | F:
    """A unit of work. Leases that `current()` takes inside it end with it. Scopes nest.

    Use it as `with scope():`, `@scope()` or `@scope`.
    """
    return Scope() if function is None else Scope()(function)
