import psycopg
import pytest
from psycopg.adapt import AdaptersMap
from psycopg.rows import dict_row
from psycopg.types import TypeInfo
from psycopg.types.string import StrDumper, TextLoader

import greenpool
from greenpool import PoolTimeout
from greenpool.drivers.postgresql import driver
from greenpool.testing import Relay
from tests.drivers.support import barrier, blocked_backends, run
from tests.support import RUNTIME, Task, eventually, green, lease_once, run_program, until_stats
from tools.servers import HOST, free_port


@pytest.fixture
def connect(postgres):
    return lambda **options: greenpool.get_pool(postgres.url, max_size=1, **options)


def test_psycopgs_features_work(connect, table):
    pool = connect()
    with pool.lease() as connection:
        assert isinstance(connection, psycopg.Connection)
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for number in range(3):
                copy.write_row([number])
        with connection.pipeline():
            connection.cursor().executemany(f"INSERT INTO {table} VALUES (%s)", [[3], [4]])
        with connection.transaction(force_rollback=True):
            connection.execute(f"DELETE FROM {table}")
        with connection.cursor("named") as cursor:
            assert len(cursor.execute(f"SELECT * FROM {table}").fetchall()) == 5
        assert len(list(connection.cursor().stream(f"SELECT * FROM {table}"))) == 5
        large = "x" * 8_000_000  # more than the socket's buffers take
        assert run(connection, "SELECT %s::text", large) == large
    assert table.rows() == [0, 1, 2, 3, 4] and lease_once(pool) is connection


def test_notifications_arrive_and_their_timeout_holds(connect, postgres_admin, name):
    with connect(autocommit=True).lease() as connection:
        connection.execute(f"LISTEN {name}")
        assert list(connection.notifies(timeout=0.02)) == []
        Task(postgres_admin.execute, f"NOTIFY {name}, 'news'")
        assert [each.payload for each in connection.notifies(stop_after=1, timeout=20)] == ["news"]


def test_a_holders_modes_do_not_reach_the_next(connect, table):
    pool = connect()
    with pool.lease() as first:
        first.autocommit, first.read_only, first.row_factory = True, True, dict_row
        first.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    with pytest.raises(KeyError), pool.lease() as second:
        assert second is first and run(second, "SHOW transaction_isolation") == "read committed"
        second.execute(f"INSERT INTO {table} VALUES (1)")
        raise KeyError
    assert table.rows() == []


def test_a_holders_adapters_and_handlers_do_not_reach_the_next(connect, name):
    lasting, heard = [], []
    pool = connect(configure=lambda connection: connection.add_notice_handler(lasting.append))
    with pool.lease() as first:
        first.adapters.register_loader("int4", TextLoader)
        first.add_notice_handler(heard.append)
        first.add_notify_handler(heard.append)
        first.prepared_max = 1
        assert run(first, "SELECT 1") == "1"
    with pool.lease() as second:
        assert second is first and run(second, "SELECT 1") == 1 and second.prepared_max == 100
        second.execute(f"DO $$BEGIN RAISE NOTICE 'hello'; END$$; LISTEN {name}; NOTIFY {name}, 'second'")
        second.commit()
        assert [each.payload for each in second.notifies(timeout=0)] == ["second"]
    assert len(lasting) == 1 and not heard


@pytest.mark.parametrize(
    "change",
    [
        lambda adapters: adapters.register_loader("int4", TextLoader),
        lambda adapters: adapters.register_dumper(int, StrDumper),
        lambda adapters: adapters.types.add(TypeInfo("mine", 99998, 99999)),
    ],
)
def test_each_change_to_the_adapters_is_noticed(connect, change):
    pool = connect()
    for _ in range(3):
        with pool.lease() as connection:
            assert run(connection, "SELECT %s::int", 1) == 1 and connection.adapters.types.get("mine") is None
            change(connection.adapters)


def test_a_two_phase_transaction_does_not_reach_the_next_holder(connect, table):
    pool = connect()
    with pool.lease() as first, pytest.raises(psycopg.Error, match="prepared transactions are disabled"):
        first.tpc_begin("first")
        first.tpc_prepare()  # refused or not, the session is idle and psycopg is still in the transaction
    with pool.lease() as second:
        second.execute(f"INSERT INTO {table} VALUES (1)")
    assert table.rows() == [1]


def test_transaction_is_a_savepoint_in_a_block_and_commits_outside_one(connect, table):
    pool = connect()
    with greenpool.scope():
        pool.current()
        with pytest.raises(KeyError), pool.lease() as connection:
            with connection.transaction():
                connection.execute(f"INSERT INTO {table} VALUES (1)")
            raise KeyError
        with pool.client.transaction():
            with pool.lease():
                connection.execute(f"INSERT INTO {table} VALUES (2)")
            assert table.rows() == []
    with connect(autocommit=True).lease() as connection:
        with connection.transaction():
            connection.execute(f"INSERT INTO {table} VALUES (3)")
        assert table.rows() == [2, 3]


def test_with_ends_the_transaction_and_keeps_the_connection(connect, table):
    pool = connect()
    with greenpool.scope():
        with pytest.raises(KeyError), pool.client as connection:
            connection.execute(f"INSERT INTO {table} VALUES (1)")
            raise KeyError
        with pool.client as connection:
            connection.execute(f"INSERT INTO {table} VALUES (2)")
    with pytest.raises(KeyError), pool.lease():
        with connection:
            connection.execute(f"INSERT INTO {table} VALUES (3)")
        raise KeyError
    assert table.rows() == [2] and pool.stats().created == 1


def test_a_with_in_a_closed_generator_is_rolled_back_before_the_next_statement(connect, table):
    def writer():
        with pool.client as connection:
            yield connection.execute(f"INSERT INTO {table} VALUES (1)")

    pool = connect()
    with greenpool.scope():
        next(abandoned := writer())
        abandoned.close()
        with pool.lease() as connection:
            connection.execute(f"INSERT INTO {table} VALUES (2)")
    assert table.rows() == [2]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("psycopg.__version__ = '3.2.3'", "does not support psycopg 3.2.3. Install"),
        ("psycopg.__version__ = '4.0.0'", "does not support psycopg 4.0.0. Install"),
        ("del psycopg.BaseConnection._rollback_gen", "lacks psycopg.Connection._rollback_gen"),
        ("psycopg.Connection.wait = lambda self, work: None", "lacks psycopg.Connection.wait"),
    ],
)
def test_an_unsupported_psycopg_is_named(change, complaint):
    source = f"""
        import psycopg, greenpool
        {change}
        try:
            greenpool.get_pool("postgresql://db")
        except ImportError as error:
            print(error)
    """
    assert complaint in run_program(source)


def test_options_and_hooks(connect):
    def configure(connection):
        connection.execute("SET work_mem = '7MB'")
        connection.commit()
        connection.read_only = True

    context = AdaptersMap(psycopg.adapters)
    context.register_loader("int4", TextLoader)
    pool = connect(row_factory=dict_row, context=context, configure=configure, application_name="two words")
    query = "SELECT 1 one, current_setting('work_mem') memory, current_setting('application_name') app"
    for _ in range(2):
        with pool.lease() as connection:
            assert connection.execute(query).fetchone() == {"one": "1", "memory": "7MB", "app": "two words"}
            assert connection.read_only

    pool = connect(reset=lambda connection: connection.execute("DISCARD ALL"), prepare_threshold=None)
    for _ in range(2):
        with pool.lease() as connection:
            connection.execute("CREATE TEMPORARY TABLE mine ()")
    assert pool.stats().created == 1 and not connection.autocommit


def test_a_failing_configure_reaches_the_caller_and_leaks_nothing(connect, postgres_admin, name):
    with pytest.raises(psycopg.errors.SyntaxError):
        lease_once(connect(application_name=name, configure=lambda connection: connection.execute("nonsense")))
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
    eventually(lambda: not run(postgres_admin, query, name))


@pytest.mark.parametrize("left", ["stream", "pipeline", "transaction", "closed"])
def test_a_connection_left_in_the_middle_of_something_is_replaced(connect, left):
    pool = connect()
    with greenpool.scope():
        first = pool.current()
        if left == "stream":
            next(unfinished := first.cursor().stream("SELECT generate_series(1, 10)"))
        elif left == "closed":
            first.close()
        else:
            (unfinished := getattr(first, left)()).__enter__()
    with pool.lease() as second:
        assert second is not first and run(second, "SELECT 1") == 1
    if left in ("pipeline", "transaction"):
        unfinished.__exit__(KeyError, KeyError(), None)


def test_a_holder_may_close_its_connection_itself(connect, table):
    with connect().lease() as connection:
        connection.execute(f"INSERT INTO {table} VALUES (1)")
        connection.commit()
        connection.close()
    assert table.rows() == [1]


@green
@pytest.mark.parametrize("old_libpq", [False, True])
def test_an_interrupted_statement_is_cancelled_on_the_server(connect, postgres_admin, monkeypatch, old_libpq):
    if old_libpq:
        monkeypatch.setattr(psycopg.capabilities, "has_cancel_safe", lambda: False)
    pool = connect()
    with barrier(postgres_admin) as stalled:
        task = Task(greenpool.scope(run), pool.client, stalled)
        eventually(lambda: blocked_backends(postgres_admin))
        task.interrupt()
        eventually(lambda: not blocked_backends(postgres_admin))


def test_a_cancel_request_that_gets_no_answer_does_not_hold_the_connections_place(postgres, monkeypatch):
    monkeypatch.setattr(driver, "CANCEL_TIMEOUT", 60)
    with Relay(postgres.port) as relay:
        pool = greenpool.get_pool(f"postgresql://postgres@{HOST}:{relay.port}/postgres")
        with greenpool.scope():
            connection = pool.current()
            relay.go_silent()
            connection.pgconn.send_query(b"SELECT 1")
        until_stats(pool, open=0)
        eventually(lambda: relay.accepted == 2)


@pytest.mark.parametrize("how", ["cancel", "close", "close the pool"])
def test_a_statement_can_be_ended_from_outside(connect, postgres_admin, how):
    pool = connect()
    connection = lease_once(pool)
    with barrier(postgres_admin) as stalled:
        task = Task(greenpool.scope(run), pool.client, stalled)
        eventually(lambda: blocked_backends(postgres_admin))
        if how == "cancel":
            connection.cancel_safe()
        elif how == "close" and RUNTIME != "threads":
            connection.close()
        else:
            pool.close(timeout=0)
        assert isinstance(task.join().error, psycopg.OperationalError)
    until_stats(pool, in_use=0)


def test_a_password_is_checked_and_shows_nowhere(postgres, postgres_admin, name):
    postgres_admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'p@ss/w?rd#'")
    right = greenpool.get_pool(f"postgres://{name}:p%40ss%2Fw?rd#@{postgres.address}/postgres")
    assert run(right.client, "SELECT current_user") == name
    wrong = greenpool.get_pool(f"postgres://{name}:hunter2@{postgres.address}/postgres")
    with pytest.raises(psycopg.OperationalError, match="password authentication failed") as caught:
        lease_once(wrong)
    assert "hunter2" not in repr((caught.value, wrong, wrong.key, wrong.name, wrong.client))


def test_each_host_is_tried(postgres):
    dead = f"{HOST}:{free_port()}"
    assert lease_once(greenpool.get_pool(f"postgresql://postgres@{dead},localhost:{postgres.port}/postgres"))
    with pytest.raises(psycopg.OperationalError, match="refused"):
        lease_once(greenpool.get_pool(f"postgresql://{dead}"))
    with pytest.raises(psycopg.OperationalError, match="sslmode"):
        lease_once(greenpool.get_pool(postgres.url, sslmode="yes"))
    with pytest.raises(psycopg.OperationalError, match="SSL was required"):
        lease_once(greenpool.get_pool(f"{postgres.url}?sslmode=require"))


def test_a_silent_server_is_given_up_at_connect_timeout(silent_port):
    pool = greenpool.get_pool(f"postgresql://{HOST}:{silent_port}?connect_timeout=0.1")
    with pytest.raises((PoolTimeout, psycopg.errors.ConnectionTimeout)):
        lease_once(pool)
    until_stats(pool, connecting=0, open=0)


@green
def test_a_pool_made_before_patching_cooperates(postgres):
    """As under `gunicorn --preload`."""
    run_program(
        """
        import sys, greenpool
        pool = greenpool.get_pool(sys.argv[2], options="-c lock_timeout=10s")
        tools.runtimes.patch(sys.argv[1])
        from tests.support import Task, eventually
        with pool.lease() as connection:
            connection.execute("SELECT pg_advisory_xact_lock(2)")
            tasks = [Task(lambda: pool.client.execute("SELECT pg_advisory_xact_lock_shared(2)")) for _ in range(2)]
            eventually(lambda: connection.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount == 2)
        assert all(task.result() for task in tasks)
        """,
        *(RUNTIME, postgres.url),
        runtime="threads",
    )


@green
def test_a_forked_child_does_not_go_on_with_its_parents_handshake():
    run_program("""
        import os, socket, greenpool
        from tests.support import Task, eventually, lease_once
        listener = socket.create_server(("127.0.0.1", 0))
        pool = greenpool.get_pool(f"postgresql://127.0.0.1:{listener.getsockname()[1]}?gssencmode=disable")
        task = Task(lease_once, pool)
        server = listener.accept()[0]
        assert len(server.recv(8)) == 8  # it asks for TLS, and waits for the answer
        [worker] = greenpool.runtime.current_hub().workers
        if not (child := os.fork()):
            eventually(lambda: worker.dead, 5)
            os._exit(not isinstance(task.join(5).error, greenpool.PoolClosed))
        assert os.waitpid(child, 0)[1] == 0
        server.sendall(b"N")
        assert b"user" in server.recv(1000)
    """)


def test_a_forked_child_neither_commits_nor_says_goodbye(postgres, table):
    run_program(
        """
        import os, sys, greenpool
        pool, child = greenpool.get_pool(sys.argv[1]), None
        try:
            with pool.lease() as connection:
                connection.execute(f"INSERT INTO {sys.argv[2]} VALUES (1)")
                if child := os.fork():
                    assert os.waitpid(child, 0)[1] == 0
                    connection.rollback()
                    connection.execute(f"INSERT INTO {sys.argv[2]} VALUES (2)")
        except greenpool.PoolClosed:
            connection.close()
        else:
            assert child
        """,
        *(postgres.url, table),
    )
    assert table.rows() == [2]
