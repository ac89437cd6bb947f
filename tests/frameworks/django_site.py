"""Aliases that a test adds to Django's settings, and a model to use them with."""

import contextlib

import django
import pytest
from django.conf import settings
from django.core import signals
from django.db import connections, models

from tools.servers import HOST

ENGINES = {"django": "django.db.backends.postgresql", "greenpool": "greenpool.adapters.django.postgresql"}

if not settings.configured:
    settings.configure(USE_TZ=True)
django.setup()


class Number(models.Model):
    n = models.IntegerField(primary_key=True)

    class Meta:
        app_label = "frameworks"
        db_table = "number"


class Database:
    def __init__(self, alias):
        self.alias = alias

    @property
    def connection(self):
        return connections[self.alias]

    @property
    def numbers(self):
        return Number.objects.using(self.alias)

    def rows(self):
        return list(self.numbers.order_by("n").values_list("n", flat=True))

    def ask(self, query, *parameters):
        with self.connection.cursor() as cursor:
            cursor.execute(query, parameters or None)
            return cursor.fetchone()[0] if cursor.description else None

    def backend(self):
        return self.ask("SELECT pg_backend_pid()")


@contextlib.contextmanager
def request():
    signals.request_started.send(None)
    try:
        yield
    finally:
        signals.request_finished.send(None)


@pytest.fixture
def engine():
    return "greenpool"


@pytest.fixture
def database(engine, postgres, postgres_admin, name):
    """`database(pool, OPTIONS={...}, ...)` adds an alias. All of a test's aliases share one empty table."""
    postgres_admin.execute(f"CREATE SCHEMA {name} CREATE TABLE number (n int PRIMARY KEY)")
    made = []

    def add(pool=True, OPTIONS=(), **more):
        options = {"application_name": name, "options": f"-c search_path={name}", **dict(OPTIONS)}
        server = {"NAME": "postgres", "USER": "postgres", "HOST": HOST, "PORT": postgres.port}
        given = {"ENGINE": ENGINES[engine], **server, "OPTIONS": options | ({} if pool is None else {"pool": pool})}
        made.append(alias := f"{name}_{len(made)}")
        connections.settings[alias] = connections.configure_settings({"default": given | more})["default"]
        return Database(alias)

    yield add
    for alias in made:
        connections[alias].close()
        connections[alias].close_pool()
        del connections[alias], connections.settings[alias]
