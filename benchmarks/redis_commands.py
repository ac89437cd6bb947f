"""Redis commands under gevent, beside redis-py's own pools."""

from tools.runtimes import patch

patch("gevent")

import math
from functools import partial
from time import perf_counter, process_time

import gevent
import redis

import greenpool
from benchmarks.harness import QUICK, Table, cpu_for_each, in_turn, percentile
from tools.servers import Redis

PEER = "redis-py BlockingConnectionPool"
SOCKETS, GREENLETS, EACH = 10, 200, 50
UNITS = {"commands": "/s", "client CPU": "µs", "p99": "ms", "p99.9": "ms"}
COMMANDS, SECONDS = (200, 0.1) if QUICK else (5_000, 2)


def borrow(client):
    pool = client.connection_pool
    pool.release(pool.get_connection())


def pipeline(client):
    pipe = client.pipeline()
    for _ in range(10):
        pipe.get("key")
    pipe.execute()


def crowd(client, seconds: float = math.inf, commands: float = math.inf) -> dict[str, float]:
    """Greenlets that loop with no pause, until either limit."""
    waits = []
    started, cpu = perf_counter(), process_time()

    def loop():
        own, asked = [], started
        while asked < started + seconds and len(own) < commands:
            client.get("key")
            own.append((now := perf_counter()) - asked)
            asked = now
        waits.extend(own)

    gevent.joinall([gevent.spawn(loop) for _ in range(GREENLETS)], raise_error=True)
    return {
        "commands": len(waits) / (perf_counter() - started),
        "client CPU": (process_time() - cpu) / len(waits) * 1e6,
        "p99": percentile(waits, 0.99) * 1e3,
        "p99.9": percentile(waits, 0.999) * 1e3,
    }


def main() -> None:
    with Redis() as server, Table("redis_commands", "Redis commands") as table:
        clients = {
            "ours": greenpool.get_pool(server.url, max_size=SOCKETS).client,
            PEER: redis.Redis.from_pool(redis.BlockingConnectionPool.from_url(server.url, max_connections=SOCKETS)),
            "redis-py": redis.Redis.from_url(server.url),
        }
        clients["ours"].set("key", "value")
        for work, function, times in (
            ("Check out and in", borrow, COMMANDS * 2),
            ("`GET`", lambda client: client.get("key"), COMMANDS),
            ("A transaction of ten `GET`s", pipeline, COMMANDS // 5),
        ):
            runs = {name: partial(cpu_for_each, partial(function, each), times) for name, each in clients.items()}
            cpu = in_turn(runs, rounds=21)
            for peer in (PEER, "redis-py"):
                table.add(f"{work}, client CPU", "µs", cpu["ours"], cpu[peer], peer)
        # A greenlet that starves for a whole timed run adds one slow command among thousands of quick ones, and so
        # can hide above the p99. With a fixed number of commands each, it cannot. Both are shown.
        for load, limit, shown in (
            (f"{EACH} commands each", {"commands": EACH}, ("p99",)),
            (f"for {SECONDS} s", {"seconds": SECONDS}, UNITS),
        ):
            figures = in_turn({name: partial(crowd, clients[name], **limit) for name in ("ours", PEER)})
            for figure in shown:
                title = f"{GREENLETS} looping greenlets over {SOCKETS} sockets, {load}: {figure}"
                table.add(title, UNITS[figure], figures["ours"][figure], figures[PEER][figure], PEER)
        greenpool.close_all()


if __name__ == "__main__":
    main()
