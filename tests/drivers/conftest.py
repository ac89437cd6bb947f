import socket

import psycopg
import pytest
import redis

from tools.postgres import Postgres
from tools.servers import HOST, Redis


@pytest.fixture(scope="session")
def redis_server():
    # A blocking command times out only at one of the server's ticks.
    with Redis("--hz", "500") as server:
        yield server


@pytest.fixture(scope="session")
def redis_admin(redis_server):
    """redis-py's own client, to look at the server from outside."""
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as client:
        yield client


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_admin(postgres):
    """psycopg's own connection, to look at the server from outside."""
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def silent_port():
    """It takes connections, and never says a word."""
    with socket.create_server((HOST, 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def table(postgres_admin, name):
    """An empty table of numbers, and what has been committed to it."""

    class Table(str):
        def rows(self):
            return [number for (number,) in postgres_admin.execute(f"SELECT n FROM {self} ORDER BY n")]

    postgres_admin.execute(f"CREATE TABLE {name} (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    return Table(name)
