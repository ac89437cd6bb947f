"""Datadog wraps each connection in a proxy, and cannot be taken out of a process again."""

from tests.support import run_program
from tools.servers import HOST, free_port


def test_datadog_sees_the_same_queries_as_through_psycopg_pool(postgres, table, monkeypatch):
    for name in ("INSTRUMENTATION_TELEMETRY", "REMOTE_CONFIGURATION", "CRASHTRACKING", "TRACE_STATS_COMPUTATION"):
        monkeypatch.setenv(f"DD_{name}_ENABLED", "false")
    monkeypatch.setenv("DD_TRACE_AGENT_URL", f"http://{HOST}:{free_port()}")
    run_program(
        """
        import sys, ddtrace, psycopg_pool, greenpool
        from ddtrace.trace import TraceFilter, tracer

        class Keep(TraceFilter):
            def process_trace(self, trace):
                queries.extend(span.resource for span in trace if span.name == "postgres.query")

        tracer.configure(trace_processors=[Keep()])
        ddtrace.patch(psycopg=True)
        url, insert = sys.argv[1], f"INSERT INTO {sys.argv[2]} VALUES (%s)"
        with psycopg_pool.ConnectionPool(url, min_size=1) as theirs:
            for first, block in ((1, theirs.connection), (3, greenpool.get_pool(url, check_after=0).lease)):
                queries = []
                for number in (first, first + 1):
                    with block() as connection:
                        connection.execute(insert, [number])
                assert queries == [insert] * 2, queries
        """,
        *(postgres.url, table),
    )
    assert table.rows() == [1, 2, 3, 4]
