"""What `close()` ends, and what it leaves."""

import threading

import pytest
from pymongo import CursorType, monitoring
from pymongo.errors import InvalidOperation

from greenpool import MongoClient, get_pool
from greenpool.drivers.mongo.seam import PoolClosedError
from tests.mongo.support import PlainClient, server_connections, twins
from tests.support import RUNTIME, Task, eventually, run_program

CLOSED = (InvalidOperation, PoolClosedError)  # older releases of PyMongo raise the second
TAILS = {
    "change stream": lambda log, wait: log.watch(max_await_time_ms=wait),
    "aggregation": lambda log, wait: log.aggregate([{"$changeStream": {}}], maxAwaitTimeMS=wait),
    "tailing cursor": lambda log, wait: log.find(cursor_type=CursorType.TAILABLE_AWAIT).max_await_time_ms(wait),
}
each_tail = pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)


@pytest.fixture
def log(admin, name):
    capped = admin[name].create_collection("log", capped=True, size=4096)
    capped.insert_one({})
    return capped


def follow(cursor, until):
    while cursor.alive:
        for document in cursor:
            if until in str(document):
                return document


def start_following(admin, name, cursor):
    """Returns once the server sees the reader wait."""
    reader = Task(follow, cursor, "last entry")
    stages = [{"$currentOp": {}}, {"$match": {"appName": name, "op": "getmore"}}]
    eventually(lambda: list(admin.admin.aggregate(stages)))
    return reader


@twins
@each_tail
def test_close_stops_a_reader(make, tail, mongo, admin, name, log):
    client = make(mongo.url, appname=name)
    reader = start_following(admin, name, tail(client[name].log, 50))
    client.close()
    assert isinstance(reader.join().error, CLOSED)


@twins
def test_close_stops_a_change_stream_that_nobody_has_read_yet(make, mongo, name, log):
    with make(mongo.url) as client:
        stream = client[name].log.watch()
    with pytest.raises(CLOSED):
        stream.try_next()
    assert not stream.alive


@twins
def test_close_leaves_the_streams_of_an_equal_client(make, mongo, admin, name, log):
    with make(mongo.url, appname=name) as reading:
        reader = start_following(admin, name, reading[name].log.watch(max_await_time_ms=50))
        make(mongo.url, appname=name).close()
        for entry in ("one more", "last entry"):
            log.insert_one({"entry": entry})
        assert reader.result()


def test_a_closed_client_keeps_its_other_cursors_and_can_watch_again(mongo, name, log):
    log.insert_many({} for _ in range(9))
    with MongoClient(mongo.url) as client:
        next(cursor := client[name].log.find(batch_size=2))
    assert len(list(cursor)) == 9
    with client[name].log.watch() as stream:
        log.insert_one({})
        assert next(stream)["operationType"] == "insert"


@each_tail
@pytest.mark.parametrize("persistent", [True, False])
def test_closing_the_pool_does_not_wait_for_a_reader(tail, persistent, mongo, admin, name, log, capsys):
    client = MongoClient(mongo.url, appname=name, persistent=persistent)
    reader = start_following(admin, name, tail(client[name].log, 60_000))
    Task(get_pool(client).close, timeout=100).result()
    assert isinstance(reader.join().error, InvalidOperation)
    assert capsys.readouterr().err == ""
    for operation in admin.admin.aggregate([{"$currentOp": {}}, {"$match": {"appName": name}}]):
        admin.admin.command("killOp", op=operation["opid"])


@twins
def test_each_call_gives_an_object_of_its_own(make, mongo):
    with make(mongo.url) as first, make(mongo.url) as second:
        first.label = "mine"
        assert (first is second, first == second, "label" in vars(second)) == (False, True, False)


@twins
@pytest.mark.parametrize("use", ["find_one", "delete_one", "aggregate"])
def test_a_session_of_an_unrelated_client_is_refused(make, use, mongo, name):
    with make(mongo.url) as client, PlainClient(mongo.url) as plain, make(mongo.url, appname=name) as other:
        for session in (plain.start_session(), other.start_session()):
            with pytest.raises(InvalidOperation, match="Can only use session with"):
                getattr(client[name].things, use)([] if use == "aggregate" else {}, session=session)


def test_a_session_works_with_any_client_of_its_key(mongo, name):
    def things():
        return MongoClient(mongo.url)[name].things

    with MongoClient(mongo.url).start_session() as session:
        session.start_transaction()
        things().insert_many([{}, {}, {}], session=session)
        assert len(list(things().find(session=session, batch_size=1))) == 3
        if hasattr(session, "bind"):
            with session.bind(end_session=False):
                assert things().count_documents({}) == 3
        assert things().count_documents({}) == 0
        session.commit_transaction()
    assert things().count_documents({}) == 3


if RUNTIME == "gevent":

    @twins
    def test_the_hub_runs_until_the_last_client_is_closed(make, mongo):
        program = """
            import sys, gevent, greenpool, pymongo
            make = getattr(sys.modules[sys.argv[2]], "MongoClient")
            first, second = make(sys.argv[1], heartbeatFrequencyMS=500), make(sys.argv[1], heartbeatFrequencyMS=500)
            for client in (first, second):
                client.admin.command("ping")
            first.close()
            assert not gevent.get_hub().join(1.2)
            second.close()
            assert gevent.get_hub().join(20)
            assert make(sys.argv[1], heartbeatFrequencyMS=500).admin.command("ping")["ok"]
        """
        run_program(program, mongo.url, make.__module__.partition(".")[0])


class Heartbeats(monitoring.ServerHeartbeatListener):
    def __init__(self):
        self.heard = threading.Semaphore(0)

    def started(self, event):
        pass

    def succeeded(self, event):
        self.heard.release()

    failed = started


@twins
@pytest.mark.green  # it is slow
def test_a_client_that_only_listens_hears_the_servers_until_it_is_closed(make, mongo, admin, name, monkeypatch):
    monkeypatch.setattr("greenpool.drivers.mongo.local.LEAST_LINGER", 0.1)
    listener = Heartbeats()
    with make(mongo.url, appname=name, event_listeners=[listener], heartbeatFrequencyMS=500, maxIdleTimeMS=50):
        for _ in range(6 if make is MongoClient else 1):  # for longer than an unused key stays awake
            assert listener.heard.acquire(timeout=20)
    eventually(lambda: server_connections(admin, name) == 0)
