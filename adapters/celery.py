"""`install(app)`: a scope for each Celery task, and a worker that looks after its pools."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import billiard.pool
from celery import Celery, Task
from celery.app import trace

from greenpool import scope
from greenpool.frameworks import current_scope, note_interruption, open_scope

from . import celery_stats, celery_worker


def install(app: Celery) -> None:
    """Give each task in this process a scope, and have `app`'s workers check, report and drain their pools.

    Call it where the app is made. Tasks may be defined before or after, and a second call is harmless.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"app must be a Celery application, not {type(app).__name__}")
    app.steps["worker"].add(celery_worker.Pools)
    _hook_celery()


@functools.cache
def _hook_celery() -> None:
    """For all apps: a child that is spawned, not forked, runs its tasks on a copy of the installed one."""
    # Signals will not do: a time limit skips the receivers of `task_postrun`. Nor will a base class,
    # which tasks can replace.
    trace.build_tracer = scope_tracers(trace.build_tracer)
    if consumer := sys.modules.get("celery.worker.consumer.consumer"):
        vars(consumer)["build_tracer"] = scope_tracers(consumer.build_tracer)
    Task.__call__ = _scope_direct_calls(Task.__call__)
    billiard.pool.soft_timeout_sighandler = _count_as_throw(billiard.pool.soft_timeout_sighandler)
    celery_stats.register()
    celery_worker.register()


class _Failure(trace.TraceInfo):  # type: ignore[misc]
    """Celery makes one as soon as a task's body has raised, and then swallows the exception."""

    __slots__ = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Now, so that `on_failure` and the result backend get no connection with a reply unread.
        if (task_scope := current_scope()) is not None:
            task_scope.release(failed=True)


def scope_tracers(build_tracer: Callable[..., Any]) -> Callable[..., Any]:
    """A tracer runs a task with its signals and handlers, both in a worker and for `apply()`."""

    @functools.wraps(build_tracer)
    def build(*args: Any, **options: Any) -> Any:
        run = build_tracer(*args, **{"Info": _Failure, **options})

        def run_in_scope(uuid: str, args: Any, kwargs: Any, request: Any = None) -> Any:
            task_scope = open_scope()
            try:
                outcome = run(uuid, args, kwargs, request)
                task_scope.close(outcome.info is not None)
            except BaseException:
                task_scope.close(True)
                raise
            return outcome

        return run_in_scope

    return build


def _scope_direct_calls(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def call_in_scope(task: Task, /, *args: Any, **kwargs: Any) -> Any:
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
