"""Silent networks, demotions, and pools that waiters fill."""

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import greenpool
from greenpool.drivers.redis import Redis
from greenpool.testing import Relay
from tests.support import Task, eventually, run_all, until_stats
from tests.twins.redis_support import MAKERS, outcome_of, twins
from tools import servers
from tools.servers import HOST, free_port

SHORT = 0.3


class Impatient(redis.Connection):
    """redis-py's default timeout, scaled down."""

    def __init__(self, socket_timeout=SHORT, **options):
        super().__init__(socket_timeout=socket_timeout, **options)


@pytest.fixture
def relay(redis_server):
    with Relay(redis_server.port) as relay:
        relay.url = f"redis://{HOST}:{relay.port}"
        yield relay


def until_blocked(admin, name, count):
    eventually(lambda: sum(each["name"] == name and "b" in each["flags"] for each in admin.client_list()) == count)


def test_a_connection_has_redis_pys_timeouts(redis_server):
    def scenario(from_url):
        connection = from_url(redis_server.url).connection_pool.get_connection()
        return connection._sock.gettimeout(), connection.socket_connect_timeout

    assert twins(scenario) == (5, 5)


def test_commands_on_a_silent_network_time_out_and_later_ones_work(relay):
    def scenario(from_url):
        client = from_url(relay.url, socket_timeout=SHORT)
        relay.go_silent()
        during = set(run_all(12, lambda _: outcome_of(client.ping)[0]))
        relay.come_back()
        return during, eventually(lambda: run_all(12, lambda _: outcome_of(client.ping)) == [True] * 12)

    assert twins(scenario) == ({redis.TimeoutError}, True)


def test_the_default_timeout_does_not_count_the_time_that_a_command_was_told_to_wait(redis_server, redis_admin, name):
    client = Redis.from_url(redis_server.url, connection_class=Impatient, client_name=name)
    redis_admin.xgroup_create(f"{name}:stream", "BLOCK", mkstream=True)

    def on_a_single_connection():
        with client.client() as single:
            return single.blpop(name, 3 * SHORT)

    waits = [
        lambda: client.blpop(name, 3 * SHORT),
        lambda: client.execute_command(b"blmpop", 3 * SHORT, 1, name, "LEFT"),
        lambda: client.execute_command(f"brpop {name} {3 * SHORT}"),
        lambda: client.xreadgroup("BLOCK", "STREAMS", {f"{name}:stream": ">"}, block=int(3000 * SHORT)),
        lambda: client.pipeline(transaction=False).bzpopmin(name, 3 * SHORT).execute()[0],
        on_a_single_connection,
    ]
    endless = Task(client.blpop, f"{name}:endless", 0)
    assert not any(run_all(len(waits), lambda number: waits[number]()))
    redis_admin.rpush(f"{name}:endless", "item")
    assert endless.result()[1] == b"item"


def test_a_blocking_command_on_a_silent_network_times_out_after_its_wait(relay, name):
    client = Redis.from_url(relay.url, connection_class=Impatient)
    for command in (lambda: client.blpop(name, 0.01), client.ping):
        client.blpop(name, 0.01)
        relay.forget()
        assert isinstance(Task(command).join().error, redis.TimeoutError)


def test_idle_connections_that_went_silent_cost_no_command(relay):
    client = Redis.from_url(relay.url, min_size=10, check_after=0, socket_timeout=None)
    greenpool.get_pool(client).wait_ready()
    relay.forget()
    assert Task(client.ping).result(timeout=15)


def test_retries_reconnect_as_often_as_redis_pys():
    def scenario(from_url):
        attempts = []

        class Counted(redis.Connection):
            def _connect(self):
                attempts.append(self)
                return super()._connect()

        client = from_url(f"redis://{HOST}:{port}", connection_class=Counted, retry=Retry(NoBackoff(), 3))
        return outcome_of(client.ping)[0], outcome_of(client.pubsub().subscribe, "news")[0], len(attempts)

    port = free_port()
    assert twins(scenario) == (redis.ConnectionError, redis.ConnectionError, 8)


def test_a_pool_timeout_is_not_retried(redis_server):
    client = Redis(HOST, redis_server.port, max_connections=1, timeout=0.01)
    eventually(lambda: outcome_of(client.ping) is True)
    pool = greenpool.get_pool(client)
    with client.client():
        before = pool.stats().timeouts
        for use in (client.ping, client.dbsize, client.pipeline().ping().execute, client.client):
            with pytest.raises(greenpool.PoolTimeout):
                use()
        assert pool.stats().timeouts - before == 4


def test_a_demoted_primary_costs_one_failure(redis_server, name):
    with servers.Redis() as old, Relay(old.port) as relay, redis.Redis(HOST, old.port) as admin:
        client = Redis.from_url(f"redis://{HOST}:{relay.port}", min_size=5)
        greenpool.get_pool(client).wait_ready()
        admin.replicaof(HOST, free_port())
        relay.retarget(redis_server.port)
        outcomes = [outcome_of(client.set, name, 1), *run_all(20, lambda _: outcome_of(client.set, name, 1))]
    assert outcomes[0][0] is redis.ReadOnlyError and outcomes[1:] == [True] * 20


@pytest.mark.parametrize("kind", MAKERS)
def test_thirty_waiters_and_thirty_subscribers_leave_room_for_a_producer(redis_server, redis_admin, name, kind):
    client = MAKERS[kind](redis_server.url, client_name=name)
    waiters, subscribers = [Task(client.blpop, name, 0) for _ in range(30)], [client.pubsub() for _ in range(30)]
    for each in subscribers:
        each.subscribe(name)
        assert each.get_message(timeout=20)
    until_blocked(redis_admin, name, 30)
    assert client.publish(name, "news") == client.rpush(name, *range(30)) == 30
    assert all(each.result() for each in waiters)
    for each in subscribers:
        each.close()


def test_waiters_and_subscribers_never_take_the_last_place(redis_server, redis_admin, name):
    pool = greenpool.get_pool(redis_server.url, client_name=name, max_size=3)
    with pool.client.pubsub() as news:
        news.subscribe(name)
        waiters = [Task(pool.client.blpop, name, 0) for _ in range(5)]
        until_blocked(redis_admin, name, 1)
        until_stats(pool, waiting=4)
        pool.resize(4)
        until_blocked(redis_admin, name, 2)
        assert pool.client.rpush(name, *range(5)) == 5
        assert all(each.result() for each in waiters)
    until_stats(pool, in_use=0, waiting=0)


def test_a_subscriber_that_gets_no_place_is_told_why(redis_server, name):
    client = Redis.from_url(redis_server.url, max_connections=2, timeout=1)
    with client.pubsub() as first:
        first.subscribe(name)
        with pytest.raises(greenpool.PoolTimeout, match=r"subscribers.*last.*max_size"):
            client.pubsub().subscribe(name)
        assert client.ping()
