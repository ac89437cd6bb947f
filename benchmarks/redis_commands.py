"""Redis commands under gevent, beside redis-py's blocking pool."""

from tools.runtimes import patch

patch("gevent")

import sys

WITH_HIREDIS = "--hiredis" in sys.argv
if not WITH_HIREDIS:
    sys.modules["hiredis"] = None  # redis-py takes it for not installed

from functools import partial
from time import perf_counter

import gevent
import redis
from django.core.cache.backends.redis import RedisCache
from redis.utils import HIREDIS_AVAILABLE

import greenpool
from benchmarks.harness import QUICK, Table, cpu_for_each, in_turn, percentile
from greenpool.drivers.redis import ConnectionPool
from tools.delay import Delay
from tools.servers import HOST, Redis

PEER = "redis-py BlockingConnectionPool"
SOCKETS, CROWDS = 50, (200, 10, 1)
COMMANDS = 400 if QUICK else 4_000
LARGE = "x" * 100_000


def clients_of(url: str) -> dict[str, redis.Redis]:
    return {
        "ours": greenpool.Redis.from_url(url, max_connections=SOCKETS),
        PEER: redis.Redis.from_pool(redis.BlockingConnectionPool.from_url(url, max_connections=SOCKETS)),
    }


def in_crowd(size: int) -> str:
    return "1 greenlet" if size == 1 else f"{size} greenlets"


def add_cpu(table: Table, title: str, clients: dict, work, greenlets: int, times: int = COMMANDS) -> None:
    runs = {name: partial(cpu_for_each, partial(work, each), times, greenlets) for name, each in clients.items()}
    cpu = in_turn(runs, rounds=7)
    table.add(f"{title}, {in_crowd(greenlets)}, client CPU", "µs", cpu["ours"], cpu[PEER], PEER)


def transaction(client):
    pipe = client.pipeline()
    for _ in range(10):
        pipe.get("key")
    pipe.execute()


def crowd(client, greenlets: int, each: int) -> dict[str, float]:
    """A fixed number of commands each, so that a greenlet which starves cannot hide above the p99."""
    waits, started = [], perf_counter()

    def loop():
        asked = started
        for _ in range(each):
            client.get("key")
            waits.append((now := perf_counter()) - asked)
            asked = now

    gevent.joinall([gevent.spawn(loop) for _ in range(greenlets)], raise_error=True)
    return {"commands": len(waits) / (perf_counter() - started), "p99": percentile(waits, 0.99) * 1e3}


def add_delayed(table: Table, port: int) -> None:
    with Delay(port) as proxy:
        clients = clients_of(f"redis://{HOST}:{proxy.port}")
        for size in CROWDS:
            each = 3 if QUICK else 30 if size > 10 else 150
            figures = in_turn({name: partial(crowd, client, size, each) for name, client in clients.items()})
            for figure, unit in (("commands", "/s"), ("p99", "ms"))[: 2 if size > 10 else 1]:
                title = f"`GET` with a 2 ms delay, {in_crowd(size)}, {figure}"
                table.add(title, unit, figures["ours"][figure], figures[PEER][figure], PEER)


def add_django(table: Table, url: str) -> None:
    """The peer's one cache object is shared by all greenlets, which is its best case."""
    pools = {"ours": ConnectionPool, PEER: redis.BlockingConnectionPool}
    options = {name: {"OPTIONS": {"pool_class": kind, "max_connections": SOCKETS}} for name, kind in pools.items()}
    caches = {name: RedisCache(url, each) for name, each in options.items()}
    caches["ours"].set("page", "value")
    for size in (200, 1):
        add_cpu(table, "Django's `cache.get`", caches, lambda cache: cache.get("page"), size, COMMANDS // 2)
    title = "Django's `cache.get` on a new cache object, as in each request"
    add_cpu(table, title, options, lambda each: RedisCache(url, each).get("page"), 1, COMMANDS // 20)


def main() -> None:
    name, title = "redis_commands", "Redis commands"
    assert HIREDIS_AVAILABLE == WITH_HIREDIS
    if WITH_HIREDIS:
        name, title = "redis_hiredis", "Redis commands with hiredis"
    with Redis() as server, Table(name, title) as table:
        clients = clients_of(server.url)
        clients["ours"].mset({"key": "value", "large": LARGE})
        for size in CROWDS:
            add_cpu(table, "`GET`", clients, lambda client: client.get("key"), size)
            add_cpu(table, "`SET`", clients, lambda client: client.set("key", "value"), size)
        if not WITH_HIREDIS:
            over = clients | {"ours": redis.Redis(connection_pool=clients["ours"].connection_pool)}
            for size in (200, 1):
                add_cpu(table, "`GET` by `redis.Redis` over our pool", over, lambda client: client.get("key"), size)
                add_cpu(table, "A transaction of ten `GET`s", clients, transaction, size, COMMANDS // 5)
                add_cpu(table, "`GET` of 100 KB", clients, lambda client: client.get("large"), size, COMMANDS // 4)
                add_cpu(table, "`SET` of 100 KB", clients, lambda client: client.set("large", LARGE), size, 1000)
            add_django(table, server.url)
            add_delayed(table, server.port)
        greenpool.close_all()


if __name__ == "__main__":
    main()
