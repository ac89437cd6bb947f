"""What an outage costs. Both clients are under load at once, so that they meet the very same outage."""

from gevent import monkey

monkey.patch_all()

import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import gevent
import psycopg_pool
import pymongo
import redis

import greenpool
from benchmarks.harness import QUICK, Table
from greenpool.testing import Relay
from tools.load import Connects, Load
from tools.postgres import Postgres
from tools.servers import HOST, Mongod, Redis, ReplicaSet, wait_until

ROUNDS, SILENT_ROUNDS = (1, 1) if QUICK else (5, 3)
GIVE_UP = 6.0
ORDERS = itertools.cycle((1, -1))


def outage(url: str, work: Callable, happen: Callable[[], object]) -> list[tuple[float, ...]]:
    order = next(ORDERS)
    with ExitStack() as stack:
        loads = []
        for make in (partial(greenpool.MongoClient, persistent=False), pymongo.MongoClient)[::order]:
            client = make(url, maxPoolSize=10, w="majority", event_listeners=[connects := Connects()])
            things = stack.enter_context(client).shop.things
            loads.append((stack.enter_context(Load(partial(work, things))), connects))
        for load, connects in loads:
            load.longest_silence = connects.count = 0
        happen()
        for load, _ in loads:
            load.flow(500)
    return [(len(load.failures), connects.count, load.longest_silence * 1000) for load, connects in loads[::order]]


def compare(table: Table, title: str, run: Callable[[], list[tuple[float, ...]]]) -> None:
    rounds = [run() for _ in range(ROUNDS)]
    for index, (what, unit) in enumerate([("failed operations", ""), ("connects", ""), ("longest silence", "ms")]):
        ours, theirs = (statistics.mean(each[side][index] for each in rounds) for side in (0, 1))
        table.add(f"{title}: {what}", unit, ours, theirs)


def network_away(relay: Relay, ask: Callable[[], object], limit: float | None) -> float:
    """Milliseconds from the network's return to the first answer, with 12 callers at work throughout."""
    answers = []

    def call() -> None:
        while True:
            with suppress(Exception), gevent.Timeout(limit, False):
                ask()
                answers.append(time.monotonic())
            gevent.sleep(0.005)

    callers = [gevent.spawn(call) for _ in range(12)]
    wait_until(lambda: len(answers) > 500, "the load to flow")
    relay.go_silent()
    gevent.sleep(1.5)
    relay.come_back()
    back = time.monotonic()
    with suppress(TimeoutError):
        wait_until(lambda: answers[-1] > back, "an answer", GIVE_UP)
    gevent.killall(callers)
    return (next((each for each in answers if each > back), back + GIVE_UP) - back) * 1000


def flows_forgotten(relay: Relay, ask: Callable[[], object], hold: Callable[[], object]) -> float:
    """Milliseconds to the first answer after ten idle connections have gone silent."""
    gevent.joinall([gevent.spawn(hold) for _ in range(10)], raise_error=True)
    gevent.sleep(1.2)
    relay.forget()
    started = time.monotonic()
    with gevent.Timeout(GIVE_UP, False):
        ask()
    return (time.monotonic() - started) * 1000


def mongo_away(ours: bool, relay: Relay, stack: ExitStack) -> float:
    make = partial(greenpool.MongoClient, persistent=False) if ours else pymongo.MongoClient
    client = stack.enter_context(make(HOST, relay.port, directConnection=True))
    return network_away(relay, client.shop.things.find_one, 0.5)


def redis_client(ours: bool, relay: Relay, stack: ExitStack) -> redis.Redis:
    make = partial(greenpool.Redis, persistent=False) if ours else redis.Redis
    return stack.enter_context(make(HOST, relay.port))


def redis_away(*where) -> float:
    return network_away(where[1], redis_client(*where).ping, None)


def redis_forgotten(*where) -> float:
    client = redis_client(*where)
    return flows_forgotten(where[1], client.ping, partial(client.blpop, "nothing", 0.3))


def postgres_forgotten(ours: bool, relay: Relay, stack: ExitStack) -> float:
    url, theirs = f"postgresql://postgres@{HOST}:{relay.port}/postgres", psycopg_pool.ConnectionPool
    if ours:
        lease = stack.enter_context(greenpool.get_pool(url, persistent=False)).lease
    else:
        lease = stack.enter_context(theirs(url, max_size=10, check=theirs.check_connection, open=False)).connection

    def ask(seconds: float = 0) -> None:
        with lease() as connection:
            connection.execute("SELECT pg_sleep(%s)", [seconds])

    return flows_forgotten(relay, ask, partial(ask, 0.3))


def compare_silent(table: Table, title: str, peer: str, port: int, scenario: Callable[..., float]) -> None:
    def run(ours: bool) -> float:
        # The relay closes first, so that no client waits on a silent socket to say goodbye.
        with ExitStack() as stack, Relay(port) as relay:
            return scenario(ours, relay, stack)

    rounds = [
        [each.get() for each in (gevent.spawn(run, True), gevent.spawn(run, False))] for _ in range(SILENT_ROUNDS)
    ]
    table.add(title, "ms", *map(statistics.median, zip(*rounds, strict=True)), peer=peer)


def silent_faults(table: Table) -> None:
    away, forgotten = "The network is away for 1.5 s", "Ten idle connections go silent"
    with Mongod() as server:
        compare_silent(table, f"{away}: MongoDB, callers with a 0.5 s limit", "PyMongo", server.port, mongo_away)
    with Redis() as server:
        compare_silent(table, f"{away}: Redis, callers with no limit", "redis-py", server.port, redis_away)
        compare_silent(table, f"{forgotten}: Redis", "redis-py", server.port, redis_forgotten)
    with Postgres() as server:
        compare_silent(table, f"{forgotten}: PostgreSQL", "psycopg_pool", server.port, postgres_forgotten)


def main() -> None:
    with Table("recovery", "Outages") as table:
        silent_faults(table)
        with Mongod() as server:
            restart = partial(
                outage, server.url, lambda things, _: things.find_one(), lambda: (server.stop(), server.start())
            )
            compare(table, "A restart under reads", restart)
        with ReplicaSet(3) as servers:

            def under_writes(happen: Callable[[Mongod], object]) -> list[tuple[float, ...]]:
                for member in servers.members:
                    member.start()
                wait_until(lambda: sum(each.run("hello")["secondary"] for each in servers.members) == 2, "secondaries")
                return outage(servers.url, lambda things, _: things.insert_one({}), lambda: happen(servers.primary()))

            def step_down(primary: Mongod) -> None:
                primary.run("replSetStepDown", 2, secondaryCatchUpPeriodSecs=2)

            compare(table, "A stepdown under majority writes", partial(under_writes, step_down))
            compare(table, "A killed primary under majority writes", partial(under_writes, Mongod.stop))


if __name__ == "__main__":
    main()
