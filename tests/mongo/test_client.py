import copy
import gc
import logging
import weakref

import pymongo
import pytest
from bson.codec_options import TypeRegistry
from pymongo import ReadPreference
from pymongo.driver_info import DriverInfo
from pymongo.errors import InvalidOperation, WaitQueueTimeoutError
from pymongo.read_preferences import Secondary
from pymongo.server_api import ServerApi

import greenpool
from greenpool import MongoClient, PoolFull, PoolTimeout, get_pool
from tests.mongo.support import Commands, PlainClient, connection_id, server_connections
from tests.support import GREEN, Holding, Task, eventually, pause, queue_up, run_all, run_program, until_stats

URL = "mongodb://127.0.0.1:1/shop"  # never connected to
MONITORS = 2


def key(*args, **options):
    return get_pool(MongoClient(*args, **options))


def test_it_is_a_real_client_over_the_pool_of_its_key():
    client, pool = MongoClient(URL, suffix="reports"), get_pool(URL, suffix="reports")
    assert isinstance(client, PlainClient)
    assert get_pool(client) is get_pool(pool.client) is pool is not key(URL)
    assert pool.client is pool.client is not client
    assert client.get_default_database().name == "shop"
    assert get_pool(MongoClient[dict](URL, suffix="reports")) is pool


def test_every_spelling_of_one_option_is_one_key():
    pool = key(URL, maxPoolSize=20, retryWrites=False)
    assert pool is key(URL, retrywrites="False", maxPoolSize="20")
    assert pool is key(URL, max_size=20, retryWrites=False, connect=False)
    assert pool is key(f" {URL.replace('mongodb', 'MongoDB')}?MAXPOOLSIZE=20&retryWrites=false\n")
    assert pool.client.options.pool_options.max_pool_size == 20
    assert key("mongodb://a?appName=ann@laptop") is key("a", appname="ann@laptop")
    assert key(["b:1", "A:1"]) is key("mongodb://a:1,b:1") is key("a,b", "1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"read_preference": Secondary([{"zone": "a"}])},
        lambda: {"type_registry": TypeRegistry(fallback_encoder=str)},
        lambda: {"server_api": ServerApi("1", strict=True)},
        lambda: {"driver": DriverInfo("library", "1")},
        lambda: {"compressors": ["zlib"]},
    ],
)
def test_option_objects_count_by_value(make):
    assert key(URL, **make()) is key(URL, **make())
    assert key(URL, **make()) is not key(URL)


def test_different_option_objects_are_different_keys():
    preferences = [Secondary([{"zone": "a"}]), Secondary([{"zone": "b"}]), ReadPreference.NEAREST]
    clients = [MongoClient(URL, read_preference=each) for each in preferences]
    assert [client.read_preference for client in clients] == preferences


def test_keys_that_differ_in_their_password_are_distinct_and_show_neither(mongo, caplog):
    caplog.set_level(logging.DEBUG, "greenpool")
    clients = [MongoClient(f"mongodb://ann:{password}@{mongo.hosts}") for password in ("hunter2", "hunter3")]
    pools = [get_pool(client) for client in clients]
    assert pools[0] is not pools[1]
    with pytest.raises(pymongo.errors.OperationFailure) as caught:
        clients[0].admin.command("ping")
    shown = [clients, clients[0].db.things, pools, [(pool.key, pool.name) for pool in pools], greenpool.stats()]
    assert "hunter" not in repr(shown) + repr(caught.value) + caplog.text


def test_making_a_client_starts_nothing():
    run_program(
        """
        import greenpool
        from tests.support import running
        greenpool.MongoClient
        before = running()
        client = greenpool.MongoClient("mongodb://127.0.0.1:1", minPoolSize=5, connect=True)
        client.shop.orders.with_options()
        assert running() == before
        """
    )


def test_short_lived_callers_that_each_make_and_close_a_client_share_one(connect, admin, name):
    def visit(_):
        with connect(maxPoolSize=10) as client:
            return get_pool(client), connection_id(client)

    seen = [each for _ in range(10) for each in run_all(500 if GREEN else 30, visit)]
    assert len({pool for pool, _ in seen}) == 1
    assert len({connection for _, connection in seen}) <= 10
    assert server_connections(admin, name) <= 10 + MONITORS


def test_a_new_listener_in_each_call_leaks_nothing(connect, admin, name):
    listeners = weakref.WeakSet()

    def visit(_):
        listeners.add(listener := Commands())
        client = connect(event_listeners=[listener])
        client.admin.command("ping")
        client.close()
        assert listener.named("ping")

    for _ in range(20):
        run_all(10, visit)
    eventually(lambda: server_connections(admin, name) <= 8 + MONITORS)
    eventually(lambda: (gc.collect(), len(listeners) <= 9)[1])


def test_each_write_travels_on_its_own_keys_connection(connect, name):
    travelled = {}

    class Noting(Commands):
        def started(self, event):
            if event.command_name == "insert":
                suffix = event.command["documents"][0]["suffix"]
                travelled.setdefault(event.server_connection_id, set()).add(suffix)

    listener = Noting()

    def write(number):
        for _ in range(5):
            client = connect(suffix=number % 10, maxPoolSize=3, event_listeners=[listener])
            pause(0)
            client[name].notes.insert_one({"suffix": number % 10})

    run_all(100, write)
    assert {len(suffixes) for suffixes in travelled.values()} == {1}
    assert set().union(*travelled.values()) == set(range(10))


def test_a_lease_keeps_its_connection_to_itself(connect):
    client = connect(maxPoolSize=3)
    with get_pool(client).lease() as leased:
        assert leased is get_pool(client).client
        own = connection_id(client)
        assert own not in run_all(20, lambda _: connection_id(client))
        assert connection_id(client) == own
    until_stats(get_pool(client), in_use=0, leases=0)


def test_current_keeps_a_connection_until_the_greenlet_ends(connect):
    pool = get_pool(connect(maxPoolSize=2))
    seen = run_all(10, lambda _: {connection_id(pool.current()) for _ in range(3)})
    assert {len(ids) for ids in seen} == {1}
    until_stats(pool, in_use=0, leases=0)


def test_a_full_pool_raises_pymongos_timeout_too(connect):
    client = connect(maxPoolSize=1, waitQueueTimeoutMS=2000, max_waiting=1)
    holding = Holding(get_pool(client), connection_id)
    with pytest.raises(PoolTimeout, match="1 in use") as caught, pymongo.timeout(0.05):
        client.admin.command("ping")
    assert isinstance(caught.value, WaitQueueTimeoutError)
    assert caught.value.timeout
    with pytest.raises(PoolTimeout), pymongo.timeout(0.05), get_pool(client).lease():
        pass
    waiter = queue_up(get_pool(client), lambda _: connection_id(client))
    with pytest.raises(PoolFull):
        client.admin.command("ping")
    assert isinstance(waiter.join().error, WaitQueueTimeoutError)
    holding.finish()
    assert connection_id(client) == holding.client


def test_a_subclass_has_an_instance_of_its_own_over_the_same_pool(mongo):
    class Wrapper(MongoClient):
        def __init__(self, label, url):
            super().__init__(url, maxPoolSize=1)
            self.label = label

    first, second = Wrapper("a", mongo.url), Wrapper("b", mongo.url)
    assert (first.label, second.label) == ("a", "b")
    assert get_pool(first) is get_pool(second) is get_pool(mongo.url, max_size=1)
    assert connection_id(first) == connection_id(second)


@pytest.mark.parametrize("ending", ["close", "with", "last reference"])
def test_a_client_that_is_not_persistent_really_closes(connect, admin, name, ending):
    client = connect(persistent=False)
    assert get_pool(client) is not get_pool(connect(persistent=False))
    client.admin.command("ping")
    assert server_connections(admin, name)
    if ending == "last reference":
        del client
    else:
        client.close() if ending == "close" else client.__exit__(None, None, None)
        with pytest.raises(InvalidOperation):
            client.admin.command("ping")
    eventually(lambda: server_connections(admin, name) == 0)


def test_close_all_leaves_no_socket_greenlet_or_thread(mongo):
    run_program(
        """
        import sys, time, greenpool
        from tests.support import eventually, running
        greenpool.MongoClient, time.sleep(0.001)
        before = running()
        for _ in range(2):
            greenpool.MongoClient(sys.argv[1]).admin.command("ping")
            assert running() != before
            greenpool.close_all()
            eventually(lambda: running() == before, timeout=5)
        """,
        mongo.url,
    )


def test_wait_ready_clear_and_resize(connect):
    client = connect(minPoolSize=3, maxPoolSize=4)
    pool = get_pool(client)
    pool.wait_ready()
    assert pool.stats().open == 3
    before = set(run_all(10, lambda _: connection_id(client)))
    pool.clear()
    assert before.isdisjoint(run_all(10, lambda _: connection_id(client)))
    pool.resize(6)
    holdings = [Holding(pool, connection_id) for _ in range(6)]
    assert len({holding.client for holding in holdings}) == 6
    for holding in holdings:
        holding.finish()


def test_a_drain_lets_a_lease_finish(connect):
    client = connect()
    pool = get_pool(client)
    with pool.lease():
        own = connection_id(client)
        closing = Task(pool.close)
        eventually(lambda: "closed" in repr(pool))
        assert isinstance(Task(connection_id, client).join().error, greenpool.PoolClosed)
        assert connection_id(client) == own
    closing.result()
    assert pool.stats().open == 0


def test_closing_does_not_wait_for_a_cursor(connect, name):
    things = connect()[name].things
    things.insert_many({} for _ in range(10))
    next(cursor := things.find(cursor_type=pymongo.CursorType.EXHAUST, batch_size=2))
    Task(get_pool(things.database.client).close, timeout=100).result()
    with pytest.raises(pymongo.errors.PyMongoError):
        list(cursor)


def test_a_client_that_has_had_time_to_connect_knows_its_servers(connect, admin):
    client = connect()
    client._driver.config.made_at -= 60
    assert client.nodes == {admin.address}


def test_a_key_that_has_slept_still_knows_its_servers(connect, admin, name):
    client = connect(max_idle=0.05)
    address = client.address
    connection_id(client)
    eventually(lambda: server_connections(admin, name) == 0)
    assert client.primary == address


def test_a_key_that_is_finding_its_servers_counts_as_busy(connect):
    greenpool.configure(max_keys=2)
    errors = [task.join().error for task in [Task(lambda n: connection_id(connect(suffix=n)), n) for n in range(8)]]
    assert all(isinstance(error, PoolFull | None) for error in errors)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copying_a_client_never_disturbs_the_default_key(duplicate):
    default, client = MongoClient(), MongoClient(URL)
    assert get_pool(duplicate({"client": client})["client"]) is get_pool(duplicate(client)) is get_pool(client)
    assert get_pool(default) is get_pool("mongodb://localhost")
