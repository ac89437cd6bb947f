import gc
import uuid

import pytest

import greenpool
from greenpool.budget import budget
from tests.support import GREEN, Factory, eventually
from tools.servers import ReplicaSet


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
    eventually(lambda: not budget.slots, timeout=5)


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


@pytest.fixture
def name():
    """For a database or an `appname` that no other test uses."""
    return f"test_{uuid.uuid4().hex[:12]}"
