"""`greenpool.MongoClient` beside one shared `pymongo.MongoClient`, on a replica set and with no batching."""

from gevent import monkey

monkey.patch_all()

import contextlib
import math
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gevent
import mongoengine
import pymongo
from pymongo import monitoring
from pymongo.collection import Collection

import greenpool
from benchmarks.harness import QUICK, Table, cpu_for_each, in_turn, percentile
from tools import tls
from tools.servers import ReplicaSet

SCALE = 20 if QUICK else 1
CALLS, THINGS = 100 if QUICK else 1000, 1000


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


class Silent(monitoring.CommandListener):
    started = succeeded = failed = lambda self, event: None


class Thing(mongoengine.Document):
    n = mongoengine.IntField()
    text = mongoengine.StringField()
    meta = {"collection": "things", "strict": False}  # noqa: RUF012


def find_one(things: Collection) -> object:
    return things.find_one({"n": 5})


def transact(things: Collection) -> None:
    with things.database.client.start_session() as session, session.start_transaction():
        things.update_one({"n": 5}, {"$inc": {"count": 1}}, session=session)


def get_through_mongoengine(things: Collection) -> object:
    Thing._collection = things
    return Thing.objects.get(n=5)


def deleting(things: Collection) -> Callable[[], object]:
    ids = iter(things.insert_many({} for _ in range(CALLS + 1)).inserted_ids)
    return lambda: things.delete_one({"_id": next(ids)})


def works(ca_file: str) -> Iterator[tuple[str, Callable[[Collection], object], int, int, dict]]:
    """What is called, how often, by how many greenlets, and with which options of the client."""
    for greenlets in (100, 1):
        yield "`find_one`", find_one, CALLS, greenlets, {}
    for label, options in {
        "a command listener": {"event_listeners": [Silent()]},
        "TLS": {"tlsCAFile": ca_file},
        "`timeoutMS`": {"timeoutMS": 30_000},
        "`secondaryPreferred`": {"readPreference": "secondaryPreferred"},
    }.items():
        yield f"`find_one` with {label}", find_one, CALLS, 100, options
    for label, work in {
        "`insert_one`": lambda things: things.insert_one({"n": -1}),
        "`update_one`": lambda things: things.update_one({"n": random.randrange(THINGS)}, {"$inc": {"count": 1}}),
        "`find().sort().limit(5)`": lambda things: list(things.find().sort("n", -1).limit(5)),
        "`count_documents`": lambda things: things.count_documents({"n": 5}),
        "MongoEngine's `get`": get_through_mongoengine,
    }.items():
        yield label, work, CALLS, 100, {}
    yield "`find_one` of 1 MB", lambda things: things.find_one("large"), CALLS // 10, 1, {}
    yield "A transaction of one update", transact, CALLS // 5, 1, {"w": 1}


def measure_calls(table: Table, url: str, ca_file: str) -> None:
    def compare(label: str, prepare: Callable, calls: int, greenlets: int, options: dict) -> None:
        def measure(client: pymongo.MongoClient) -> float:
            return cpu_for_each(prepare(client.shop.things), calls, greenlets)

        with (
            greenpool.MongoClient(url, persistent=False, **options) as ours,
            pymongo.MongoClient(url, **options) as theirs,
        ):
            turns = {"ours": partial(measure, ours), "theirs": partial(measure, theirs)}
            in_turn(turns, 1)  # opens the connections
            crowd = "alone" if greenlets == 1 else f"{greenlets} greenlets"
            table.add(f"{label}, {crowd}: client CPU for each", "µs", *in_turn(turns, 7).values())

    for label, work, *load in works(ca_file):
        compare(label, partial(partial, work), *load)
    compare("`delete_one`", deleting, CALLS, 100, {})


def main() -> None:
    with contextlib.ExitStack() as stack, Table("client", "The client") as table:
        certificates = tls.issue(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        servers = stack.enter_context(ReplicaSet(1, "rs", *certificates.mongod_arguments()))
        with pymongo.MongoClient(servers.url) as client:
            client.shop.things.insert_many({"n": number, "text": "x" * 60} for number in range(THINGS))
            client.shop.things.insert_one({"_id": "large", "text": "x" * 1_000_000})
            client.shop.things.create_index("n")
        measure_calls(table, servers.url, certificates.ca_file)
        url = f"{servers.url}&maxPoolSize=10"
        ours, theirs = greenpool.MongoClient(url), pymongo.MongoClient(url)
        for work, *load in (
            ("25 reads each, no yield: p99", 0.99, math.inf, 25, False),
            ("for 2 s, no yield: p99", 0.99, 2, math.inf, False),
            ("for 2 s, no yield: p99.9", 0.999, 2, math.inf, False),
            ("for 2 s, with a yield: p99", 0.99, 2, math.inf, True),
        ):
            turns = {
                name: partial(tail, partial(find_one, client.shop.things), *load)
                for name, client in (("ours", ours), ("theirs", theirs))
            }
            table.add(f"200 looping greenlets over 10 sockets, {work}", "ms", *in_turn(turns, 3).values())
        lookups = {
            "ours": lambda: making(lambda: greenpool.MongoClient(url), 20_000 // SCALE),
            "theirs": lambda: making(lambda: pymongo.MongoClient(url), 100 // SCALE),
        }
        table.add("`MongoClient(url)` for a key that exists", "µs", *in_turn(lookups).values(), "a new PyMongo client")
        theirs.close()
        greenpool.close_all()


if __name__ == "__main__":
    main()
