"""Decides which result backend each greenlet of an installed app gets."""

from collections.abc import Mapping

from celery import Celery
from celery.app import backends
from celery.backends.base import Backend
from celery.exceptions import ImproperlyConfigured

from greenpool.adapters.celery import seam
from greenpool.settings import UNLIMITED, Settings

# By name, because a program without Redis has no redis-py. A subclass may make its own connections.
_POOLED = {("celery.backends.redis", "RedisBackend"), ("celery.backends.redis", "SentinelBackend")}


def configure(app: Celery, pooled: bool, suffix: object, settings: Mapping[str, object]) -> None:
    """A later call without options leaves an earlier one's in force."""
    options = dict(settings) if suffix is None else {"suffix": suffix, **settings}
    try:
        if options and not pooled:
            raise TypeError(f"{', '.join(options)} cannot be given with pool_results=False")
        Settings(max_size=UNLIMITED).updated(settings)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(str(error)) from None
    if options or not pooled or "_get_backend" not in vars(app):
        app._get_backend = BackendFactory(app, options if pooled else None)


class BackendFactory:
    """Stands in for `app._get_backend`, which Celery calls once in each greenlet or thread."""

    def __init__(self, app: Celery, options: Mapping[str, object] | None) -> None:
        self._app, self._options = app, options
        self._known: tuple[object, Backend | None] = None, None  # the app's settings, and the backend to copy for them

    def __call__(self) -> Backend:
        app = self._app
        name, changes = app.backend_cls or app.conf.result_backend, app.conf.changes
        if self._known[0] != (name, changes):
            made = (name, dict(changes)), self._pooled(*backends.by_url(name, app.loader))
            if self._known[0] != made[0]:  # another thread may have been quicker
                self._known = made
        original = self._known[1]
        if original is not None and original.connects_as_celery_does():
            return original.copy()
        return type(app)._get_backend(app)

    def _pooled(self, kind: type, url: str | None) -> Backend | None:
        app = self._app
        has_own_way = type(app)._get_backend is not Celery._get_backend
        if self._options is None or has_own_way or (kind.__module__, getattr(kind, "__name__", "")) not in _POOLED:
            return None
        seam.require(seam.REDIS_USES)
        from greenpool.adapters.celery import results

        return getattr(results, kind.__name__)(app=app, url=url, options=self._options)
