import pytest

import greenpool
from tests.mongo.support import open_transactions
from tests.support import Timeout, eventually, green, spawn_linked, until_stats
from tools.storms import SIZE, Storm

pytestmark = green


@pytest.fixture
def storm(mongo, admin, name):
    url = f"mongodb://{mongo.hosts}/{name}?replicaSet={mongo.name}"
    return Storm(greenpool.MongoClient(url, maxPoolSize=SIZE), admin, Timeout, spawn_linked, seed=1)


def assert_unharmed(storm):
    assert storm.counts["timed out"] > 0
    assert (storm.counts["crossed"], storm.counts["stuck"], dict(storm.foreign)) == (0, 0, {})
    until_stats(greenpool.get_pool(storm.client), in_use=0, waiting=0)
    assert storm.lost_slots() == 0


def test_nested_timeouts_around_queries_lose_no_slot_and_cross_no_reply(storm):
    storm.queries(seconds=3)
    assert_unharmed(storm)


def test_nested_timeouts_around_inserts_lose_no_acknowledged_write(storm):
    storm.inserts(seconds=1)
    assert storm.counts["lost writes"] == 0
    assert_unharmed(storm)


def test_nested_timeouts_around_transactions_leave_none_open_or_half_done(storm, admin):
    storm.transactions(seconds=3)
    eventually(lambda: open_transactions(admin) == 0, timeout=10)
    assert storm.half_done() == 0
    assert_unharmed(storm)
