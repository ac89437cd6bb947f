"""`with pool.lease()` beside psycopg_pool's `with pool.connection()`: a block that is suspended is never joined."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import fastapi
import psycopg_pool
import pytest
from fastapi.testclient import TestClient

import greenpool
from tests.support import GREEN, Task, eventually


@pytest.fixture(params=["psycopg_pool", "greenpool"])
def block(request, postgres):
    if request.param == "greenpool":
        yield greenpool.get_pool(postgres.url, max_size=20).lease
    else:
        with psycopg_pool.ConnectionPool(postgres.url, min_size=1, max_size=20) as pool:
            yield pool.connection


@pytest.fixture
def insert(table):
    return lambda connection, number: connection.execute(f"INSERT INTO {table} VALUES (%s)", [number])


if not GREEN:

    def test_fastapi_requests_have_a_transaction_each(block, table, insert):
        def database():
            with block() as connection:
                yield connection

        app = fastapi.FastAPI()

        @app.post("/{number}")
        def write(number: int, connection: Annotated[object, fastapi.Depends(database)]):
            insert(connection, number)
            connection.execute("SELECT pg_sleep(0.002)")
            if number % 2:
                raise fastapi.HTTPException(409)

        with TestClient(app) as client, ThreadPoolExecutor(12) as callers:
            statuses = list(callers.map(lambda number: client.post(f"/{number}").status_code, range(200)))
        assert statuses == [200, 409] * 100
        assert table.rows() == list(range(0, 200, 2))


@pytest.mark.parametrize("way", ["contextmanager", "ExitStack", "by hand"])
def test_two_blocks_that_one_worker_enters_are_two_transactions(block, table, insert, way):
    @contextlib.contextmanager
    def wrapped():
        with block() as connection:
            yield connection

    def enter(worker):
        if way == "ExitStack":
            stack = contextlib.ExitStack()
            return stack, worker.submit(stack.enter_context, block()).result()
        manager = wrapped() if way == "contextmanager" else block()
        return manager, worker.submit(manager.__enter__).result()

    with ThreadPoolExecutor(1) as worker:
        (failing, first), (passing, second) = enter(worker), enter(worker)
    # The worker has ended, and the blocks are still open.
    insert(first, 1), insert(second, 2)
    passing.__exit__(None, None, None)
    failing.__exit__(KeyError, KeyError(), None)
    assert table.rows() == [2]


def test_blocks_in_a_loop_over_a_generator_commit_although_the_loop_breaks(block, table, insert):
    def numbers():
        with block() as connection:
            yield from connection.execute("SELECT generate_series(1, 100)")

    for (number,) in numbers():
        with block() as connection:
            insert(connection, number)
        if number == 50:
            break
    assert table.rows() == list(range(1, 51))


@pytest.mark.parametrize("finished", [True, False])
def test_a_generator_that_another_greenlet_takes_over_keeps_its_transaction(block, table, insert, finished):
    def writer():
        with block() as connection:
            yield insert(connection, 1)
            yield insert(connection, 2)

    writing = writer()
    starter = Task(next, writing).join()
    eventually(lambda: starter.greenlet.dead)
    with block() as connection:  # by now the pool has had its chance to take the connection back
        connection.execute("SELECT pg_sleep(0.25)")
    next(writing)
    if finished:
        assert list(writing) == []
    del writing
    gc.collect()
    with block() as connection:
        insert(connection, 3)
    assert table.rows() == ([1, 2, 3] if finished else [3])
