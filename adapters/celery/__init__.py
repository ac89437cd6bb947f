"""`install(app)`: a scope for each Celery task, a pooled Redis result backend, and a worker that tends its pools."""

import functools
from collections.abc import Mapping
from typing import Unpack

from celery import Celery
from celery.exceptions import ImproperlyConfigured

from greenpool.adapters.celery import backends, stats, tasks, worker
from greenpool.settings import SettingsKeywords

__all__ = ["install"]


def install(
    app: Celery,
    *,
    pool_results: bool = True,
    pool_acks: bool = True,
    suffix: str | int | float | Mapping[str, object] | None = None,
    **settings: Unpack[SettingsKeywords],
) -> None:
    """Give each task in this process a scope, and have `app`'s workers check, report and drain their pools.

    A Redis result backend gets a pool, with `suffix` and `settings`, unless `pool_results` is False. So do a
    green worker's acknowledgements to a Redis broker, unless `pool_acks` is False.
    Call it where the app is made. Tasks may be defined before or after, and a second call is harmless.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"app must be a Celery application, not {type(app).__name__}")
    for name, value in (("pool_results", pool_results), ("pool_acks", pool_acks)):
        if not isinstance(value, bool):
            raise ImproperlyConfigured(f"{name} must be True or False, not {type(value).__name__}")
    backends.configure(app, pool_results, suffix, settings)
    if not pool_acks:
        app.steps["consumer"].discard(worker.Acks)
    elif worker.Pools not in app.steps["worker"]:
        app.steps["consumer"].add(worker.Acks)
    app.steps["worker"].add(worker.Pools)
    _hook_celery()


@functools.cache
def _hook_celery() -> None:
    """For all apps: a child that is spawned, not forked, runs its tasks on a copy of the installed one."""
    tasks.register()
    stats.register()
    worker.register()
