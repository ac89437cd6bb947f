"""What the comparisons on the wire cannot show."""

import contextlib
import gc
import threading
import time

import pymongo
import pytest
from pymongo.errors import AutoReconnect, WaitQueueTimeoutError
from pymongo.monitoring import CommandFailedEvent

import greenpool
from greenpool.drivers.mongo.direct.attempt import Attempt
from tests.direct.recorder import Recorder
from tests.direct.support import OPERATIONS, Events, direct_commands, fill, outcome
from tests.mongo.support import Commands, PlainClient, connection_id
from tests.support import PATIENCE, Holding, Interruption, Task, green, run_all
from tools import tls
from tools.servers import HOST, Mongod


@pytest.fixture
def connect(mongo, admin, name):
    fill(admin[name].items)
    return lambda **options: greenpool.MongoClient(mongo.url, appname=name, **options)[name].items


def test_concurrent_callers_get_their_own_replies_and_sessions(connect, name):
    items = connect(maxPoolSize=3)

    def work(number):
        items.insert_one({"_id": (key := f"own{number}"), "count": 0})
        for count in range(1, 6):
            items.update_one({"_id": key}, {"$inc": {"count": 1}})
            assert items.find_one(key) == {"_id": key, "count": count}

    with direct_commands() as direct:
        run_all(20, work)
    assert len(direct) == 20 * 11


def test_the_cluster_time_is_passed_on(connect, admin, name):
    quiet, seen = connect(), Commands()
    quiet.find_one()
    with admin.start_session() as session:
        admin[name].items.insert_one({}, session=session)
    quiet.find_one()
    assert quiet.database.client._topology.max_cluster_time()["clusterTime"] >= session.operation_time
    heard = connect(event_listeners=[seen])
    heard.insert_one({})
    heard.find_one()
    before, after = (event.command["$clusterTime"]["clusterTime"] for event in seen.events)
    assert before < after


def test_a_session_that_the_server_is_about_to_forget_is_not_used(connect):
    items = connect(event_listeners=[seen := Commands()])
    items.find_one()
    items.find_one()
    (session,) = items.database.client._topology._session_pool
    session.last_use = time.monotonic() - 29.5 * 60
    items.find_one()
    first, second, third = (event.command["lsid"] for event in seen.events)
    assert first == second != third


def test_a_bad_value_does_not_cost_a_connection(connect):
    items = connect()
    own = connection_id(items.database.client)
    with pytest.raises(OverflowError):
        items.find_one({"n": 2**70})
    with pytest.raises(TypeError):
        items.update_one({}, {"$set": {"n": 1}}, upsert="yes")
    assert connection_id(items.database.client) == own


def test_a_full_pool_raises_its_timeout_and_the_write_is_not_retried(connect):
    items = connect(maxPoolSize=1, waitQueueTimeoutMS=20)
    pool = greenpool.get_pool(items.database.client)
    with pymongo.timeout(20):
        items.find_one()
    holding = Holding(pool, connection_id)
    with pytest.raises(WaitQueueTimeoutError):
        items.insert_one({})
    holding.finish()
    assert pool.stats().timeouts == 1


@pytest.fixture
def stalling(mongo, admin, name):
    """Makes a collection, and starts an operation on it whose reply never comes."""
    fill(admin[name].items)
    with contextlib.closing(Recorder(mongo.members[0].port)) as recorder:

        def start(operation, **options):
            client = greenpool.MongoClient(HOST, recorder.port, replicaSet="rs", **options)
            own, usual, held = connection_id(client), recorder.pass_on, threading.Event()
            recorder.pass_on = lambda client, reply: held.set()
            task = Task(OPERATIONS[operation], client[name].items)
            assert held.wait(PATIENCE)
            recorder.pass_on = usual
            return client[name].items, own, task

        yield start


@green
@pytest.mark.parametrize(("operation", "listens"), [("find_one", False), ("update_one", False), ("find", True)])
def test_an_interrupted_caller_leaves_no_reply_or_session_for_the_next(stalling, operation, listens):
    events = Events()
    items, own, task = stalling(operation, maxPoolSize=1, event_listeners=[events] * listens)
    task.interrupt()
    assert isinstance(task.join().error, Interruption)
    assert not items.database.client._topology._session_pool
    assert [event[1] for event in events.seen if type(event) is tuple and event[0] is CommandFailedEvent] == [
        "find"
    ] * listens
    assert items.find_one(4) == {"_id": 4, "n": 4}
    assert connection_id(items.database.client) != own


def test_a_wait_is_cancelled_when_the_monitor_gives_up_on_the_server(stalling):
    items, _, task = stalling("find_one", retryReads=False)
    (server,) = items.database.client._topology._servers.values()
    server.pool.reset(interrupt_connections=True)
    with pytest.raises(AutoReconnect, match="operation cancelled"):
        task.result()


def test_an_operation_leaves_no_cycle(connect):
    items = connect()
    items.find_one()

    def attempts():
        return sum(type(each) is Attempt for each in gc.get_objects())

    gc.disable()
    before = attempts()
    try:
        for operation in OPERATIONS.values():
            operation(items)
        assert attempts() == before
    finally:
        gc.enable()


def test_tls_and_a_server_that_stands_alone(tmp_path, name):
    certificates = tls.issue(tmp_path)
    steps = [*OPERATIONS.values(), lambda items: items.insert_one({"_id": "big", "text": "x" * 100_000})]
    steps += [lambda items: items.find_one("big")]

    def show(client):
        with client:
            fill(items := client[name].items.with_options(read_preference=pymongo.ReadPreference.NEAREST))
            seen.events.clear()
            return [outcome(step, items) for step in steps], [list(event.command) for event in seen.events]

    with Mongod(*certificates.mongod_arguments()) as server:
        options = {"tlsCAFile": certificates.ca_file, "event_listeners": [seen := Commands()]}
        theirs = show(PlainClient(server.url, **options))
        with direct_commands() as direct:
            assert show(greenpool.MongoClient(server.url, persistent=False, **options)) == theirs
    assert len(direct) == len(theirs[1])
