"""Scopes: units of work whose end returns the leases taken in them."""

import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast, overload

from greenpool.holders import Holder, current_holder

F = TypeVar("F", bound=Callable[..., Any])


def end_scope(holder: Holder, outer_depth: int, interrupted: bool) -> None:
    """End the scope that was opened by raising `holder.depth` above `outer_depth`, and any left inside it."""
    if holder.depth > outer_depth:
        holder.depth = outer_depth
    if holder.claims:
        holder.end_claims(outer_depth, interrupted)


class Scope:
    """A context manager and a decorator. Make one with `scope()`."""

    _holder: Holder | None = None

    def __enter__(self) -> None:
        if self._holder is not None:
            raise RuntimeError("this scope is already open; call greenpool.scope() for each block")
        holder = current_holder()
        self._holder, self._outer_depth = holder, holder.depth
        holder.depth += 1

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        holder, self._holder = self._holder, None
        assert holder is not None
        try:
            end_scope(holder, self._outer_depth, kind is not None)
        except BaseException:
            # A signal handler raised in the middle. Nothing else would finish this for a lasting greenlet.
            end_scope(holder, self._outer_depth, True)
            raise

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a scope belongs to a greenlet or thread, so it cannot decorate an async function")

        def call(*args: Any, **kwargs: Any) -> Any:
            with Scope():
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with Scope():
                return (yield from function(*args, **kwargs))

        return cast(F, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


@overload
def scope() -> Scope: ...
@overload
def scope(function: F, /) -> F: ...
def scope(function: F | None = None, /) -> Scope | F:
    """A unit of work. Leases that `current()` takes inside it end with it. Scopes nest.

    Use it as `with scope():`, `@scope()` or `@scope`.
    """
    return Scope() if function is None else Scope()(function)
