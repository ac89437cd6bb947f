"""One scenario on psycopg_pool and on greenpool."""

import contextlib
import select

import psycopg
import psycopg_pool
import pytest
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import greenpool
from tests.drivers.support import run
from tests.support import eventually, run_all


@pytest.fixture(params=["psycopg_pool", "greenpool"])
def blocks(request, postgres):
    """It makes a pool, and returns what opens a block on it."""

    def theirs(url=postgres.url, max_size=1, configure=None, **options):
        pool = psycopg_pool.ConnectionPool(
            url, min_size=1, max_size=max_size, configure=configure, kwargs=options, open=False
        )
        return cleanup.enter_context(pool).connection

    def ours(url=postgres.url, max_size=1, **options):
        return greenpool.get_pool(url, max_size=max_size, **options).lease

    with contextlib.ExitStack() as cleanup:
        yield theirs if request.param == "psycopg_pool" else ours


@pytest.fixture
def tracing():
    """A tracer provider, and a function that gives the names of its spans."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    yield provider, lambda: [span.name for span in exporter.get_finished_spans()]
    if PsycopgInstrumentor().is_instrumented_by_opentelemetry:
        PsycopgInstrumentor().uninstrument()


def query_twice(block):
    for _ in range(2):
        with block() as connection:
            assert run(connection, "SELECT 1") == 1


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("options", [{}, {"cursor_factory": psycopg.ClientCursor, "target_session_attrs": "primary"}])
def test_opentelemetry_has_a_span_for_each_query(blocks, tracing, used_before, options):
    provider, spans = tracing
    if used_before:
        query_twice(blocks(**options))
    PsycopgInstrumentor().instrument(tracer_provider=provider)
    query_twice(block := blocks(**options))
    assert spans() == ["SELECT", "SELECT"]
    with block() as connection:
        assert isinstance(connection.cursor(), options.get("cursor_factory", psycopg.Cursor))


def test_a_connection_that_its_holder_instruments_stays_so(blocks, tracing):
    provider, spans = tracing
    with (block := blocks())() as connection:
        PsycopgInstrumentor.instrument_connection(connection, provider)
    query_twice(block)
    assert spans() == ["SELECT", "SELECT"]


def test_notifications_wait_for_a_later_block(blocks, postgres_admin, name):
    block = blocks()
    with block() as connection:
        connection.execute(f"LISTEN {name}; NOTIFY {name}, 'while held'")
    postgres_admin.execute(f"NOTIFY {name}, 'while idle'")
    eventually(lambda: select.select([connection.fileno()], [], [], 0)[0])
    with block() as connection:
        heard = [each.payload for each in connection.notifies(stop_after=2, timeout=5)]
    assert heard == ["while held", "while idle"]


def test_a_transaction_after_a_statement_is_a_savepoint(blocks, table):
    with pytest.raises(KeyError), blocks()() as connection:
        connection.execute("SELECT 1")
        with connection.transaction():
            connection.execute(f"INSERT INTO {table} VALUES (1)")
        raise KeyError
    assert table.rows() == []


def test_a_block_may_catch_the_failure_of_its_only_statement(blocks):
    block = blocks()
    for statement in ("SELECT 1 / 0", "SELECT pg_terminate_backend(pg_backend_pid())"):
        with block() as connection, pytest.raises(psycopg.DatabaseError):
            connection.execute(statement)
    query_twice(block)


def test_nobody_fails_on_a_server_that_allows_three_connections(blocks, postgres, postgres_admin, name):
    postgres_admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'x' CONNECTION LIMIT 3")
    block = blocks(f"postgresql://{name}:x@{postgres.address}/postgres", max_size=10)

    def work(_):
        backends = set()
        for _ in range(5):
            with block() as connection:
                backends.add(run(connection, "SELECT pg_backend_pid() FROM pg_sleep(0.005)"))
        return backends

    assert 1 <= len(set().union(*run_all(30, work))) <= 3
