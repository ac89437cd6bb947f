"""A program that is right on a bare DB-API connection is right in a `DBAPI` block."""

import contextlib
import functools
import http.server
import sqlite3
import threading

import duckdb
import pg8000.dbapi
import pytest
import requests

import greenpool
from greenpool.drivers.dbapi import DBAPI
from tests.drivers.support import run
from tests.support import Timeout, green, pause
from tools.servers import HOST


@pytest.fixture(params=["bare", "greenpool"])
def blocks(request):
    """Given a module's `connect`, it returns what opens a transaction on one connection."""

    def bare(connect, **options):
        connection = cleanup.enter_context(contextlib.closing(connect()))

        @contextlib.contextmanager
        def block():
            try:
                yield connection
            except BaseException:
                with contextlib.suppress(Exception):
                    connection.rollback()
                raise
            connection.commit()

        return block

    def pooled(connect, **options):
        return cleanup.enter_context(greenpool.Pool(DBAPI(connect, blocking=True, **options), check_after=0)).lease

    with contextlib.ExitStack() as cleanup:
        yield bare if request.param == "bare" else pooled


@pytest.fixture
def pg8000_connect(postgres):
    return functools.partial(pg8000.dbapi.connect, user="postgres", host=HOST, port=postgres.port)


def memory():
    return sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)


class WithoutRollback:
    def __init__(self):
        connection = memory()
        self.cursor, self.commit, self.close = connection.cursor, connection.commit, connection.close


class RefusingRollback(WithoutRollback):
    def rollback(self):
        raise sqlite3.NotSupportedError("no transactions here")


@pytest.mark.parametrize("connect", [duckdb.connect, WithoutRollback, RefusingRollback])
def test_a_module_whose_rollback_is_absent_or_raises_keeps_its_connection(blocks, connect):
    block = blocks(connect)  # each of these databases lives only as long as its connection
    with block() as connection:
        connection.cursor().execute("CREATE TABLE numbers (n int)")
    with pytest.raises(KeyError), block() as connection:
        run(connection, "INSERT INTO numbers VALUES (1)")
        raise KeyError
    with block() as connection:
        assert run(connection, "SELECT count(*) FROM numbers") == 1


def test_duckdbs_own_transactions_are_committed_and_rolled_back(blocks):
    block = blocks(duckdb.connect)
    with block() as connection:
        connection.begin().execute("CREATE TABLE numbers AS SELECT 1 n")
    with pytest.raises(KeyError), block() as connection:
        connection.begin().execute("INSERT INTO numbers VALUES (2)")
        raise KeyError
    with block() as connection:
        assert connection.execute("SELECT n FROM numbers").fetchall() == [(1,)]


def test_what_the_connect_function_sets_up_stays(blocks, pg8000_connect):
    def connect():
        run(connection := pg8000_connect(), "SET search_path = tenant")
        return connection

    with blocks(connect)() as connection:
        assert run(connection, "SHOW search_path") == "tenant"


def wait_for_an_event():
    assert not threading.Event().wait(0.01)


def call_over_http():
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    with http.server.HTTPServer((HOST, 0), Handler) as server:
        (serving := threading.Thread(target=server.handle_request)).start()
        with requests.Session() as session:
            session.trust_env = False
            for _ in range(2):  # urllib3 polls a socket that it uses again
                assert session.get(f"http://{HOST}:{server.server_port}", timeout=20).status_code == 204
        serving.join()


def swallow_a_timeout():
    with Timeout(0.001, False):
        pause(20)


@pytest.mark.parametrize("detour", [wait_for_an_event, call_over_http, pytest.param(swallow_a_timeout, marks=green)])
def test_an_insert_before_a_wait_is_committed(blocks, pg8000_connect, table, detour):
    block, backends = blocks(pg8000_connect), set()
    for number in (1, 2):
        with block() as connection:
            run(connection, f"INSERT INTO {table} VALUES ({number})")
            backends.add(run(connection, "SELECT pg_backend_pid()"))
            detour()
    assert table.rows() == [1, 2] and len(backends) == 1


@green
@pytest.mark.parametrize("ping", ["SELECT 1", "select 1 from (select 2)", "VALUES (1);"])
@pytest.mark.parametrize("rows", [None, sqlite3.Row, lambda _, row: {"first": row[0]}, lambda _, row: row[0]])
def test_a_swallowed_timeout_is_harmless_with_any_ping_and_rows(blocks, ping, rows):
    block = blocks(memory, ping=ping)
    with block() as connection:
        connection.row_factory = rows
        connection.executescript("BEGIN; CREATE TABLE numbers AS SELECT 1")
        swallow_a_timeout()
    with block() as connection:
        connection.rollback()
        assert len(connection.execute("SELECT * FROM numbers").fetchall()) == 1


@green
@pytest.mark.parametrize("connect", [memory, duckdb.connect])
def test_a_database_in_memory_outlives_a_timeout(blocks, connect):
    block = blocks(connect)
    with block() as connection:
        connection.execute("CREATE TABLE numbers AS SELECT 1")
    with Timeout(0.05, False), block():
        pause(20)
    with block() as connection:
        assert run(connection, "SELECT count(*) FROM numbers") == 1
