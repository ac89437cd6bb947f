"""`greenpool.MongoClient` beside one shared `pymongo.MongoClient`, with no batching."""

from gevent import monkey

monkey.patch_all()

import math
import time
from collections.abc import Callable
from functools import partial

import gevent
import pymongo

import greenpool
from benchmarks.harness import QUICK, Table, cpu_for_each, in_turn, percentile
from tools.servers import Mongod

SCALE = 20 if QUICK else 1


def tail(operation: Callable[[], object], fraction: float, seconds: float, each: float, yields: bool) -> float:
    """200 greenlets loop until either limit."""
    began, waits = time.perf_counter(), []

    def loop() -> None:
        done, asked = 0, began
        while done < each and asked < began + seconds / SCALE:
            operation()
            waits.append(time.perf_counter() - asked)
            if yields:
                gevent.sleep(0)
            done, asked = done + 1, time.perf_counter()

    gevent.joinall([gevent.spawn(loop) for _ in range(200)], raise_error=True)
    return percentile(waits, fraction) * 1000


def making(make: Callable[[], pymongo.MongoClient], count: int) -> float:
    started = time.perf_counter()
    made = [make() for _ in range(count)]
    took = time.perf_counter() - started
    gevent.joinall([gevent.spawn(client.close) for client in {id(each): each for each in made}.values()])
    return took / count * 1e6


def main() -> None:
    with Mongod() as server, Table("client", "The client") as table:
        url = f"{server.url}/?maxPoolSize=10"
        ours, theirs = greenpool.MongoClient(url), pymongo.MongoClient(url)
        theirs.shop.things.insert_many([{"_id": size, "text": "x" * size} for size in (100, 100_000)])

        def compare(work: str, unit: str, measure: Callable[[pymongo.collection.Collection], float], rounds=11) -> None:
            runs = {"ours": partial(measure, ours.shop.things), "theirs": partial(measure, theirs.shop.things)}
            table.add(work, unit, *in_turn(runs, rounds).values())

        for size, label in ((100, "100 B"), (100_000, "100 KB")):
            for greenlets in (1, 200):
                compare(
                    f"`find_one`, {label}, {greenlets} greenlet{'s' * (greenlets > 1)}: client CPU for each",
                    "µs",
                    lambda things, size=size, count=greenlets: cpu_for_each(
                        partial(things.find_one, size), 3000 // SCALE, count
                    ),
                )
        compare(
            "`insert_one`, 200 greenlets: client CPU for each",
            "µs",
            lambda things: cpu_for_each(lambda: things.notes.insert_one({}), 3000 // SCALE, 200),
        )
        for work, *load in (
            ("25 reads each, no yield: p99", 0.99, math.inf, 25, False),
            ("for 2 s, no yield: p99", 0.99, 2, math.inf, False),
            ("for 2 s, no yield: p99.9", 0.999, 2, math.inf, False),
            ("for 2 s, with a yield: p99", 0.99, 2, math.inf, True),
        ):
            measure = partial(lambda load, things: tail(partial(things.find_one, 100), *load), load)
            compare(f"200 looping greenlets over 10 sockets, {work}", "ms", measure, rounds=5)
        lookups = {
            "ours": lambda: making(lambda: greenpool.MongoClient(url), 20_000 // SCALE),
            "theirs": lambda: making(lambda: pymongo.MongoClient(url), 100 // SCALE),
        }
        table.add("`MongoClient(url)` for a key that exists", "µs", *in_turn(lookups).values(), "a new PyMongo client")
        theirs.close()
        greenpool.close_all()


if __name__ == "__main__":
    main()
