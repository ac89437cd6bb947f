"""What the tests of Django's backend and of SQLAlchemy's pool have in common."""

import contextlib
import io
import random
import threading
from collections import Counter

import prometheus_client

import greenpool
from greenpool.metrics import prometheus
from tests.support import PATIENCE, Timeout, eventually, pause, run_all

ECHO = "SELECT CAST({} AS text) FROM pg_sleep({})"


class Deadline(Exception):
    """A timeout that is an ordinary exception, as Celery's soft limit is."""


def sessions(postgres_admin, name):
    """How many connections of this application the server has."""
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
    return postgres_admin.execute(query, [name]).fetchone()[0]


def until_sleeping(postgres_admin, name):
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s AND wait_event = 'PgSleep'"
    eventually(lambda: postgres_admin.execute(query, [name]).fetchone()[0])


def terminate(postgres_admin, name):
    query = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = %s"
    postgres_admin.execute(query, [name])


def report():
    greenpool.report(text := io.StringIO())
    return text.getvalue()


def metrics():
    prometheus.install(registry := prometheus_client.CollectorRegistry())
    try:
        return prometheus_client.generate_latest(registry).decode()
    finally:
        prometheus.uninstall(registry)


def only_pool():
    (stats,) = greenpool.stats().values()
    return stats


def all_at_once(count, hold):
    """What `count` callers get from the context manager `hold()`, none of which leaves before all are in."""
    arrived, everybody = [], threading.Event()

    def call(_):
        with hold() as value:
            arrived.append(value)
            if len(arrived) == count:
                everybody.set()
            assert everybody.wait(PATIENCE)

    run_all(count, call)
    return arrived


def storm_of_nested_timeouts(echo, tolerated=()):
    """The outer timeout often lands in the clean-up after the inner one. Every reply must be the caller's own."""
    chance, counts = random.Random(1), Counter()

    def rage(number):
        while min(counts["replies"], counts["timeouts"]) < 40:
            token, inner = f"{number}-{chance.getrandbits(40)}", chance.choice((0.002, 0.01, 0.03, 1))
            kinds = [chance.choice((None, Deadline())) for _ in range(2)]
            try:
                with Timeout(inner + chance.uniform(0, 0.002), kinds[0]), Timeout(inner, kinds[1]):
                    reply = echo(token, chance.choice((0, 0, 0.005, 0.02)))
            except (Timeout, Deadline, *tolerated):
                counts["timeouts"] += 1
            else:
                assert reply == token
                counts["replies"] += 1
            pause(0.001)

    run_all(10, rage, timeout=100)


@contextlib.contextmanager
def listening(signal, receiver):
    signal.connect(receiver)
    try:
        yield
    finally:
        signal.disconnect(receiver)
