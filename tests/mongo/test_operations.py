"""What works without greenpool works with it."""

import gc
import logging

import gridfs
import pytest
from pymongo import CursorType, monitoring
from pymongo.errors import AutoReconnect, DuplicateKeyError

from greenpool import MongoClient, get_pool
from tests.mongo.support import Commands, PlainClient, connection_id, failing
from tests.support import Task, eventually, run_all, until_stats
from tools.servers import HOST, free_port


@pytest.fixture
def numbers(connect, name):
    collection = connect(maxPoolSize=2)[name].numbers
    collection.insert_many({"_id": number} for number in range(100))
    return collection


def pool_of(collection):
    return get_pool(collection.database.client)


def open_cursors(admin):
    return admin.admin.command("serverStatus")["metrics"]["cursor"]["open"]["total"]


@pytest.mark.parametrize("kind", [CursorType.NON_TAILABLE, CursorType.EXHAUST])
def test_cursors_of_many_greenlets_each_read_everything(numbers, kind):
    results = run_all(20, lambda _: [each["_id"] for each in numbers.find(cursor_type=kind, batch_size=7)])
    assert results == [list(range(100))] * 20
    until_stats(pool_of(numbers), in_use=0)


def test_a_lease_whose_socket_is_busy_with_an_exhaust_cursor_borrows_another(numbers):
    with pool_of(numbers).lease() as client:
        own = connection_id(client)
        cursor = numbers.find(cursor_type=CursorType.EXHAUST, batch_size=7)
        next(cursor)
        assert connection_id(client) != own
        assert len(list(cursor)) == 99
        assert connection_id(client) == own


def test_an_exhaust_cursor_outlives_the_greenlet_and_lease_that_opened_it(numbers):
    def begin():
        with pool_of(numbers).lease():
            cursor = numbers.find(cursor_type=CursorType.EXHAUST, batch_size=7)
            next(cursor)
            return cursor

    cursor = Task(begin).result()
    run_all(5, lambda number: numbers.find_one(number))
    assert len(list(cursor)) == 99
    until_stats(pool_of(numbers), in_use=0)


@pytest.mark.parametrize("kind", [CursorType.NON_TAILABLE, CursorType.EXHAUST])
def test_abandoned_cursors_leak_nothing_on_either_side(numbers, admin, kind):
    before = open_cursors(admin)
    for _ in range(6):
        next(numbers.find(cursor_type=kind, batch_size=2))
        gc.collect()
    until_stats(pool_of(numbers), in_use=0)
    eventually(lambda: open_cursors(admin) <= before)


def test_transactions_commit_and_abort(numbers):
    client = numbers.database.client

    def write(number):
        with client.start_session() as session:
            session.with_transaction(lambda _: numbers.update_one({"_id": 0}, {"$inc": {"n": 1}}, session=session))
            with pytest.raises(DuplicateKeyError), session.start_transaction():
                numbers.insert_one({"_id": 1000 + number}, session=session)
                numbers.insert_one({"_id": 1000 + number}, session=session)

    run_all(6, write)
    assert numbers.find_one(0)["n"] == 6
    assert numbers.count_documents({}) == 100


def test_a_session_is_causally_consistent(connect, name):
    client = connect(event_listeners=[commands := Commands()])
    with client.start_session() as session:
        client[name].things.insert_one({}, session=session)
        written = session.operation_time
        client[name].things.find_one(session=session)
    assert commands.named("find")[0].command["readConcern"]["afterClusterTime"] == written


def test_gridfs(numbers):
    bucket = gridfs.GridFSBucket(numbers.database, chunk_size_bytes=1000)

    def round_trip(number):
        content = bytes([number]) * 10_000
        return bucket.open_download_stream(bucket.upload_from_stream(str(number), content)).read() == content

    assert run_all(8, round_trip) == [True] * 8


def test_a_list_of_hosts_with_one_that_is_down(mongo):
    client = MongoClient([f"{HOST}:{free_port()}", mongo.hosts], replicaSet=mongo.name)
    assert client.admin.command("ping")["ok"]
    assert client.primary == client.address == (HOST, mongo.members[0].port)
    assert client.nodes == {client.primary}
    assert client.is_primary
    assert client.topology_description.replica_set_name == mongo.name


def test_a_read_is_retried_and_a_lease_gets_a_new_socket(connect, admin, name):
    client = connect()
    with get_pool(client).lease():
        first = connection_id(client)
        with failing(admin, name, ["find"], times=1, closeConnection=True):
            assert client[name].things.find_one() is None
        assert first != connection_id(client) == connection_id(client)
        with failing(admin, name, ["ping"], times=1, closeConnection=True), pytest.raises(AutoReconnect):
            client.admin.command("ping")


def recorder(kind):
    """A listener of this kind that keeps the names of its events."""
    methods = {
        name: lambda self, event: self.names.append(type(event).__name__) for name in vars(kind) if name[0] != "_"
    }
    return type("Recorder", (kind,), {**methods, "names": []})()


@pytest.mark.parametrize(
    "kind",
    [
        monitoring.CommandListener,
        monitoring.ConnectionPoolListener,
        monitoring.ServerListener,
        monitoring.TopologyListener,
    ],
)
def test_listeners_hear_what_they_would_from_pymongo(mongo, name, kind):
    theirs, ours = recorder(kind), recorder(kind)
    for client in (
        PlainClient(mongo.url, event_listeners=[theirs]),
        MongoClient(mongo.url, event_listeners=[ours], persistent=False),
    ):
        with client:
            client[name].things.find_one()
    if kind in (monitoring.CommandListener, monitoring.ConnectionPoolListener):
        assert ours.names == theirs.names != []
    else:
        eventually(lambda: len(set(ours.names)) == 3)  # opened, changed, closed


def test_pymongos_connection_log_goes_on(connect, caplog):
    caplog.set_level(logging.DEBUG, "pymongo.connection")
    connect().admin.command("ping")
    assert "Connection checked out" in caplog.text
    assert "Connection checked in" in caplog.text


def test_operations_leave_nothing_for_the_collector(numbers):
    """Garbage in cycles would make it run often, which costs a server with many greenlets a sixth of its speed."""
    gc.collect()
    gc.disable()
    try:
        for number in range(500):
            numbers.find_one(number)
            with pool_of(numbers).lease():
                numbers.find_one(number)
        assert gc.collect() < 400
    finally:
        gc.enable()
