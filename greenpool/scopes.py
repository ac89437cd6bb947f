"""Scopes: units of work whose end returns the leases taken in them."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast, overload

from greenpool.holders import Holder, current_holder
from greenpool.native import LOCK

F = TypeVar("F", bound=Callable[..., Any])


def end_scope(holder: Holder, outer_depth: int, interrupted: bool, inline: bool = True) -> None:
    """End the scope that was opened by raising `holder.depth` above `outer_depth`, and any left inside it."""
    if holder.generators:
        outer_depth = _end_generators(holder, holder.generators, outer_depth)
    if holder.depth > outer_depth:
        holder.depth = outer_depth
    if holder.claims:
        holder.end_claims(outer_depth, interrupted, inline)


def _end_generators(holder: Holder, scopes: dict[int, object], outer_depth: int) -> int:
    """Returns the depth to go back to, which is less if scopes further out were only waiting for this one."""
    for depth in list(scopes):
        if depth > outer_depth and scopes.pop(depth) is not None:
            _condemn(holder, outer_depth)  # a generator that is still suspended may go on using them
    while scopes.get(outer_depth, True) is None:
        del scopes[outer_depth]
        outer_depth -= 1
    return outer_depth


def _condemn(holder: Holder, outer_depth: int) -> None:
    """Have these leases' connections closed when they end."""
    for claim in list(holder.claims.values()):
        if claim.depth > outer_depth and claim.lane.source.exclusive:
            claim.broken = True


class Scope:
    """A context manager and a decorator. Make one with `scope()`."""

    _holder: Holder | None = None

    def __enter__(self) -> None:
        if self._holder is not None:
            raise RuntimeError("this scope is already open; call greenpool.scope() for each block")
        holder = current_holder()
        self._holder, self._outer_depth = holder, holder.depth
        holder.depth += 1
        self._in_generator = sys._getframe(1).f_code.co_flags & inspect.CO_GENERATOR
        if self._in_generator:
            holder.generators = holder.generators or {}
            holder.generators[holder.depth] = self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        holder, self._holder = self._holder, None
        assert holder is not None
        if self._in_generator and not self._may_end(holder, kind):
            return
        try:
            end_scope(holder, self._outer_depth, kind is not None)
        except BaseException:
            # A signal handler raised in the middle. Nothing else would finish this for a lasting greenlet.
            end_scope(holder, self._outer_depth, True)
            raise

    def _may_end(self, holder: Holder, kind: type[BaseException] | None) -> bool:
        """Generators end in any order, and the collector may end one at any moment, in any greenlet."""
        scopes, depth = holder.generators or {}, self._outer_depth + 1
        if scopes.get(depth) is not self:
            return False  # it ended with a scope further out, and its depth may be another's by now
        scopes[depth] = None
        if kind is not GeneratorExit:
            return kind is not None or holder.depth == depth

        def end() -> None:
            if holder.depth == depth and scopes.get(depth, True) is None:
                end_scope(holder, depth - 1, True, inline=False)

        _condemn(holder, depth - 1)
        if LOCK._is_owned() and holder.home is not None:  # type: ignore[attr-defined]
            holder.home.later(end)  # the collector has cut into some other accounting
        else:
            end()
        return False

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
