import pytest

from greenpool import MongoClient, get_pool
from tests.support import Task, eventually, run_all, until_stats
from tools.servers import sharded_cluster


@pytest.fixture(scope="module")
def routers():
    with sharded_cluster(2) as started:
        yield started


@pytest.fixture
def things(routers, name):
    client = MongoClient([router.address for router in routers], maxPoolSize=2, localThresholdMS=10_000)
    eventually(lambda: len(client.nodes) == 2)
    return client[name].create_collection("things")


def test_leases_and_transactions_over_two_routers_do_not_deadlock(things):
    client = things.database.client
    pool = get_pool(client)

    def transact(number):
        with client.start_session() as session:
            session.with_transaction(lambda _: [things.insert_one({"by": number}, session=session) for _ in range(2)])

    def work(number):
        for _ in range(3):
            transact(number)
            with pool.lease():
                routers = {client.admin.command("serverStatus")["pid"] for _ in range(4)}
                transact(number)
        return routers

    assert len(set().union(*run_all(12, work))) == 2
    assert things.count_documents({}) == 12 * 3 * 4
    until_stats(pool, in_use=0, leases=0)
    assert pool.stats().open <= 4


def test_an_abandoned_transaction_is_ended_through_its_router(things):
    things.insert_one({"_id": 1, "n": 0})
    session = things.database.client.start_session()
    Task(lambda: (session.start_transaction(), things.update_one({}, {"$inc": {"n": 5}}, session=session))).result()
    assert Task(things.find_one_and_update, {}, {"$inc": {"n": 1}}).result()["n"] == 0
