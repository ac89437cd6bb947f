"""Generated crowds of commands get the replies that redis-py gives."""

import random

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import greenpool
from greenpool.testing import Relay
from tests.support import Interruption, Task, green, pause, run_all, until_stats
from tests.twins.redis_support import MAKERS, ScriptedServer, outcome_of, twins
from tools.servers import HOST

VALUES = ("text", "é\r\n$3", b"\xff\xfe", "", 7, 2.5, bytearray(b"array"), "large" * 10_000, None, True)
SCRIPTS = ("return {1, 'a', {ARGV[1]}}", "return redis.error_reply('LOADING for this caller')", "return nosuch()")


def a_command(dice, prefix):
    """On keys of its caller's own, so that no order among callers changes a reply. Many are of the wrong type."""
    key, other, value = f"{prefix}:{dice.randrange(4)}", f"{prefix}:{dice.randrange(4)}", dice.choice(VALUES)
    script = dice.choice(SCRIPTS)
    return dice.choice(
        [
            lambda to: to.set(key, value),
            lambda to: to.set(key, value, get=True, nx=True),
            lambda to: to.get(key),
            lambda to: to.mget(key, other),
            lambda to: to.mget([]),
            lambda to: to.incrbyfloat(key, 1.5),
            lambda to: to.delete(key, other),
            lambda to: to.hset(key, "field", value),
            lambda to: to.hgetall(key),
            lambda to: to.rpush(key, value, "second"),
            lambda to: to.lrange(key, 0, -1),
            lambda to: to.blpop(key, 0.001),
            lambda to: to.sadd(key, value),
            lambda to: to.smembers(key),
            lambda to: to.zadd(key, {"member": 2.5}),
            lambda to: to.zrange(key, 0, -1, withscores=True, score_cast_func=int),
            lambda to: to.execute_command("GET", key, NEVER_DECODE=[]),
            lambda to: to.execute_command(b"strlen", key),
            lambda to: to.execute_command("GET"),
            lambda to: to.execute_command("NOSUCH", key),
            lambda to: to.eval(script, 0, "argument"),
        ]
    )


def a_step(dice, prefix):
    if dice.random() < 0.75:
        return a_command(dice, prefix)
    commands = [a_command(dice, prefix) for _ in range(dice.randrange(4))]
    transaction, raises = dice.random() < 0.5, dice.random() < 0.5

    def run(client):
        pipe = client.pipeline(transaction)
        for command in commands:
            command(pipe)
        return [(type(each), str(each)) if isinstance(each, Exception) else each for each in pipe.execute(raises)]

    return run


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("decode", [False, True])
def test_each_caller_gets_redis_pys_replies_and_errors(redis_server, redis_admin, name, protocol, decode):
    def scenario(from_url):
        client = from_url(redis_server.url, protocol=protocol, decode_responses=decode)

        def caller(number):
            dice = random.Random(f"{number} {protocol} {decode}")
            return [outcome_of(a_step(dice, f"{name}:{number}"), client) for _ in range(25)]

        try:
            return run_all(20, caller)
        finally:
            redis_admin.delete(name, *redis_admin.keys(f"{name}:*"))

    errors = {each[0] for caller in twins(scenario) for each in caller if isinstance(each, tuple)}
    assert {redis.ResponseError, redis.DataError, redis.BusyLoadingError} <= errors


@green
@pytest.mark.parametrize("kind", MAKERS)
def test_kills_and_dropped_connections_cross_no_reply_and_repeat_no_command(redis_server, redis_admin, name, kind):
    dice, answered, tried, killed, dropped = random.Random(1), set(), set(), [], []

    def caller(number):
        for turn in range(40):
            token = f"{number}:{turn}"
            tried.add(token)
            try:
                if turn % 3:
                    assert client.eval("redis.call('rpush', KEYS[1], ARGV[1]) return ARGV[1]", 1, name, token) == token
                else:
                    assert client.pipeline().rpush(name, token).echo(token).execute()[1] == token
                answered.add(token)
            except redis.ConnectionError:
                dropped.append(token)
            except Interruption:
                killed.append(token)

    with Relay(redis_server.port) as relay:
        client = MAKERS[kind](f"redis://{HOST}:{relay.port}", decode_responses=True)
        callers = [Task(caller, number) for number in range(30)]
        while running := [each for each in callers if not each.done]:
            pause(0.001)
            if dice.random() < 0.1:
                relay.reset()
            elif (victim := dice.choice(running)).greenlet is not None:
                victim.interrupt()
        for each in callers:
            each.result()
        if kind != "redis-py":
            until_stats(greenpool.get_pool(client.connection_pool), in_use=0, waiting=0)
    ran = redis_admin.lrange(name, 0, -1)
    assert len(ran) == len(set(ran)) and answered <= set(ran) <= tried
    assert answered and killed


def test_a_command_is_retried_exactly_as_often_as_on_redis_py():
    def scenario(from_url):
        heard = []

        def loading(words):
            if words[0] == "GET":
                heard.append(words[1])
                return b"-LOADING not yet\r\n"

        with ScriptedServer(HOST, loading) as server:
            client = from_url(f"redis://{HOST}:{server.address[1]}", retry=Retry(NoBackoff(), 2))
            errors = run_all(6, lambda number: outcome_of(client.get, number)[0])
        return errors, sorted(heard)

    assert twins(scenario)[0] == [redis.BusyLoadingError] * 6
