"""What an outage costs. Both clients are under load at once, so that they meet the very same outage."""

from gevent import monkey

monkey.patch_all()

import itertools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import pymongo

import greenpool
from benchmarks.harness import QUICK, Table
from tools.load import Connects, Load
from tools.servers import Mongod, ReplicaSet, wait_until

ROUNDS = 1 if QUICK else 10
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


def main() -> None:
    with Table("recovery", "Outages") as table:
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
