"""PostgreSQL leases under gevent, beside psycopg_pool."""

from tools.runtimes import patch

patch("gevent")

import contextlib
import logging
from functools import partial
from time import perf_counter

import gevent
import psycopg_pool

import greenpool
from benchmarks.harness import QUICK, Table, cpu_for_each, in_turn
from tools.postgres import Postgres

PEER = "psycopg_pool"
SIZE, GREENLETS = 10, 200
LEASES = 400 if QUICK else 100_000


def empty(lease):
    with lease():
        pass


def yielding(lease):
    with lease():
        gevent.sleep(0)


def query(lease, text="SELECT 1"):
    with lease() as connection:
        connection.execute(text).fetchone()


def get_and_put(pool):
    pool.putconn(pool.getconn())


def ten_slow_queries(lease) -> float:
    started = perf_counter()
    gevent.joinall([gevent.spawn(query, lease, "SELECT pg_sleep(0.2)") for _ in range(SIZE)], raise_error=True)
    return (perf_counter() - started) * 1e3


def lost_to_interrupted_waiters(lease) -> int:
    """Time waiters out on a full pool, free it, and count the connections that can no longer be had."""

    def hold(seconds, patience):
        with gevent.Timeout(patience, False), contextlib.ExitStack() as stack:
            stack.enter_context(lease())
            held.append(True)
            gevent.sleep(seconds)

    held = []
    holders = [gevent.spawn(hold, 0.2, None) for _ in range(SIZE)]
    gevent.joinall([*holders, *(gevent.spawn(hold, 0, 0.02) for _ in range(SIZE // 2))], raise_error=True)
    held.clear()
    holders = [gevent.spawn(hold, 60, None) for _ in range(SIZE)]
    gevent.sleep(0.5)
    lost = SIZE - len(held)
    gevent.killall(holders)
    return lost


def main() -> None:
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)
    with (
        Postgres() as server,
        psycopg_pool.ConnectionPool(server.url, min_size=SIZE) as theirs,
        greenpool.get_pool(server.url, min_size=SIZE, max_size=SIZE, persistent=False) as ours,
        Table("sql_leases", "PostgreSQL leases") as table,
    ):
        theirs.wait()
        ours.wait_ready()
        leases = {"ours": ours.lease, PEER: theirs.connection}
        crowd = f"{GREENLETS} greenlets over {SIZE} connections"
        for title, work, times, greenlets in (
            ("Lease and release", empty, LEASES, 1),
            (f"Lease, yield and release, {crowd}", yielding, LEASES // 2, GREENLETS),
            ("`SELECT 1` and commit", query, LEASES // 20, 1),
            (f"`SELECT 1` and commit, {crowd}", query, max(LEASES // 10, GREENLETS), GREENLETS),
        ):
            runs = {name: partial(cpu_for_each, partial(work, each), times, greenlets) for name, each in leases.items()}
            if work is empty:
                runs["bare"] = partial(cpu_for_each, partial(get_and_put, theirs), times)
            cpu = in_turn(runs)
            table.add(f"{title}, client CPU", "µs", cpu["ours"], cpu[PEER], PEER)
            if work is empty:
                table.add(f"{title}, client CPU", "µs", cpu["ours"], cpu["bare"], f"{PEER} `getconn` and `putconn`")
        slow = in_turn({name: partial(ten_slow_queries, lease) for name, lease in leases.items()})
        table.add("Ten 200 ms queries on ten connections", "ms", slow["ours"], slow[PEER], PEER)
        lost = {name: lost_to_interrupted_waiters(lease) for name, lease in leases.items()}
        table.add(f"Connections lost to {SIZE // 2} interrupted waiters", "of 10", lost["ours"], lost[PEER], PEER)


if __name__ == "__main__":
    main()
