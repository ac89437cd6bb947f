import gc

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import greenpool
from greenpool import PoolClosed, PoolFull, PoolTimeout
from tests.drivers.support import TimeLimit, hit_time_limit
from tests.support import RUNTIME, Holding, Task, eventually, green, run_all, run_program, until_stats
from tools import tls
from tools.servers import HOST, Redis, free_port

RETRYING = {"retry": Retry(NoBackoff(), 3), "retry_on_error": [redis.ConnectionError]}


@pytest.fixture
def connect(redis_server, name):
    return lambda **options: greenpool.get_pool(redis_server.url, client_name=name, decode_responses=True, **options)


@pytest.fixture
def on_server(redis_admin, name):
    return lambda: [each for each in redis_admin.client_list() if each["name"] == name]


def until_blocked(on_server, count):
    eventually(lambda: sum("b" in each["flags"] for each in on_server()) == count)


def expect_pristine(client, name):
    assert client.echo("next") == "next"
    info = client.client_info()
    assert (info["flags"], info["db"], info["sub"], info["multi"], info["name"]) == ("N", 0, 0, -1, name)


def test_the_client_is_redis_pys_and_operations_borrow(connect, on_server, name):
    pool = connect(max_size=3)
    client = pool.client
    assert isinstance(client, redis.Redis) and isinstance(client.connection_pool, redis.ConnectionPool)
    assert greenpool.get_pool(client) is pool and connect(max_size=3).client is client
    assert sorted(run_all(60, lambda _: client.incr(name))) == list(range(1, 61))
    assert 1 <= len(on_server()) <= 3 and pool.stats().in_use == 0
    assert client.connection_pool.max_connections == 3
    assert [count for count, _ in client.connection_pool.get_connection_count()][1] == 0


@pytest.mark.parametrize("protocol", [2, 3])
def test_pipelines_scripts_locks_and_errors_keep_the_connection(connect, name, protocol):
    pool = connect(protocol=protocol)
    client = pool.client
    assert client.pipeline().set(name, 1).incr(name).execute() == [True, 2]
    assert client.pipeline(transaction=False).incr(name).get(name).execute() == [3, "3"]
    script = client.register_script(f"return redis.call('incr', KEYS[1]) -- {name}")
    assert script(keys=[name], client=client.pipeline()).execute() == [4]
    with client.lock(f"{name}:lock"):
        assert list(client.scan_iter(f"{name}:*")) == [f"{name}:lock"]
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        client.lpop(name)
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        client.pipeline().lpop(name).get(name).execute()
    with pytest.raises(redis.DataError):
        client.set(name, None)
    assert pool.stats().created == 1


def test_watch_loses_no_update(connect, name):
    pool = connect(max_size=4)

    def add_one(pipe):
        value = int(pipe.get(name) or 0)
        pipe.multi()
        pipe.set(name, value + 1)

    run_all(30, lambda _: pool.client.transaction(add_one, name))
    assert pool.client.get(name) == "30" and pool.stats().closed == 0


@pytest.mark.parametrize("leased", [False, True])
@pytest.mark.parametrize("ending", ["reset", "collected"])
def test_a_watch_does_not_reach_the_next_holder(connect, redis_admin, name, ending, leased):
    pool = connect(max_size=1)
    pipes = [pool.client.pipeline()]
    with pool.lease() if leased else greenpool.scope():
        pipes[0].watch(name)
    if ending == "reset":
        pipes[0].reset()
    else:
        pipes.clear()
        gc.collect()
    redis_admin.set(name, "changed")
    assert pool.client.pipeline().get(name).execute() == ["changed"]


LASTING = [
    ("MULTI",),
    (b"multi",),
    ("SELECT", 3),
    ("select 3",),
    ("CLIENT SETNAME", "other"),
    ("client", b"setname", "other"),
    ("CLIENT", "NO-EVICT", "ON"),
    ("SUBSCRIBE", "news"),
    ("MONITOR",),
]


@pytest.mark.parametrize("command", LASTING, ids=str)
@pytest.mark.parametrize("piped", [False, True])
def test_session_state_does_not_reach_the_next_holder(connect, name, command, piped):
    pool = connect(max_size=1, protocol=2)
    with pool.lease() as client:
        client.execute_command("CLIENT", "ID")  # a harmless one of the same family
        if piped:
            client.pipeline(transaction=False).execute_command(*command).execute()
        else:
            client.execute_command(*command)
    expect_pristine(client, name)


def test_a_lease_keeps_its_session_state(connect, redis_admin, name):
    with connect().lease() as client:
        client.select(2)
        client.execute_command("MULTI")
        client.execute_command("SET", name, "two")
        with pytest.raises(redis.DataError):
            client.set(name, None)
        assert client.execute_command("EXEC") == ["OK"]
        assert client.get(name) == "two"
    assert client.get(name) is None


@pytest.mark.parametrize(
    "command",
    [("SELECT", 1), ("MULTI",), ("WATCH", "key"), ("AUTH", "default", "any"), ("CLIENT NO-EVICT", "ON")],
    ids=str,
)
def test_a_command_that_needs_a_lease_says_so(connect, name, command):
    client = connect(max_size=1).client
    with pytest.raises(redis.RedisError, match=rf"{command[0]} would not apply.*pool\.lease"):
        client.execute_command(*command)
    expect_pristine(client, name)


def test_a_watch_that_the_server_refused_to_end_is_not_lent(redis_server, redis_admin, name):
    redis_admin.execute_command("ACL SETUSER", name, "on", ">secret", "~*", "+@all", "-unwatch")
    client = greenpool.get_pool(redis_server.url, username=name, password="secret", max_size=1).client
    connection = client.connection_pool.get_connection()
    connection.send_packed_command(connection.pack_commands([("WATCH", name), ("UNWATCH",)]))
    connection.read_response()
    with pytest.raises(redis.ResponseError):
        connection.read_response()
    client.connection_pool.release(connection)
    redis_admin.set(name, 1)
    assert client.pipeline().get(name).execute() == [b"1"]


@pytest.mark.parametrize("leased", [False, True])
def test_a_subscription_outlives_its_maker_and_ends_with_its_object(connect, on_server, name, leased):
    pool = connect(max_size=2)
    pubsub = pool.client.pubsub()

    def subscribe():
        with pool.lease() if leased else greenpool.scope():
            pubsub.subscribe(name)
            assert pubsub.get_message(timeout=20)["type"] == "subscribe"
            assert pool.client.publish(name, "first") == 1

    Task(subscribe).result()
    assert pool.client.publish(name, "second") == 1
    assert [pubsub.get_message(timeout=20)["data"] for _ in range(2)] == ["first", "second"]
    assert pool.stats().in_use == 1
    pubsub.close()
    until_stats(pool, in_use=0, open=1)
    eventually(lambda: [each["sub"] for each in on_server()] == ["0"])


def test_a_dropped_subscription_or_pipeline_frees_its_place(connect, name):
    pool = connect(max_size=1)
    pool.client.pubsub().subscribe(name)
    gc.collect()
    pool.client.pipeline().watch(name)
    gc.collect()
    expect_pristine(pool.client, name)


def test_a_subscriber_reconnects_in_its_place(connect, on_server, redis_admin, name):
    pool = connect(max_size=1, **RETRYING)
    with pool.client.pubsub() as pubsub:
        pubsub.subscribe(name)
        assert pubsub.get_message(timeout=20)["type"] == "subscribe"
        redis_admin.client_kill_filter(_id=on_server()[0]["id"])
        assert pubsub.get_message(timeout=20)["type"] == "subscribe"
    expect_pristine(pool.client, name)


def test_a_single_connection_client_keeps_its_own(connect):
    pool = connect()
    single = Task(pool.client.client).result()
    with greenpool.scope():
        assert single.client_id() == single.client_id() != pool.client.client_id()
    single.close()
    until_stats(pool, in_use=0, closed=0)


@green
def test_an_interrupted_blocking_command_takes_nothing(connect, on_server, redis_admin, name):
    pool = connect(max_size=1)
    task = Task(pool.client.blpop, name, 0)
    until_blocked(on_server, 1)
    error = task.interrupt()
    assert task.join().error is error
    until_blocked(on_server, 0)
    redis_admin.rpush(name, "item")
    assert pool.client.lpop(name) == "item"


def test_a_signal_between_sending_and_reading_crosses_no_reply(connect, name, monkeypatch):
    client = connect(max_size=1).client
    client.ping()
    with monkeypatch.context() as patch, pytest.raises(TimeLimit):
        patch.setattr(client, "parse_response", lambda *_, **__: hit_time_limit())
        client.blpop(name, 0.3)  # its reply is not there yet when the next command looks
    expect_pristine(client, name)


def test_connections_killed_a_moment_ago_cost_no_command(connect, on_server, redis_admin, name):
    pool = connect(min_size=3)
    pool.wait_ready()
    for each in on_server():
        redis_admin.client_kill_filter(_id=each["id"])
    expect_pristine(pool.client, name)


def test_the_pools_errors_are_redis_pys_too(connect):
    for settings, kind in (({"timeout": 0.01}, PoolTimeout), ({"max_waiting": 0}, PoolFull)):
        pool = connect(max_connections=1, **settings)
        eventually(lambda pool=pool: Task(pool.client.ping).join().value)
        holder = Holding(pool, lambda client: client.ping())
        with pytest.raises(redis.ConnectionError) as caught:
            pool.client.ping()
        assert isinstance(caught.value, kind)
        holder.finish()


def test_closing_the_pool_ends_a_blocked_command_without_a_retry(connect, on_server, name):
    pool = connect(**RETRYING)
    task = Task(pool.client.blpop, name, 0)
    until_blocked(on_server, 1)
    pool.close(timeout=0)
    assert task.join().error is not None
    eventually(lambda: not on_server())
    with pytest.raises(PoolClosed):
        pool.client.ping()


def test_a_command_that_retries_after_its_pool_has_closed_opens_no_socket(connect, on_server, redis_admin, name):
    class AfterTheClose(NoBackoff):
        def compute(self, failures):
            pool.close(timeout=0)
            return 0

    pool = connect(**RETRYING | {"retry": Retry(AfterTheClose(), 3)})
    task = Task(pool.client.blpop, name, 0)
    until_blocked(on_server, 1)
    redis_admin.client_kill_filter(_id=on_server()[0]["id"])
    assert isinstance(task.join().error, PoolClosed) and not on_server()


def test_a_drain_lets_a_lease_finish(connect):
    pool = connect()
    with pool.lease() as client:
        closing = Task(pool.close)
        eventually(lambda: pool.closed)
        assert isinstance(Task(client.ping).join().error, PoolClosed)
        assert client.ping()
    closing.result()


def test_close_spares_a_persistent_client_and_ends_another(connect, on_server):
    with connect(persistent=False).client as own:
        own.ping()
    with pytest.raises(PoolClosed):
        own.ping()
    connect(persistent=False).client.ping()
    eventually(lambda: not on_server())
    with connect().client as shared:
        first = shared.client_id()
    assert shared.client_id() == first
    shared.connection_pool.disconnect()
    assert redis.Redis(connection_pool=shared.connection_pool).client_id() != first


def test_a_key_that_fell_asleep_wakes(connect):
    greenpool.configure(max_keys=1)
    first, second = connect(suffix=1).client, connect(suffix=2).client
    assert [client.ping() for client in (first, second, first, second)] == [True] * 4


def test_a_wrong_password_reaches_every_waiter_and_shows_nowhere(redis_server, redis_admin, name):
    redis_admin.execute_command("ACL SETUSER", name, "on", ">p@ss/word", "~*", "+@all")
    right = greenpool.get_pool(f"redis://{name}:p%40ss%2Fword@{redis_server.address}")
    wrong = greenpool.get_pool(f"redis://{name}:hunter2@{redis_server.address}")
    assert right.client.acl_whoami() == name
    errors = [task.join().error for task in [Task(wrong.client.ping) for _ in range(10)]]
    assert all(isinstance(error, redis.AuthenticationError) for error in errors)
    assert "hunter2" not in repr((errors, wrong, wrong.key, wrong.name, wrong.client))


def test_a_silent_server_is_given_up_at_connect_timeout(silent_port):
    pool = greenpool.get_pool(f"redis://{HOST}:{silent_port}/1", connect_timeout=0.1)
    with pytest.raises((PoolTimeout, redis.TimeoutError)):
        pool.client.ping()
    until_stats(pool, connecting=0, open=0)


@green
def test_a_forked_child_does_not_retry_its_parents_command(redis_server, name):
    run_program(
        """
        import os, sys, greenpool
        from tests.drivers.test_redis import RETRYING
        from tests.support import Task, eventually
        url, key = sys.argv[1:]
        client = greenpool.get_pool(url, **RETRYING).client
        task = Task(client.pipeline(transaction=False).incr(key + "count").blpop(key, 0).execute)
        eventually(lambda: client.get(key + "count"))
        if not (child := os.fork()):
            os._exit(not isinstance(task.join(5).error, greenpool.PoolClosed) or not client.ping())
        assert os.waitpid(child, 0)[1] == 0
        client.rpush(key, "item")
        assert task.result()[1][1] == b"item" and client.get(key + "count") == b"1"
        """,
        redis_server.url,
        name,
    )


@pytest.fixture(scope="module")
def other_doors(tmp_path_factory):
    """A server with TLS and a Unix socket, and their URLs."""
    certificates, port = tls.issue(tmp_path_factory.mktemp("tls")), free_port()
    server = Redis(*certificates.redis_arguments(port))
    server.arguments += ("--unixsocket", str(server.folder / "socket"))
    with server:
        eventually((server.folder / "socket").exists)
        yield f"rediss://{HOST}:{port}?ssl_ca_certs={certificates.ca_file}", f"unix://{server.folder}/socket?db=2"


def test_tls_and_unix_sockets(other_doors):
    secure, unix = map(greenpool.get_pool, other_doors)
    assert len({secure.client.client_id() for _ in range(5)}) == 1
    assert run_all(20, secure.client.echo) == [b"%d" % number for number in range(20)]
    assert unix.client.client_info()["db"] == 2
    with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        greenpool.get_pool(other_doors[0].partition("?")[0]).client.ping()


@green
def test_a_client_made_before_patching_cooperates(other_doors, name):
    run_program(
        """
        import sys, greenpool
        client = greenpool.get_pool(sys.argv[2]).client
        tools.runtimes.patch(sys.argv[1])
        from tests.support import Task, eventually
        tasks = [Task(client.blpop, sys.argv[3], 10) for _ in range(2)]
        eventually(lambda: client.info("clients")["blocked_clients"] == 2)
        client.rpush(sys.argv[3], 1, 2)
        assert all(task.result() for task in tasks)
        """,
        *(RUNTIME, other_doors[0], name),
        runtime="threads",
    )
