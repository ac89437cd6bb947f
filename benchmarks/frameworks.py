"""Django's backend and SQLAlchemy's FairPool under gevent, each beside the framework's own pool."""

from tools.runtimes import patch

patch("gevent")

from functools import partial

import django
import gevent
import sqlalchemy
from django.conf import settings
from django.db import connections

from benchmarks.harness import QUICK, Table, cpu_for_each, in_turn
from greenpool.adapters.sqlalchemy import FairPool
from tools.postgres import SUPERUSER, Postgres
from tools.servers import HOST

SIZE, GREENLETS = 10, 200
CHECKOUTS = 2_000 if QUICK else 40_000


def django_checkout(alias, hold=None):
    """Django finds the greenlet's wrapper at each use. That costs the same on both, so it is done once."""
    wrapper = connections[alias]

    def turn():
        wrapper.ensure_connection()
        if hold:
            hold()
        wrapper.close()

    return turn


def django_query(alias):
    def turn():
        with connections[alias].cursor() as cursor:
            cursor.execute("SELECT 1")
            cursor.fetchone()
        connections[alias].close_if_unusable_or_obsolete()

    return turn


def engine_checkout(engine, hold=None):
    def turn():
        connection = engine.pool.connect()
        if hold:
            hold()
        connection.close()

    return turn


def engine_query(engine):
    def turn():
        with engine.connect() as connection:
            connection.exec_driver_sql("SELECT 1").scalar()

    return turn


def measure(make_turn, times, greenlets):
    """Each greenlet makes a turn of its own, and repeats it."""

    def repeat():
        turn = make_turn()
        for _ in range(each):
            turn()

    each = max(times // greenlets, 1)
    return cpu_for_each(repeat, greenlets, greenlets) / each


def compare(table, framework, peer, contenders, checkout, query):
    crowd = f"{GREENLETS} greenlets over {SIZE} connections"
    for title, make_turn, times, greenlets in (
        ("checkout and return", checkout, CHECKOUTS, 1),
        (f"checkout, yield and return, {crowd}", partial(checkout, hold=gevent.sleep), CHECKOUTS // 2, GREENLETS),
        ("`SELECT 1`", query, CHECKOUTS // 20, 1),
        (f"`SELECT 1`, {crowd}", query, CHECKOUTS // 10, GREENLETS),
    ):
        runs = {name: partial(measure, partial(make_turn, each), times, greenlets) for name, each in contenders.items()}
        for each in contenders.values():
            measure(partial(query, each), GREENLETS, GREENLETS)  # opens the connections
        cpu = in_turn(runs)
        table.add(f"{framework}: {title}, client CPU", "µs", cpu["ours"], cpu["theirs"], peer)


def main() -> None:
    with Postgres() as server, Table("frameworks", "Django and SQLAlchemy") as table:
        database = {"NAME": "postgres", "USER": SUPERUSER, "HOST": HOST, "PORT": server.port}
        database["OPTIONS"] = {"pool": {"min_size": SIZE, "max_size": SIZE}}
        settings.configure(
            DATABASES={
                "default": {"ENGINE": "django.db.backends.postgresql", **database},
                "checked": {"ENGINE": "django.db.backends.postgresql", "CONN_HEALTH_CHECKS": True, **database},
                "ours": {"ENGINE": "greenpool.adapters.django.postgresql", **database},
            }
        )
        django.setup()
        compare(table, "Django", "Django's pool", {"ours": "ours", "theirs": "default"}, django_checkout, django_query)
        turns = {alias: partial(django_checkout, alias) for alias in ("ours", "checked")}
        cpu = in_turn({alias: partial(measure, turn, CHECKOUTS // 10, 1) for alias, turn in turns.items()})
        title = "Django: checkout of a connection known to be open, client CPU"
        table.add(title, "µs", cpu["ours"], cpu["checked"], "Django's pool with `CONN_HEALTH_CHECKS`")
        for alias in connections:
            connections[alias].close_pool()

        url = server.url.replace("postgresql", "postgresql+psycopg")
        engines = {
            name: sqlalchemy.create_engine(url, poolclass=kind, pool_size=SIZE, max_overflow=0)
            for name, kind in (("ours", FairPool), ("theirs", sqlalchemy.QueuePool))
        }
        compare(table, "SQLAlchemy", "`QueuePool`", engines, engine_checkout, engine_query)
        for engine in engines.values():
            engine.dispose()


if __name__ == "__main__":
    main()
