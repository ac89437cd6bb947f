"""`batch=True` beside greenpool's default and one shared `pymongo.MongoClient`, under gevent."""

from tools.runtimes import patch

patch("gevent")

import itertools
from collections.abc import Callable
from functools import partial
from time import perf_counter

import bson
import gevent
import pymongo

import greenpool
from benchmarks.harness import QUICK, Table, in_turn
from tools.delay import Delay
from tools.servers import ReplicaSet

POOL_SIZE = 100
# Many short rounds, so that the server's checkpoints and evictions spoil only a few.
ROUNDS, SECONDS = 9, 0.05 if QUICK else 0.15
SMALL, LARGE = 100, 100_000
STORED = 500  # more than there are greenlets, so that no two ask for one document at once
# Greenlets, bytes in a document, and whether the network is slow.
SETUPS = [
    *((greenlets, SMALL, False) for greenlets in (200, 10, 1)),
    *((greenlets, LARGE, False) for greenlets in (200, 10)),
    *((greenlets, SMALL, True) for greenlets in (200, 10)),
]


def fields(size: int) -> dict:
    """What makes a document of `size` bytes, with its `_id`."""
    document = {"number": 7, "active": True, "text": ""}
    return document | {"text": "x" * (size - len(bson.encode(document | {"_id": bson.ObjectId()})))}


def rate(greenlets: int, operation: Callable[[], object], seconds: float) -> float:
    """Operations a second. Each one that begins is waited for and counted."""
    started = perf_counter()

    def loop() -> int:
        count = 0
        while perf_counter() - started < seconds:
            operation()
            count += 1
        return count

    done = gevent.joinall([gevent.spawn(loop) for _ in range(greenlets)], raise_error=True)
    return sum(each.value for each in done) / (perf_counter() - started)


def find_by_id(database, size: int, ids: list) -> Callable[[], object]:
    collection, wanted = database[f"stored{size}"], itertools.cycle(ids)

    def operation() -> None:
        asked = next(wanted)
        assert collection.find_one({"_id": asked})["_id"] == asked

    return operation


def find_by_field(database, size: int, ids: list) -> Callable[[], object]:
    collection = database[f"stored{size}"]
    return lambda: collection.find_one({"number": 7})["_id"]


def insert(database, size: int, ids: list) -> Callable[[], object]:
    collection, template = database.inserted, fields(size)
    collection.drop()
    database.create_collection("inserted")
    return lambda: collection.insert_one(template.copy())


def compare(table: Table, work: str, url: str, greenlets: int, make_operation: Callable) -> None:
    with (
        greenpool.MongoClient(url, maxPoolSize=POOL_SIZE, batch=True, persistent=False) as ours,
        greenpool.MongoClient(url, maxPoolSize=POOL_SIZE, persistent=False) as default,
        pymongo.MongoClient(url, maxPoolSize=POOL_SIZE) as theirs,
    ):

        def measure(client) -> float:
            return rate(greenlets, make_operation(client.bench), SECONDS)

        clients = {"ours": ours, "default": default} | ({"theirs": theirs} if greenlets > 10 else {})
        for client in clients.values():
            measure(client)  # opens the connections
        rates = in_turn({name: partial(measure, client) for name, client in clients.items()}, ROUNDS)
    table.add(work, "ops/s", rates["ours"], rates["default"], "without `batch`")
    if "theirs" in rates:
        table.add(f"{work}, beside PyMongo", "ops/s", rates["ours"], rates["theirs"])


def describe(operation: str, greenlets: int, size: int, delayed: bool) -> str:
    return (
        f"{operation}, {greenlets} greenlet{'s' * (greenlets > 1)}, {'100 B' if size == SMALL else '100 KB'}"
        f"{', 2 ms delay' if delayed else ''}"
    )


def main() -> None:
    with (
        ReplicaSet() as servers,
        Delay((server := servers.members[0]).port) as proxy,
        Table("batching", "Batching") as table,
    ):
        with pymongo.MongoClient(servers.url) as client:
            ids = {
                size: client.bench[f"stored{size}"].insert_many(fields(size) for _ in range(STORED)).inserted_ids
                for size in (SMALL, LARGE)
            }
        works = [
            *(("`find_one`", find_by_id, setup) for setup in SETUPS),
            *(("`find_one` that cannot merge", find_by_field, (count, SMALL, False)) for count in (200, 1)),
            *(("`insert_one`", insert, setup) for setup in SETUPS),
        ]
        for name, make_operation, (greenlets, size, delayed) in works:
            url = f"mongodb://{(proxy if delayed else server).address}/?directConnection=true&w=1"
            work = describe(name, greenlets, size, delayed)
            compare(table, work, url, greenlets, partial(make_operation, size=size, ids=ids[size]))


if __name__ == "__main__":
    main()
