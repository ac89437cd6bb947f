"""A Celery that has changed what the adapter relies on is refused by name."""

import importlib

import billiard.pool
import celery
import pytest
from celery.app import trace
from celery.backends import redis

from greenpool.adapters.celery import install, seam


@pytest.mark.parametrize(
    ("owner", "name", "value", "named"),
    [
        (celery, "__version__", "5.4.0", "Celery 5.4.0"),
        (celery, "__version__", "6.0.0", "Celery 6.0.0"),
        (trace, "build_tracer", lambda name, task: None, "build_tracer"),
        (celery.Celery, "_get_backend", lambda self, url: None, "_get_backend"),
        (billiard.pool, "soft_timeout_sighandler", None, "soft_timeout_sighandler"),
    ],
)
def test_the_import_fails(monkeypatch, owner, name, value, named):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(ImportError, match=f"greenpool does not support .*{named}"):
        importlib.reload(seam)


def test_a_changed_redis_backend_fails_only_an_app_that_uses_it(monkeypatch):
    monkeypatch.delattr(redis.ResultConsumer, "_reconnect_pubsub")
    with celery.Celery(backend="cache+memory://", set_as_current=False) as app:
        install(app)
        assert app.AsyncResult("id").state == "PENDING"
    with celery.Celery(backend="redis://", set_as_current=False) as app:
        install(app)
        with pytest.raises(ImportError, match="_reconnect_pubsub"):
            app.AsyncResult("id")
