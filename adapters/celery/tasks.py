"""Gives each task a scope."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType

import billiard.pool
from celery import Task
from celery.app import trace

from greenpool import scope
from greenpool.frameworks import ScopeHandle, note_interruption, open_scope

Tracer = Callable[..., trace.trace_ok_t]

_task_scope: ContextVar[ScopeHandle] = ContextVar("greenpool_task_scope")


def register() -> None:
    # Signals will not do: a time limit skips the receivers of `task_postrun`. Nor will a base class,
    # which tasks can replace.
    trace.build_tracer = scope_tracers(trace.build_tracer)
    if consumer := sys.modules.get("celery.worker.consumer.consumer"):
        vars(consumer)["build_tracer"] = scope_tracers(consumer.build_tracer)
    Task.__call__ = _scope_direct_calls(Task.__call__)
    billiard.pool.soft_timeout_sighandler = _count_as_throw(billiard.pool.soft_timeout_sighandler)


class _Failure(trace.TraceInfo):  # type: ignore[misc]
    """Celery makes one as soon as a task's body has raised, and then swallows the exception."""

    __slots__ = ()

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Now, so that `on_failure` and the result backend get no connection with a reply unread.
        _task_scope.get().release(failed=True)


def scope_tracers(build_tracer: Callable[..., Tracer]) -> Callable[..., Tracer]:
    """A tracer runs a task with its signals and handlers, both in a worker and for `apply()`."""

    @functools.wraps(build_tracer)
    def build(*args: object, **options: object) -> Tracer:
        run = build_tracer(*args, **{"Info": _Failure, **options})

        def run_in_scope(uuid: str, args: object, kwargs: object, request: object = None) -> trace.trace_ok_t:
            task_scope = open_scope()
            outer = _task_scope.set(task_scope)
            try:
                outcome = run(uuid, args, kwargs, request)
                task_scope.close(outcome.info is not None)
            except BaseException:
                task_scope.close(True)
                raise
            finally:
                _task_scope.reset(outer)
            return outcome

        return run_in_scope

    return build


def _scope_direct_calls(call: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(call)
    def call_in_scope(task: Task, /, *args: object, **kwargs: object) -> object:
        if not task.request.called_directly:
            return call(task, *args, **kwargs)  # a base class's `__call__`, inside the tracer's scope
        with scope():
            return call(task, *args, **kwargs)

    return call_in_scope


def _count_as_throw(handler: Callable[..., object]) -> Callable[..., object]:
    """Tasks catch the soft limit's exception. It may have cut a reply short, like one thrown into a greenlet."""

    def handle(number: int, frame: FrameType | None) -> None:
        note_interruption()
        handler(number, frame)

    return handle
