import socket

import pytest
from pymongo import ReadPreference
from pymongo.errors import ConnectionFailure, PyMongoError, ServerSelectionTimeoutError

from greenpool import MongoClient, get_pool
from tests.mongo.support import failing
from tests.support import Task, eventually, run_all
from tools.load import Connects, Load
from tools.servers import HOST, Mongod, ReplicaSet, wait_until


@pytest.fixture(scope="module")
def standalone():
    with Mongod() as server:
        yield server


@pytest.fixture(scope="module")
def trio():
    with ReplicaSet(3) as servers:
        wait_until(lambda: sum(each.run("hello")["secondary"] for each in servers.members) == 2, "two secondaries")
        yield servers


def test_a_restart_under_load_fails_no_read_and_reconnects_each_socket_once(standalone):
    client = MongoClient(standalone.url, maxPoolSize=10, event_listeners=[connects := Connects()])
    with Load(client.shop.things.find_one) as load:
        connects.count = 0
        standalone.stop()
        standalone.start()
        load.flow()
    assert load.failures == []
    assert connects.count <= 2 * 10  # an attempt that the dying server refuses, and one that works


def test_after_the_server_drops_every_idle_connection_the_next_operation_works(standalone):
    client = MongoClient(standalone.url, minPoolSize=3, retryReads=False, check_after=0, heartbeatFrequencyMS=500)
    get_pool(client).wait_ready()
    standalone.stop()
    standalone.start()
    # Waits for the monitor, which has lost its own connection.
    eventually(lambda: client.topology_description.has_writable_server())
    assert len(run_all(10, lambda _: client.shop.things.find_one())) == 10


def test_secondary_reads_and_change_streams(trio, name):
    client = MongoClient(trio.url, maxPoolSize=2, w=3)
    client[name].create_collection("things")
    with client[name].things.watch() as changes:
        client[name].things.insert_one({"_id": 1})
        assert next(changes)["documentKey"] == {"_id": 1}
    secondary = client[name].with_options(read_preference=ReadPreference.SECONDARY)
    assert run_all(10, lambda _: secondary.things.find_one()) == [{"_id": 1}] * 10
    assert secondary.command("hello", read_preference=ReadPreference.SECONDARY)["secondary"]


def test_a_stepdown_and_a_killed_primary_reach_every_key_and_lose_no_write(trio, name):
    clients = [MongoClient(trio.url, suffix=number, maxPoolSize=3, w="majority") for number in range(4)]
    with Load(lambda number: clients[number % 4][name].things.insert_one({"number": number})) as load:
        first = trio.primary()
        first.run("replSetStepDown", 5, secondaryCatchUpPeriodSecs=4)
        load.flow()
        second = eventually(trio.primary)
        assert second is not first
        second.stop()
        load.flow()
    assert all(isinstance(failure, PyMongoError) for failure in load.failures)
    assert [client.primary for client in clients] == [(HOST, trio.primary().port)] * 4
    stored = [each["number"] for each in clients[0][name].things.find()]
    assert len(stored) == len(set(stored))
    assert set(stored) >= set(load.done)


@pytest.fixture
def silent_port():
    """It accepts connections, in the kernel, and never answers."""
    with socket.create_server((HOST, 0), backlog=128) as server:
        yield server.getsockname()[1]


@pytest.mark.parametrize("deadline", ["serverSelectionTimeoutMS", "timeoutMS"])
def test_a_server_that_never_answers_frees_every_caller(silent_port, deadline):
    client = MongoClient(HOST, silent_port, **{deadline: 300})
    tasks = [Task(client.admin.command, "ping") for _ in range(100)]
    # Well before the 20 s for which the monitor waits.
    assert {type(task.join(10).error) for task in tasks} == {ServerSelectionTimeoutError}


@pytest.mark.parametrize("options", [{"waitQueueTimeoutMS": 300}, {"timeoutMS": 300}, {"connect_timeout": 0.5}])
def test_a_handshake_that_never_ends_frees_every_caller(mongo, admin, name, options):
    client = MongoClient(mongo.url, appname=name, maxPoolSize=2, serverSelectionTimeoutMS=1000, **options)
    eventually(lambda: client.nodes)
    with failing(admin, name, ["isMaster", "hello"], blockConnection=True, blockTimeMS=1500):
        tasks = [Task(client.admin.command, "ping") for _ in range(2)]
        for task in tasks:  # one that waited the handshake out would succeed
            assert isinstance(task.join().error, ConnectionFailure)
