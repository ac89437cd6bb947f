import contextlib
import socket
import struct

import pytest

import greenpool
from greenpool import MongoClient, get_pool
from tests.mongo.support import PlainClient, failing, spawn_and_fail
from tests.support import Task, eventually, run_all, until_stats
from tools.servers import HOST, sharded_cluster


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


def begin(things):
    session = things.database.client.start_session()
    session.start_transaction()
    things.update_one({}, {"$inc": {"n": 5}}, session=session)
    return session


def test_an_abandoned_transaction_is_ended_through_its_router(things):
    things.insert_one({"_id": 1, "n": 0})
    session = spawn_and_fail(lambda: begin(things), "kill")
    assert Task(things.find_one_and_update, {}, {"$inc": {"n": 1}}).result()["n"] == 0
    assert session.in_transaction


def test_leases_over_two_routers_do_not_deadlock_under_a_cap(things):
    greenpool.configure(max_connections=2)

    def work(_):
        with get_pool(things.database.client).lease():
            return [things.find_one() for _ in range(10)]

    assert run_all(12, work, timeout=20) == [[None] * 10] * 12


@pytest.fixture
def balanced(routers, name):
    """A collection behind a load balancer, which tells the router of each client in a PROXY v2 header."""

    def relay(source, sink):
        with contextlib.suppress(OSError, EOFError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def forward(client, port):
        with client, socket.create_connection((HOST, routers[0].balancer_port)) as router:
            addresses = socket.inet_aton(HOST) * 2 + struct.pack("!HH", port, routers[0].balancer_port)
            router.sendall(b"\r\n\r\n\x00\r\nQUIT\n\x21\x11" + struct.pack("!H", len(addresses)) + addresses)
            replies = Task(relay, router, client)
            relay(client, router)
            replies.join()

    def accept():
        while True:
            client, (_, port) = listener.accept()
            Task(forward, client, port)

    with socket.create_server((HOST, 0)) as listener:
        accepting = Task(accept)
        client = MongoClient(HOST, listener.getsockname()[1], loadBalanced=True, maxPoolSize=2, appname=name)
        client[name].things.insert_many({} for _ in range(20))
        yield client[name].things
        accepting.interrupt()
        accepting.join()


def test_behind_a_load_balancer_cursors_and_transactions_keep_their_connections(balanced):
    client = balanced.database.client
    pool = get_pool(client)
    next(cursor := balanced.find(batch_size=2))
    with client.start_session() as session, session.start_transaction():
        balanced.insert_one({}, session=session)
        assert pool.stats().in_use == 2
        assert len(list(cursor)) == 19
    until_stats(pool, in_use=0)
    assert balanced.count_documents({}) == 21


def test_behind_a_load_balancer_an_abandoned_transaction_frees_its_connection(balanced):
    session = spawn_and_fail(lambda: begin(balanced), "kill")
    until_stats(get_pool(balanced.database.client), in_use=0)
    session.end_session()
    assert balanced.count_documents({"n": 5}) == 0


def test_ending_a_session_survives_the_closing_of_its_pinned_connection(balanced, routers, name):
    session = begin(balanced)
    stall = {"times": 1, "blockConnection": True, "blockTimeMS": 1500}
    with PlainClient(routers[0].url) as admin, failing(admin, name, ["abortTransaction"], **stall) as entered:
        ending = Task(session.end_session)
        entered()
        session._abandon("the pool must close its connection now")
        ending.result()
    assert balanced.count_documents({"n": 5}) == 0
