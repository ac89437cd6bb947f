"""Commands of one turn share a write, and nothing else."""

import contextlib
import time

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import greenpool
from greenpool.drivers.redis import Redis, crowding
from greenpool.drivers.redis.connection import Tracked
from greenpool.drivers.redis.limits import Limit
from greenpool.drivers.redis.pipelining import Batch, Traffic
from tests.drivers.support import hit_time_limit
from tests.support import Task, eventually, green, run_all, run_program, until_stats
from tests.twins.redis_support import MAKERS, ScriptedServer, outcome_of
from tools.delay import Delay
from tools.servers import HOST

pytestmark = green


@pytest.fixture(autouse=True)
def server_has_been_asked(monkeypatch):
    """Some of a pool's first crowd go alone meanwhile."""
    monkeypatch.setattr(Traffic, "limit", Limit.ABSENT)


@pytest.fixture
def writes(monkeypatch):
    """The bytes of each shared write."""
    seen, send = [], Tracked.send_shared
    monkeypatch.setattr(Tracked, "send_shared", lambda self, data, count: (seen.append(data), send(self, data, count)))
    return seen


@contextlib.contextmanager
def no_place_free(client):
    """The one connection is taken, and three commands wait for it: those that come now are gathered."""
    pool = greenpool.get_pool(client)
    with client.client():
        ahead = [Task(outcome_of, client.ping) for _ in range(3)]
        until_stats(pool, waiting=3)
        yield pool
    for each in ahead:
        each.result()


@contextlib.contextmanager
def paused(admin):
    """The server reads writes, and answers them when the block ends."""
    admin.client_pause(60_000, all=False)
    try:
        yield
    finally:
        admin.client_unpause()


@pytest.mark.parametrize("kind", ["ours", "redis-py over our pool"])
def test_commands_and_transactions_of_one_turn_go_out_in_one_write(redis_server, writes, name, kind):
    client = MAKERS[kind](redis_server.url)

    def caller(number):
        return client.incr(name) if number % 2 else client.pipeline().incr(name).get(name).execute()[0]

    assert sorted(run_all(50, caller)) == list(range(1, 51))
    assert [each.count(b"INCRBY") for each in writes] == [47]  # the first three found nobody to go with
    assert greenpool.get_pool(client.connection_pool).stats().created <= 4


@pytest.mark.parametrize(
    ("sockets", "cpu", "shares"),
    [(8, 0, False), (2, 0, True), (8, 0.004, True)],
    ids=["time to spare", "no socket to spare", "no time to spare"],
)
def test_a_few_callers_of_a_far_server_go_apart_if_they_can(redis_server, writes, monkeypatch, sockets, cpu, shares):
    monkeypatch.setattr(crowding, "_HOLDS_FOR", 600)

    def caller(_):
        for _ in range(40):
            client.ping()
            until = time.thread_time() + cpu
            while time.thread_time() < until:
                pass

    with Delay(redis_server.port, 0.02) as proxy:
        client = Redis.from_url(f"redis://{HOST}:{proxy.port}", max_connections=sockets)
        for each in [client.client() for _ in range(sockets)]:
            each.close()
        run_all(8, caller)
    assert (b"".join(writes).count(b"PING") > 8 * 40 / 2) is shares


def test_a_lone_command_starts_no_greenlet_and_passes_no_turn(redis_server, monkeypatch):
    client = Redis.from_url(redis_server.url)
    client.ping()
    monkeypatch.setattr("greenpool.drivers.redis.pipelining.Traffic.carry", None)
    assert client.ping() and client.pipeline().ping().execute() == [True]


@pytest.mark.parametrize(
    "command",
    [
        lambda client, key: client.blpop(key, 0.001),
        lambda client, key: client.execute_command(b"bLpOp", key, 0.001),
        lambda client, key: client.execute_command(f"BLPOP {key} 0.001"),
        lambda client, key: client.xread({key: 0}, block=1),
        lambda client, key: outcome_of(client.execute_command, "NOSUCH", key),
        lambda client, key: client.eval("return 1", 1, key),
        lambda client, key: client.pipeline().eval("return 1", 1, key).execute(),
        lambda client, key: client.set(key, "large" * 10_000),
        lambda client, key: client.pipeline(transaction=False).get(key).blpop(key, 0.001).execute(),
        lambda client, key: client.pipeline(transaction=False).execute_command("MULTI").get(key).execute(),
        lambda client, key: client.transaction(lambda pipe: pipe.get(key), key),
    ],
)
def test_other_commands_go_alone(redis_server, writes, name, command):
    client = Redis.from_url(redis_server.url)
    run_all(12, lambda number: command(client, name) if number >= 8 else client.echo("quick"))
    assert b"quick" in writes[0] and name.encode() not in b"".join(writes)


def test_a_lease_and_a_client_without_pipelining_go_alone(redis_server, writes):
    pool, unpipelined = greenpool.get_pool(redis_server.url), Redis.from_url(f"{redis_server.url}?pipelining=false")

    def leased(_):
        with pool.lease() as client:
            return client.ping()

    assert all(run_all(10, leased) + run_all(10, lambda _: unpipelined.ping())) and not writes


def test_a_command_that_is_withdrawn_before_the_write_is_never_sent(redis_server, redis_admin, name):
    client = Redis.from_url(redis_server.url, max_connections=1)
    with no_place_free(client) as pool:
        callers = [Task(client.rpush, name, number) for number in range(4)]
        until_stats(pool, waiting=4)
        for each in callers[:2]:
            assert each.interrupt() is each.join().error
    assert [each.result() for each in callers[2:]] == [1, 2] and redis_admin.lrange(name, 0, -1) == ["2", "3"]


def test_a_sender_whose_callers_have_all_left_stops_waiting(redis_server, redis_admin, name):
    client = Redis.from_url(redis_server.url, max_connections=1)
    with no_place_free(client) as pool:
        callers = [Task(client.incr, name) for _ in range(3)]
        until_stats(pool, waiting=4)
        for each in callers:
            each.interrupt()
        until_stats(pool, waiting=3)
    assert client.get(name) is None


def test_a_caller_that_is_killed_after_the_write_disturbs_nobody(redis_server, redis_admin, writes, name):
    client = Redis.from_url(redis_server.url)
    with paused(redis_admin):
        callers = [Task(client.incrby, f"{name}:{number}", number) for number in range(8)]
        eventually(lambda: writes)
        for each in callers[3:5]:
            assert each.interrupt() is each.join().error
    assert [each.result() for each in callers[5:]] == [5, 6, 7]
    until_stats(greenpool.get_pool(client), in_use=0, closed=0)


def test_nobody_waits_for_the_replies_of_callers_who_have_left(writes):
    def answer(words):
        if words[0] == "GET":
            while words[1] == "5" and not callers[-1].error:
                time.sleep(0.01)
            return b"$9\r\n" if words[1] == "6" else None  # it never comes whole

    with ScriptedServer(HOST, answer) as server:
        client = Redis.from_url(f"redis://{HOST}:{server.address[1]}", socket_timeout=None)
        callers = [Task(client.get, number) for number in range(7)]
        eventually(lambda: writes)
        callers[-1].interrupt()
        assert [each.result() for each in callers[:-1]] == [b"OK"] * 6
        until_stats(greenpool.get_pool(client), in_use=0)


@pytest.mark.parametrize("limit", [Limit.UNASKED, Limit.ABSENT])
@pytest.mark.parametrize("size", [4, 8])
def test_a_drain_lets_the_commands_of_its_own_turn_finish(redis_server, name, monkeypatch, size, limit):
    monkeypatch.setattr(Traffic, "limit", limit)
    client = Redis.from_url(redis_server.url)
    for each in [client.client() for _ in range(4)]:
        each.close()
    callers = [Task(client.incr, name) for _ in range(size)]
    Task(greenpool.get_pool(client).close).result()
    assert sorted(each.result() for each in callers) == list(range(1, size + 1))


def test_the_pools_error_reaches_each_caller_once(redis_server):
    client = Redis(HOST, redis_server.port, max_connections=1, timeout=0.5)
    with client.client():
        errors = [each.join().error for each in [Task(client.ping) for _ in range(8)]]
    assert all(isinstance(each, greenpool.PoolTimeout) for each in errors) and len(set(map(id, errors))) == 8
    assert greenpool.get_pool(client).stats().timeouts == 4


@pytest.mark.parametrize("retries", [0, 1])
def test_a_dropped_connection_is_retried_by_each_callers_own_rule(redis_server, redis_admin, writes, name, retries):
    rule = {"retry": Retry(NoBackoff(), retries), "retry_on_error": [redis.ConnectionError]}
    client = Redis.from_url(redis_server.url, client_name=name, **rule)
    with paused(redis_admin):
        callers = [Task(outcome_of, client.incr, name) for _ in range(8)]
        eventually(
            lambda: sum(each["name"] == name and "b" in each["flags"] for each in redis_admin.client_list()) == 4
        )
        for each in redis_admin.client_list():
            if each["name"] == name:
                redis_admin.client_kill_filter(_id=each["id"])
    outcomes = [each.result() for each in callers]
    if retries:
        assert sorted(outcomes) == list(range(1, 9))
    else:
        assert {each[0] for each in outcomes} == {redis.ConnectionError} and client.get(name) is None


def test_replies_that_came_before_a_drop_are_delivered():
    def answer(words):
        if words[0] == "GET":
            return b"?\r\n" if words[1] == "5" else f"+{words[1]}\r\n".encode()

    with ScriptedServer(HOST, answer) as server:
        client = Redis.from_url(f"redis://{HOST}:{server.address[1]}")
        outcomes = run_all(8, lambda number: outcome_of(client.get, number))
        assert outcomes[:5] == [b"0", b"1", b"2", b"3", b"4"] and client.get("next") == b"next"
        assert {each[0] for each in outcomes[5:]} == {redis.InvalidResponse}


def test_a_signal_in_the_sender_leaves_nobody_waiting(redis_server, monkeypatch):
    client = Redis.from_url(redis_server.url)
    with monkeypatch.context() as patch:
        patch.setattr(Tracked, "read_shared", lambda _: hit_time_limit())
        outcomes = run_all(6, lambda number: outcome_of(client.echo, number))
    assert {each[0] for each in outcomes[3:]} == {redis.ConnectionError}
    assert run_all(6, client.echo) == [b"%d" % number for number in range(6)]


def test_a_command_from_inside_the_sender_does_not_wait_for_itself(redis_server, monkeypatch):
    client, seal, inside = Redis.from_url(redis_server.url), Batch.seal, []

    def seal_after_a_finalizer(batch):
        if not inside:
            inside.append("began")
            inside.append(client.echo("inside"))
        seal(batch)

    monkeypatch.setattr(Batch, "seal", seal_after_a_finalizer)
    assert all(run_all(6, client.echo, timeout=20)) and inside == ["began", b"inside"]


def test_a_holder_of_other_connections_is_served_under_a_full_cap(redis_server, factory):
    greenpool.configure(max_connections=4)
    client, other = Redis.from_url(redis_server.url), greenpool.Pool(factory)

    def request(_):
        with other.lease():
            return client.ping()

    assert all(run_all(20, request, timeout=20))


def test_a_forked_child_sends_none_of_its_parents_gathered_commands(redis_server, name):
    run_program(
        """
        import os, sys, greenpool
        from tests.drivers.test_redis_pipelining import no_place_free
        from tests.support import Task, until_stats
        url, key = sys.argv[1:]
        client = greenpool.Redis.from_url(url, max_connections=1)
        with no_place_free(client) as pool:
            callers = [Task(client.incr, key) for _ in range(5)]
            until_stats(pool, waiting=4)
            if not (child := os.fork()):
                refused = all(isinstance(each.join(10).error, greenpool.PoolClosed) for each in callers)
                os._exit(not (refused and client.ping()))
            assert os.waitpid(child, 0)[1] == 0
        assert sorted(each.result() for each in callers) == [1, 2, 3, 4, 5] and client.get(key) == b"5"
        """,
        redis_server.url,
        name,
    )
