import contextlib
import functools
import sqlite3
import threading

import pg8000.dbapi
import psycopg
import pytest

import greenpool
from greenpool.drivers import dbapi
from greenpool.drivers.dbapi import DBAPI
from tests.drivers.support import barrier, blocked_backends, pg8000_pool, run
from tests.support import GREEN, Interruption, Task, Timeout, eventually, green, lease_once, pause
from tools.servers import HOST


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE numbers (n)")
    return functools.partial(sqlite3.connect, tmp_path / "shop.db", check_same_thread=False, timeout=0)


def count(database):
    with contextlib.closing(database()) as connection:
        return run(connection, "SELECT count(*) FROM numbers")


def test_only_a_callable_that_is_named_as_such_commits(database):
    for factory, rows in ((database, 0), (DBAPI(database), 1)):
        with greenpool.Pool(factory) as pool, pool.lease() as connection:
            connection.execute("INSERT INTO numbers VALUES (1)")
        assert count(database) == rows


def test_equal_arguments_give_one_pool():
    def find(**options):
        return greenpool.get_pool(DBAPI(pg8000.dbapi.connect), **{"user": "app", "password": "hunter2"} | options)

    pool = find()
    assert find() is pool and find(password="other") is not pool
    assert pool is not greenpool.get_pool(pg8000.dbapi.connect, user="app", password="hunter2")
    assert pool.name == "pg8000.dbapi.connect"
    assert "hunter2" not in repr(DBAPI(pg8000.dbapi.connect)(password="hunter2"))
    with pytest.raises(TypeError, match="did you mean 'host'"):
        find(hots="db")
    with pytest.raises(TypeError, match="cannot be given with a driver"):
        find(reset=print)
    with pytest.raises(TypeError, match="needs a connect function, not module"):
        DBAPI(sqlite3)


def test_an_interrupted_holders_locks_are_gone_when_its_block_ends(database):
    pool = greenpool.Pool(DBAPI(database))
    with pytest.raises(Interruption), pool.lease() as connection:
        connection.execute("INSERT INTO numbers VALUES (1)")
        raise Interruption
    with contextlib.closing(database()) as other:
        other.execute("BEGIN EXCLUSIVE")
    assert count(database) == 0


def test_a_module_that_blocks_is_named_once(database, caplog, monkeypatch):
    dbapi.records(dbapi._Reported).clear()
    lease_once(greenpool.Pool(DBAPI(database, blocking=True)))
    assert not caplog.records
    for _ in range(2):
        lease_once(greenpool.Pool(DBAPI(database)))
    assert ["sqlite3 does not yield" in message for message in caplog.messages] == [True] * GREEN


def test_a_ping_that_the_database_refuses_is_the_callers_error(database):
    with pytest.raises(sqlite3.OperationalError, match="no such table: dual"):
        lease_once(greenpool.Pool(DBAPI(database, ping="SELECT 1 FROM dual")))
    with pytest.raises(greenpool.PoolError, match="returned no row"):
        lease_once(greenpool.Pool(DBAPI(database, ping="SELECT 1 WHERE 0")))


def test_a_commit_that_the_module_would_turn_into_a_rollback_raises(postgres):
    pool = greenpool.get_pool(DBAPI(psycopg.connect, blocking=True), conninfo=postgres.url)
    with pytest.raises(psycopg.errors.InFailedSqlTransaction), pool.lease() as connection:
        with contextlib.suppress(psycopg.DataError):
            connection.execute("SELECT 1 / 0")
        assert connection.info.transaction_status.name == "INERROR"


def test_a_connection_that_is_one_reply_behind_is_not_lent_again(postgres):
    pool = pg8000_pool(postgres, max_size=1)
    with pytest.raises(TimeoutError), pool.lease() as first:
        # As a module's own read timeout leaves it: the query is sent, and its reply unread.
        first.send_QUERY("SELECT 'abandoned'")
        first._sock.flush()
        raise TimeoutError
    with pool.lease() as second:
        assert second is not first and run(second, "SELECT 'own'") == "own"


def test_a_rollback_that_fails_in_a_new_way_closes_the_connection(database):
    class Connection(sqlite3.Connection):
        def rollback(self):
            raise sqlite3.OperationalError("disk I/O error" if self.in_transaction else "no transaction is active")

    pool = greenpool.Pool(DBAPI(functools.partial(database, factory=Connection), blocking=True), max_size=1)
    with pytest.raises(KeyError), pool.lease() as first:
        first.execute("INSERT INTO numbers VALUES (1)")
        raise KeyError
    assert lease_once(pool) is not first and count(database) == 0


@green
@pytest.mark.parametrize("reply", ["arrives", "never comes"])
@pytest.mark.parametrize(("where", "complaint"), [("in", "nothing was committed"), ("before", "cannot begin")])
def test_a_timeout_that_left_a_reply_unread_fails_the_block(postgres, postgres_admin, table, reply, where, complaint):
    driver = DBAPI(pg8000.dbapi.connect, ping_timeout=20 if reply == "arrives" else 0.1)
    pool = greenpool.get_pool(driver, user="postgres", host=HOST, port=postgres.port, max_size=1)
    swallowed, go_on = threading.Event(), threading.Event()

    def swallow(connection):
        run(connection, f"INSERT INTO {table} VALUES (1)")
        with contextlib.suppress(Interruption):
            run(connection, stalled)  # its reply is the row that the usual ping expects
        swallowed.set()
        go_on.wait(20)

    def work():
        if where == "before":
            swallow(pool.current())
        with pool.lease() as connection:
            swallow(connection)

    with barrier(postgres_admin) as stalled:
        task = Task(work)
        eventually(lambda: blocked_backends(postgres_admin))
        task.interrupt()
        assert swallowed.wait(20)
        if reply == "never comes":
            go_on.set()
            task.join()
    go_on.set()
    with pytest.raises(greenpool.PoolError, match=complaint):
        task.result()
    with pool.lease() as connection:
        run(connection, f"INSERT INTO {table} VALUES (2)")
    assert table.rows() == [2]


@green
def test_a_harmless_timeout_before_a_block_does_not_fail_it(postgres, table):
    pool = pg8000_pool(postgres)
    with greenpool.scope():
        run(pool.current(), f"INSERT INTO {table} VALUES (1)")
        with Timeout(0.001, False):
            pause(20)
        with pool.lease() as connection:
            run(connection, f"INSERT INTO {table} VALUES (2)")
    assert table.rows() == [1, 2]
