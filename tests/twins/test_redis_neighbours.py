"""What one caller does, or leaves undone, costs the others no more than on redis-py."""

import gc
import threading
import uuid
from collections import Counter

import pytest
import redis
from greenlet import getcurrent

import greenpool
from greenpool.drivers.redis import ConnectionPool, Redis, limits
from greenpool.drivers.redis.connection import Tracked
from tests.support import Task, eventually, green, run_all, until_stats
from tests.twins.redis_support import DROP, ScriptedServer, outcome_of, twins
from tools import servers


@pytest.fixture(scope="module")
def strict():
    """A server that soon calls a script busy, and drops a client for which it holds 4 MB of replies."""
    with servers.Redis() as server, redis.Redis.from_url(server.url) as admin:
        admin.config_set("lua-time-limit", 20, "client-output-buffer-limit", "normal 4mb 0 0")
        yield server, admin


def warmed(client, size=12):
    """Its connections are open, so that no handshake meets the fault."""
    taken = [client.client() for _ in range(size)]
    for each in taken:
        each.close()
    return client


def until_idle(client):
    if isinstance(client.connection_pool, ConnectionPool):
        until_stats(greenpool.get_pool(client.connection_pool), in_use=0)


@pytest.mark.parametrize("transaction", [False, True])
def test_a_refused_handshake_reaches_each_pipeline_as_it_is(redis_server, transaction):
    def scenario(from_url):
        client = from_url(f"redis://{servers.HOST}:{redis_server.port}/9999")
        return run_all(8, lambda _: outcome_of(client.pipeline(transaction).get("a").get("b").execute))

    assert set(twins(scenario)) == {(redis.ResponseError, "DB index is out of range")}


@green
@pytest.mark.parametrize("piped", [False, True])
def test_nobody_waits_behind_an_endless_script(strict, piped):
    server, admin = strict

    def scenario(from_url):
        client = warmed(from_url(server.url, socket_timeout=None))

        def script():
            queued = (client.pipeline(transaction=False) if piped else client).eval("while true do end", 0)
            return queued.execute() if piped else queued

        callers = [Task(outcome_of, script if number == 4 else client.ping) for number in range(8)]
        try:
            return len([each.result(10) for each in callers[:4] + callers[5:]])
        finally:
            eventually(lambda: outcome_of(admin.script_kill) is True)
            callers[4].result()

    assert twins(scenario) == 7


def url_of_a_named_user(server, admin):
    """A new one each time, since a pool remembers what it has learned."""
    user = uuid.uuid4().hex
    admin.execute_command(f"ACL SETUSER {user} on >secret ~* +@all -config")
    return f"redis://{user}:secret@{server.address}"


@green
@pytest.mark.parametrize("command", ["GET", "GETEX"])
def test_replies_that_overflow_the_servers_buffer_only_together_all_arrive_and_none_runs_twice(strict, name, command):
    server, admin = strict
    admin.set(name, b"x" * 1_000_000)

    def scenario(from_url):
        client = from_url(server.url, client_name=uuid.uuid4().hex)
        admin.config_resetstat()
        sizes = run_all(30, lambda _: outcome_of(lambda: len(client.execute_command(command, name))))
        return sizes, admin.info("commandstats")[f"cmdstat_{command.lower()}"]["calls"]

    assert twins(scenario) == ([1_000_000] * 30, 30)


@green
@pytest.mark.parametrize(
    ("option", "value", "shares"),
    [
        ("client-output-buffer-limit", "normal 0 0 0", True),
        ("client-output-buffer-limit", "normal 0 1gb 60", False),
        ("maxmemory-clients", "1gb", False),
    ],
)
@pytest.mark.parametrize("options", [{"protocol": 2}, {"protocol": 3, "decode_responses": True}])
def test_nothing_is_shared_on_a_server_with_a_limit(monkeypatch, option, value, shares, options):
    writes, send = [], Tracked.send_shared
    monkeypatch.setattr(Tracked, "send_shared", lambda *arguments: writes.append(send(*arguments)))
    with servers.Redis() as server, redis.Redis.from_url(server.url) as admin:
        admin.config_set(option, value)
        client = Redis.from_url(server.url, **options)  # with no connection yet, so that its callers overlap
        assert all(run_all(20, lambda _: client.ping())) and bool(writes) is shares


@green
def test_a_named_user_leaves_no_refusal_in_the_servers_log(strict):
    server, admin = strict

    def scenario(from_url):
        client = from_url(url_of_a_named_user(server, admin))
        admin.acl_log_reset()
        return run_all(12, lambda _: client.ping()), admin.acl_log()

    assert twins(scenario) == ([True] * 12, [])


@green
def test_a_reply_that_costs_its_connection_is_retried_apart_from_the_others(strict, name):
    server, admin = strict
    admin.set(name, b"x" * 5_000_000)
    rule = {"retry": redis.retry.Retry(redis.backoff.NoBackoff(), 2), "retry_on_error": [redis.ConnectionError]}

    def scenario(from_url):
        client = warmed(from_url(url_of_a_named_user(server, admin), **rule))
        calls = [lambda: client.set(f"{name}:small", 1)] * 12
        calls[3] = lambda: client.getex(name, ex=100)
        return run_all(12, lambda number: outcome_of(calls[number]) is True)

    assert twins(scenario) == [number != 3 for number in range(12)]


@green
@pytest.mark.parametrize("retries", [0, 2])
def test_a_read_whose_connection_drops_runs_as_often_as_on_redis_py(retries):
    rule = {"retry": redis.retry.Retry(redis.backoff.NoBackoff(), retries), "retry_on_error": [redis.ConnectionError]}

    def scenario(from_url):
        heard = []

        def answer(words):
            if words[0] == "GET":
                heard.append(words[1])
                return DROP
            return b"*2\r\n+limit\r\n+normal 0 0 0\r\n" if words[0] == "CONFIG" else None

        with ScriptedServer(servers.HOST, answer) as server:
            client = from_url(f"redis://{servers.HOST}:{server.address[1]}", **rule)
            errors = run_all(8, lambda number: outcome_of(client.get, number)[0])
        return errors, max(Counter(heard).values())

    assert twins(scenario) == ([redis.ConnectionError] * 8, 1 + retries)


@green
def test_reads_arrive_from_a_server_that_gives_no_sign_of_its_limit():
    def scenario(from_url):
        heard = Counter()

        def answer(words):
            if words[0] == "GET":
                heard[getcurrent()] += 1  # each connection has its own greenlet
                return DROP if heard[getcurrent()] > 4 else None
            return b"-ERR unknown command\r\n" if words[0] == "CONFIG" else None

        with ScriptedServer(servers.HOST, answer) as server:
            client = warmed(from_url(f"redis://{servers.HOST}:{server.address[1]}"))
            run_all(10, lambda _: client.ping())  # the first crowd goes alone while the server is asked
            until_idle(client)
            return run_all(10, lambda number: outcome_of(client.get, number))

    assert twins(scenario) == [b"OK"] * 10


@green
def test_nobody_who_has_a_connection_waits_for_the_servers_answer_about_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "_PATIENCE", 600)

    def scenario(from_url):
        finished = threading.Event()

        def answer(words):
            if words[0] == "CONFIG":
                finished.wait()

        with ScriptedServer(servers.HOST, answer) as server:
            client = warmed(from_url(f"redis://{servers.HOST}:{server.address[1]}", socket_timeout=None))
            try:
                return [run_all(8, client.get) for _ in range(2)]
            finally:
                finished.set()

    assert twins(scenario) == [[b"OK"] * 8] * 2


@green
def test_a_proxy_that_hangs_up_on_config_fails_nobody():
    def scenario(from_url):
        with ScriptedServer(servers.HOST, lambda words: DROP if words[0] == "CONFIG" else None) as server:
            client = from_url(f"redis://{servers.HOST}:{server.address[1]}")
            return [run_all(8, lambda number: outcome_of(client.get, number)) for _ in range(2)]

    assert twins(scenario) == [[b"OK"] * 8] * 2


@pytest.mark.parametrize("options", [{"encoding": "latin-1"}, {"encoding_errors": "replace"}])
def test_text_is_encoded_in_a_crowd_as_it_is_alone(redis_server, options):
    def scenario(from_url):
        client = from_url(redis_server.url, **options)
        return [run_all(6, lambda _, text=text: outcome_of(client.echo, text)) for text in ("é", "\ud800")]

    assert [len(set(each)) for each in twins(scenario)] == [1, 1]


@green
def test_wait_follows_its_callers_write_on_the_same_connection(redis_server, redis_admin, name):
    def scenario(from_url):
        client = warmed(from_url(redis_server.url))
        client.wait(0, 1)

        def write(number):
            client.set(name, number)
            client.wait(0, 1)

        with redis_admin.monitor() as monitor:
            run_all(8, write)
            redis_admin.echo(name)
            last, followed = {}, 0
            while (seen := monitor.next_command())["command"] != f"ECHO {name}":
                word = seen["command"].split()[0]
                followed += word == "WAIT" and last.get(seen["client_port"]) == "SET"
                last[seen["client_port"]] = word
        return followed

    assert twins(scenario) == 8


def watch_and_fail(client, key):
    pipe = client.pipeline()
    pipe.watch(key)
    raise LookupError(pipe)


@pytest.mark.parametrize("limit", ["max_size", "cap"])
@pytest.mark.parametrize("ending", ["greenlet", "scope"])
def test_a_watch_whose_maker_has_ended_gives_way_when_the_pool_is_full(redis_server, name, ending, limit):
    if limit == "cap":
        greenpool.configure(max_connections=2)
    client = Redis.from_url(redis_server.url, max_connections=2 if limit == "max_size" else 50, timeout=5)
    pipes = []
    for _ in range(5):
        with pytest.raises(LookupError) as caught:
            if ending == "scope":
                greenpool.scope(watch_and_fail)(client, name)
            else:
                Task(watch_and_fail, client, name).result()
        pipes.append(caught.value.args[0])
    pipes[0].multi()
    with pytest.raises(redis.WatchError):
        pipes[0].set(name, 1).execute()
    assert client.get(name) is None


def test_a_watch_whose_maker_ends_gives_way_to_one_who_waits(redis_server, name):
    pool = greenpool.get_pool(redis_server.url, max_size=1, acquire_timeout=5)
    with greenpool.scope():
        pipe = pool.client.pipeline()
        pipe.watch(name)
        waiter = Task(pool.client.ping)
        until_stats(pool, waiting=1)
    assert waiter.result()


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_watch_that_cannot_be_ended_frees_its_place(redis_server, name, monkeypatch, in_a_cycle):
    """As when it is collected in the hub, where `UNWATCH` cannot wait for its reply."""
    client = Redis.from_url(redis_server.url)
    pipe = client.pipeline()
    pipe.watch(name)
    pipe.itself = pipe if in_a_cycle else None
    monkeypatch.setattr(pipe.connection, "read_response", lambda: 1 / 0)
    del pipe
    gc.collect()
    until_stats(greenpool.get_pool(client), in_use=0)
