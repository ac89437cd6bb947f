"""A failover in the middle of a batch, a choice of servers, and routers."""

import contextlib

import pytest
from pymongo import ReadPreference
from pymongo.errors import AutoReconnect, DuplicateKeyError

import greenpool
from tests.batch.support import finds, inserts, outcomes_in_turn, outcomes_together, settle, start, together
from tests.mongo.support import PlainClient
from tests.support import Holding, Task, eventually, green
from tools.servers import ReplicaSet, sharded_cluster

pytestmark = green


@pytest.fixture(scope="module")
def servers():
    with ReplicaSet(2, "pair") as pair:
        yield pair


def test_a_failover_in_the_middle_of_a_batch(servers, name, seen):
    items = greenpool.MongoClient(servers.url, batch=True, w=2, event_listeners=[seen])[name].items
    items.insert_one({"_id": 3})
    old = servers.primary()
    # The server writes two documents at a time, and stops before the third pair.
    old.run("setParameter", internalInsertMaxBatchSize=2)
    stop = {"nss": items.full_name}
    before = old.run("configureFailPoint", "hangDuringBatchInsert", mode={"skip": 2}, data=stop)["count"]
    tasks = start(lambda n: items.insert_one({"_id": n}), range(10))
    old.run("waitForFailPoint", "hangDuringBatchInsert", timesEntered=before + 1, maxTimeMS=20_000)
    with PlainClient(old.url, directConnection=True) as direct:
        assert 1 < direct[name].items.count_documents({}) < 10
    stepping_down = Task(old.run, "replSetStepDown", 60, secondaryCatchUpPeriodSecs=30)
    eventually(lambda: not old.run("hello")["isWritablePrimary"])
    old.run("configureFailPoint", "hangDuringBatchInsert", mode="off")
    with contextlib.suppress(AutoReconnect):
        stepping_down.result(60)
    errors = [type(task.join(60).error) for task in tasks]
    assert errors == [DuplicateKeyError if n == 3 else type(None) for n in range(10)]
    assert inserts(seen) == [None, 10, 10] and servers.primary() is not old
    assert together(items.find_one, range(10)) == [{"_id": n} for n in range(10)]


def test_a_batch_uses_the_socket_that_it_queued_for(servers, name, seen):
    client = greenpool.MongoClient(
        servers.url, batch=True, w=2, maxPoolSize=1, localThresholdMS=60_000, event_listeners=[seen]
    )
    items = client[name].get_collection("items", read_preference=ReadPreference.NEAREST)
    items.insert_many({"_id": n} for n in range(3))
    eventually(lambda: client.secondaries)
    together(items.find_one, range(2))

    def use_both(client):
        for preference in (ReadPreference.PRIMARY, ReadPreference.SECONDARY):
            client.admin.command("ping", read_preference=preference)

    for _ in range(5):
        seen.events.clear()
        holding = Holding(greenpool.get_pool(client), use_both)
        tasks = start(items.find_one, range(3))
        settle()
        queued_at = [
            each.address
            for b in client._greenpool_pool.local_pools().values()
            for each in b.server_pools
            if each.queue.waiters
        ]
        holding.finish()
        assert [task.result() for task in tasks] == [{"_id": n} for n in range(3)]
        assert finds(seen) == [3] and [event.connection_id for event in seen.named("find")] == queued_at


def test_lone_calls_follow_their_own_read_preference(servers, name, seen):
    client = greenpool.MongoClient(servers.url, w=2, event_listeners=[seen])
    client[name].items.insert_many({"_id": n} for n in range(3))
    eventually(lambda: client.secondaries)
    for preference in [ReadPreference.PRIMARY, ReadPreference.SECONDARY, ReadPreference.PRIMARY_PREFERRED] * 2:
        items = client[name].get_collection("items", read_preference=preference)
        seen.events.clear()
        assert len(list(items.find(batch_size=2))) == items.count_documents({}) == 3 and items.find_one()
        items.delete_one({"_id": -1})
        on_primary = [event.connection_id == client.primary for event in seen.events]
        assert on_primary == [preference != ReadPreference.SECONDARY] * 4 + [True]


def test_a_sharded_collection(name, seen):
    with sharded_cluster(routers=1) as (router,), PlainClient(router.url) as plain:
        router.run("shardCollection", f"{name}.items", key={"region": 1})
        items = greenpool.MongoClient(router.url, batch=True, event_listeners=[seen])[name].items
        documents = [{"_id": 1, "region": 1}, {"_id": 1, "region": 1}, {"_id": 2, "region": [1, 2]}, {"_id": "a"}]
        expected = outcomes_in_turn(plain[name].items.insert_one, documents)
        plain[name].items.delete_many({})
        assert outcomes_together(items.insert_one, documents) == expected
        assert [each[0] for each in expected] == ["returned", "raised", "raised", "returned"]
        ids = [1, 2, "a"]
        assert outcomes_together(items.find_one, ids) == outcomes_in_turn(plain[name].items.find_one, ids)
        assert (inserts(seen), finds(seen)) == ([4], [3])
        greenpool.get_pool(items.database.client).close()
