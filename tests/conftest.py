import gc
import socket
import uuid

import pytest

import greenpool
from greenpool._api.registry import registry
from tests.support import GREEN, Factory, eventually
from tools import tls
from tools.postgres import Postgres
from tools.servers import HOST, Mongod, Redis, ReplicaSet


def pytest_collection_modifyitems(config, items):
    if not GREEN:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("green")])
        items[:] = [item for item in items if not item.get_closest_marker("green")]


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_left_behind():
    yield
    greenpool.close_all(timeout=1)
    greenpool.configure(max_connections=None, max_keys=20_000, runtime=None)
    eventually(lambda: not registry.commons.limit.slots, timeout=5)


@pytest.fixture
def factory():
    return Factory()


@pytest.fixture(scope="session")
def mongo():
    """A replica set of one, so that transactions work."""
    with ReplicaSet() as servers:
        yield servers


@pytest.fixture(scope="session")
def admin(mongo):
    """PyMongo's own client, to look at the server from outside."""
    from tests.mongo.support import PlainClient

    with PlainClient(mongo.url, appname="admin") as client:
        yield client


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A MongoDB server that wants a password, and speaks TLS to those who ask for it."""
    from tests.mongo.support import PlainClient

    certificates = tls.issue(tmp_path_factory.mktemp("tls"))
    with Mongod("--auth", *certificates.mongod_arguments()) as server:
        server.run("createUser", "root", pwd="root-password", roles=["root"])
        with PlainClient(server.url, username="root", password="root-password") as server.root:
            server.ca_file = certificates.ca_file
            yield server


@pytest.fixture
def add_user(guarded, name):
    def add(user=name, password="first"):
        guarded.root.admin.command("createUser", user, pwd=password, roles=["readWriteAnyDatabase"])
        return {"username": user, "password": password}

    return add


@pytest.fixture
def name():
    """For a database or an `appname` that no other test uses."""
    return f"test_{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def redis_server():
    # A blocking command times out only at one of the server's ticks.
    with Redis("--hz", "500") as server:
        yield server


@pytest.fixture(scope="session")
def redis_admin(redis_server):
    """redis-py's own client, to look at the server from outside."""
    import redis

    with redis.Redis.from_url(redis_server.url, decode_responses=True) as client:
        yield client


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_admin(postgres):
    """psycopg's own connection, to look at the server from outside."""
    import psycopg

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
