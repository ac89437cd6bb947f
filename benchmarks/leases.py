"""The pool's own work, with connections that do nothing."""

from gevent import monkey

monkey.patch_all()

import gc
import time
import tracemalloc
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import gevent
import gevent.event
import gevent.queue
import redis
import sqlalchemy.pool
from dbutils.pooled_db import PooledDB

import greenpool
from benchmarks.harness import QUICK, Table, in_turn
from tools import census

SIZE = 10
SCALE = 100 if QUICK else 1
Turns = Callable[[int, Callable[[float], object] | None], None]


class Idle:
    """Enough of a DB-API module, a DB-API connection and a Redis connection for each pool to lend it."""

    threadsafety = 1
    OperationalError = InterfaceError = InternalError = OSError

    def close(self) -> None:
        pass

    rollback = close

    @classmethod
    def connect(cls) -> "Idle":
        return cls()


class IdleRedis(redis.Connection):
    def connect(self, *args: object, **kwargs: object) -> None:
        pass

    def can_read(self, timeout: float = 0) -> bool:
        return False


def in_blocks(pool: greenpool.Pool) -> Turns:
    def turns(count, pause):
        for _ in range(count):
            with pool.lease():
                if pause:
                    pause(0)
            if pause:
                pause(0)

    return turns


def peer(take: Callable, give_back: Callable) -> Turns:
    def turns(count, pause):
        for _ in range(count):
            connection = take()
            try:
                if pause:
                    pause(0)
            finally:
                give_back(connection)
            if pause:
                pause(0)

    return turns


def contenders() -> dict[str, Turns]:
    dbutils = PooledDB(Idle, maxconnections=SIZE, blocking=True, reset=False, ping=0)
    alchemy = sqlalchemy.pool.QueuePool(Idle, pool_size=SIZE, max_overflow=0, reset_on_return=None, timeout=600)
    blocking = redis.BlockingConnectionPool(SIZE, timeout=600, connection_class=IdleRedis)
    queue = gevent.queue.LifoQueue(items=[Idle() for _ in range(SIZE)])

    @contextmanager
    def recipe():
        connection = queue.get()
        try:
            yield connection
        finally:
            queue.put(connection)

    return {
        "greenpool": in_blocks(greenpool.Pool(Idle, max_size=SIZE, acquire_timeout=600)),
        "DBUtils": peer(dbutils.connection, type(dbutils.connection()).close),
        "SQLAlchemy": peer(alchemy.connect, type(alchemy.connect()).close),
        "redis-py": peer(blocking.get_connection, blocking.release),
        "gevent.queue": in_blocks(SimpleNamespace(lease=recipe)),
    }


def timed(turns: Turns, greenlets: int, total: int) -> float:
    count, pause = max(total // SCALE // greenlets, 1), gevent.sleep if greenlets > 1 else None
    started = time.perf_counter()
    gevent.joinall([gevent.spawn(turns, count, pause) for _ in range(greenlets)], raise_error=True)
    return (time.perf_counter() - started) / (count * greenlets) * 1e6


def compare(table: Table, work: str, greenlets: int, total: int) -> None:
    def run(name: str) -> float:
        turns = contenders()[name]
        timed(turns, min(greenlets, 100), 1000)
        took = timed(turns, greenlets, total)
        greenpool.close_all()  # or our tracer would slow the next contender's switches
        return took

    figures = in_turn({name: partial(run, name) for name in contenders()}, rounds=7)
    best = min(("DBUtils", "SQLAlchemy", "redis-py"), key=figures.get)
    table.add(work, "µs", figures["greenpool"], figures[best], f"{best}, the fastest of three")
    table.add(work, "µs", figures["greenpool"], figures["gevent.queue"], "`gevent.queue` in a context manager")
    if greenlets > 1:
        table.add("Of that, the two yields alone", "µs", timed(peer(Idle, id), greenlets, total))


def measure_sharing(table: Table) -> None:
    """No peer has these."""
    pool = greenpool.Pool(Idle)

    def nested(count, pause):
        with pool.lease():
            in_blocks(pool)(count, pause)

    @greenpool.scope
    def again(count, _):
        for _ in range(count):
            pool.current()

    figures = in_turn({turns: partial(timed, turns, 1, 100_000) for turns in (nested, again)})
    table.add("A lease inside another, which shares its connection", "µs", figures[nested])
    table.add("`current()`, after the first", "µs", figures[again])
    greenpool.close_all()


def bytes_for_each(count: int, wait: Callable[[], object]) -> float:
    gc.collect()
    tracemalloc.start()
    waiting = [gevent.spawn(wait) for _ in range(count)]
    gevent.spawn(int).join()  # the last to start
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gevent.killall(waiting)
    return size / count


def measure_memory(table: Table) -> None:
    pool, hub = greenpool.Pool(Idle, max_size=1), gevent.get_hub()

    def wait():
        with pool.lease():
            pass

    for count in (1000 // SCALE, 10_000 // SCALE):
        with pool.lease():
            extra = bytes_for_each(count, wait) - bytes_for_each(count, lambda: hub.switch())
        table.add(f"Memory for each of {count:,} waiters, beyond a parked greenlet", "B", extra)
    turns = in_blocks(pool)
    turns(1000, None)
    before = census.resident_bytes()
    turns(1_000_000 // SCALE, None)
    table.add("Growth of memory over a million leases", "KB", max(census.resident_bytes() - before, 0) / 1000)


def among_keys(keys: int) -> float:
    for suffix in range(keys):
        turns = in_blocks(greenpool.get_pool(Idle, suffix=suffix))
        turns(1, None)
    gevent.sleep(1)
    took = timed(turns, 1, 300_000)
    greenpool.close_all()
    return took


def main() -> None:
    with Table("leases", "Leases") as table:
        compare(table, "Lease and release, nobody waiting", 1, 100_000)
        compare(table, "The same, 1,000 greenlets over 10, two yields a turn", 1000, 30_000)
        compare(table, "The same, 10,000 greenlets", 10_000 // SCALE, 50_000)
        figures = in_turn({"many": lambda: among_keys(10_000 // SCALE), "one": lambda: among_keys(1)}, rounds=3)
        table.add("A lease among 10,000 keys", "µs", figures["many"], figures["one"], "greenpool with one key")
        measure_sharing(table)
        measure_memory(table)


if __name__ == "__main__":
    main()
