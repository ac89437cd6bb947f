import pytest

import greenpool
from greenpool._api.registry import registry
from greenpool.drivers.mongo.batch import traffic
from greenpool.frameworks import pools
from greenpool.runtime import records
from tests.batch.support import merge_openly
from tests.mongo.support import Commands
from tests.support import eventually


@pytest.fixture(scope="module", autouse=True)
def no_worker_left_behind():
    yield
    greenpool.close_all(timeout=1)


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Unlike `close_all`, this does not wait for the monitors, which is most of a short test's time."""
    yield
    for pool in pools():
        pool.close(timeout=1)
    every = records(traffic.AllTraffic)
    eventually(lambda: not registry.commons.limit.slots and not any(each.open for each in every.values()), timeout=5)


@pytest.fixture(autouse=True)
def merge_pairs_openly(monkeypatch):
    merge_openly(monkeypatch.setattr)


@pytest.fixture
def seen():
    return Commands()


@pytest.fixture
def connect(mongo, name, seen):
    """Makes batching clients whose commands `seen` records, and that the server can tell from others."""
    return lambda **options: greenpool.MongoClient(
        mongo.url, **{"appname": name, "batch": True, "event_listeners": [seen]} | options
    )


@pytest.fixture
def plain(admin, name):
    """A collection as PyMongo alone sees it, with the ids 0 to 19."""
    admin[name].items.insert_many({"_id": number, "square": number * number} for number in range(20))
    return admin[name].items


@pytest.fixture
def items(connect, plain, name):
    """The same collection, with batching."""
    return connect()[name].items


@pytest.fixture
def narrow(connect, plain, name):
    """The same again, over a pool of one connection."""
    return connect(maxPoolSize=1)[name].items
