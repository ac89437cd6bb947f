"""`greenpool.Redis` and `ConnectionPool` beside redis-py's own."""

import gc
import threading

import pytest
import redis
import wrapt
from redis.backoff import NoBackoff
from redis.retry import Retry

import greenpool
from greenpool.drivers.redis import ConnectionPool, Redis
from tests.support import Task, eventually, until_stats
from tests.twins.redis_support import ScriptedServer, outcome_of, twins
from tools.servers import HOST


class AlwaysDue(redis.Connection):
    """Once it is open, each command finds a health check due."""

    is_due = False

    def connect(self):
        super().connect()
        self.is_due = True

    def check_health(self):
        if self.is_due:
            self.next_health_check = 0
        super().check_health()


HEALTH_CHECKS = {"connection_class": AlwaysDue, "health_check_interval": 3600}


@pytest.fixture
def traced(monkeypatch):
    """As a tracer wraps a pool's method."""
    for pool in (redis.ConnectionPool, ConnectionPool):
        wrapper = wrapt.FunctionWrapper(pool.get_connection, lambda method, _, args, kwargs: method(*args, **kwargs))
        monkeypatch.setattr(pool, "get_connection", wrapper)


def test_equal_arguments_find_one_pool_however_they_are_spelt(redis_server):
    url, port = f"{redis_server.url}/2", redis_server.port
    users = [
        Redis.from_url(url),
        Redis.from_url(url, db=0),
        Redis(HOST, port, 2, retry=None),
        ConnectionPool.from_url(url),
        ConnectionPool(host=HOST, port=str(port), db=2, password=None, max_connections=None),
    ]
    assert {greenpool.get_pool(each) for each in users} == {greenpool.get_pool(url)}
    assert greenpool.get_pool(Redis.from_url(url, suffix="other")) is not greenpool.get_pool(url)
    assert greenpool.Redis is Redis and isinstance(users[0], redis.Redis) and isinstance(users[3], redis.ConnectionPool)


def test_a_client_for_each_request_makes_one_connection(redis_server):
    def request():
        with Redis(HOST, redis_server.port) as client:
            return client.client_id()

    assert len({Task(request).result() for _ in range(10)}) == 1


def test_a_closed_client_works_again(redis_server):
    def scenario(from_url):
        client = from_url(redis_server.url)
        client.ping()
        client.close()
        client.connection_pool.disconnect()
        return client.echo("again")

    assert twins(scenario) == b"again"


def test_a_client_that_is_not_persistent_ends_with_close(redis_server):
    with Redis(HOST, redis_server.port, persistent=False) as client:
        client.ping()
    with pytest.raises(greenpool.PoolClosed):
        client.ping()


def test_disconnect_ends_its_own_blocked_command_and_no_other(redis_server, redis_admin, name):
    mine, other = (Redis.from_url(redis_server.url, client_name=name) for _ in range(2))
    cut, spared = Task(mine.blpop, name, 0), Task(other.blpop, name, 0)
    eventually(lambda: sum(each["name"] == name and "b" in each["flags"] for each in redis_admin.client_list()) == 2)
    mine.connection_pool.disconnect()
    assert isinstance(cut.join().error, redis.ConnectionError)
    redis_admin.rpush(name, "item")
    assert spared.result()[1] == b"item"


def test_a_blocked_command_that_retries_survives_disconnect(redis_server, redis_admin, name):
    def blocked():
        return [each["id"] for each in redis_admin.client_list() if each["name"] == name and "b" in each["flags"]]

    client = Redis.from_url(redis_server.url, client_name=name, retry=Retry(NoBackoff(), 1))
    task = Task(client.blpop, name, 0)
    first = eventually(blocked)
    client.connection_pool.disconnect()
    eventually(lambda: blocked() not in ([], first))
    redis_admin.rpush(name, "item")
    assert task.result()[1] == b"item"


@pytest.mark.parametrize("options", [{}, HEALTH_CHECKS], ids=["usual", "a health check is due"])
def test_select_applies_to_the_next_command(redis_server, name, options):
    def scenario(from_url):
        client = from_url(redis_server.url, **options)
        client.select(3)
        refused = outcome_of(client.select, 99)
        client.client_setname(name)
        info = client.client_info()
        return info["db"], info["name"], refused, from_url(redis_server.url, **options).client_info()["db"]

    assert twins(scenario) == (3, name, (redis.ResponseError, "DB index is out of range"), 0)


def test_going_back_and_forth_between_databases_makes_no_new_connections(redis_server):
    client, seen = Redis.from_url(redis_server.url), set()
    for db in (1, 2) * 5:
        client.select(db)
        seen.add((db, *map(client.client_info().get, ("db", "id"))))
    assert [each[:2] for each in sorted(seen)] == [(1, 1), (2, 2)]


@pytest.mark.usefixtures("traced")
def test_select_on_the_shared_client_is_refused_when_a_health_check_is_due(redis_server):
    pool = greenpool.get_pool(redis_server.url, **HEALTH_CHECKS)
    with pytest.raises(redis.RedisError, match="SELECT would not apply"):
        pool.client.select(3)
    with pool.lease() as client:
        client.select(3)
        assert client.client_info()["db"] == 3


def test_changing_connection_kwargs_changes_that_pool_alone(redis_server):
    def scenario(from_url):
        changed, other = from_url(redis_server.url), from_url(redis_server.url)
        changed.connection_pool.connection_kwargs.update(db=5, password=None)
        return changed.client_info()["db"], other.client_info()["db"]

    assert twins(scenario) == (5, 0)


@pytest.mark.usefixtures("traced")
def test_a_single_connection_client_outlives_its_scope_under_a_tracer(redis_server):
    def scenario(from_url):
        client = from_url(redis_server.url)
        with Task(greenpool.scope(client.client)).result() as single:
            single.select(4)
            return single.client_info()["db"], single.client_id() == single.client_id() != client.client_id()

    assert twins(scenario) == (4, True)


@pytest.mark.usefixtures("traced")
def test_a_dropped_monitor_frees_its_place_under_a_tracer(redis_server):
    client = Redis.from_url(redis_server.url)
    client.monitor()
    gc.collect()
    until_stats(greenpool.get_pool(client), in_use=0)


def test_a_watch_outlives_the_greenlet_that_began_it(redis_server, redis_admin, name):
    def scenario(from_url):
        pipe = from_url(redis_server.url).pipeline()
        Task(greenpool.scope(pipe.watch), name).result()
        pipe.multi()
        unchanged = pipe.set(name, 1).execute()
        Task(greenpool.scope(pipe.watch), name).result()
        redis_admin.set(name, 2)
        pipe.multi()
        return unchanged, outcome_of(pipe.get(name).execute)[0]

    assert twins(scenario) == ([True], redis.WatchError)


def test_a_borrowed_connection_is_redis_pys_own_and_open(redis_server):
    def scenario(from_url):
        pool = from_url(redis_server.url).connection_pool
        connection = Task(greenpool.scope(pool.get_connection)).result()
        was_open = connection._sock is not None
        connection.send_command("ECHO", "raw")
        reply = connection.read_response()
        pool.release(connection)
        return isinstance(connection, redis.Connection), was_open, reply

    assert twins(scenario) == (True, True, b"raw")


def test_a_moving_push_sends_later_commands_to_the_new_host(caplog):
    def scenario(from_url):
        def leaving(words):
            if words[0] == "GET":
                return b">4\r\n+MOVING\r\n:1\r\n:60\r\n+127.0.0.2:%d\r\n+old\r\n" % old.address[1]

        with (
            ScriptedServer(HOST, leaving) as old,
            ScriptedServer("127.0.0.2", lambda words: words[0] == "GET" and b"+new\r\n", old.address[1]),
        ):
            client = from_url(f"redis://{HOST}:{old.address[1]}", protocol=3)
            before = set(threading.enumerate())
            try:
                return [client.get("key") for _ in range(3)]
            finally:
                for each in set(threading.enumerate()) - before:
                    if isinstance(each, threading.Timer):
                        each.cancel()  # it would keep the interpreter for a minute

    assert twins(scenario) == [b"old", b"new", b"new"]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
