"""Each scenario has the same outcome on QueuePool and on FairPool."""

import contextlib
import contextvars
import gc
import sqlite3
import threading
import traceback

import flask
import flask_sqlalchemy
import pytest
import sqlalchemy
from sqlalchemy import event, exc, orm, text

from tests.frameworks import engines
from tests.frameworks.engines import POOLS, ask, backend
from tests.frameworks.support import ECHO, all_at_once, sessions, terminate, until_sleeping
from tests.support import Interruption, Task, Timeout, eventually, green, pause, run_all, spawn_linked
from tools.servers import HOST, free_port

create = engines.create
ONE = {"pool_size": 1, "max_overflow": 0}
EVENTS = "first_connect connect checkout reset checkin invalidate soft_invalidate close detach close_detached"


@pytest.fixture(params=POOLS)
def poolclass(request):
    return POOLS[request.param]


@pytest.mark.parametrize("driver", ["pg8000", "psycopg"])
def test_two_connects_get_two_connections_and_only_a_commit_counts(create, table, driver):
    engine = create(driver)
    with engine.connect() as first, engine.connect() as second:
        first.execute(text(f"INSERT INTO {table} VALUES (1)"))
        assert ask(second, f"SELECT count(*) FROM {table}") == 0
        second.execute(text(f"INSERT INTO {table} VALUES (2)"))
        second.commit()
    assert table.rows() == [2]


def test_overflow_is_lent_and_closed_when_it_comes_back(create, postgres_admin, name):
    engine = create(pool_size=2, max_overflow=2, pool_timeout=0.05)
    held, pool = [engine.connect() for _ in range(4)], engine.pool
    assert (pool.size(), pool.checkedout(), pool.checkedin(), pool.overflow(), pool.timeout()) == (2, 4, 0, 2, 0.05)
    with pytest.raises(exc.TimeoutError):
        engine.connect()
    for connection in held:
        connection.close()
    assert (pool.checkedout(), pool.checkedin(), pool.overflow()) == (0, 2, 0)
    eventually(lambda: sessions(postgres_admin, name) == 2)


@pytest.mark.parametrize("options", [{"pool_size": 0, "max_overflow": 0}, {"pool_size": 1, "max_overflow": -1}])
def test_zero_and_minus_one_lift_the_limit(poolclass, tmp_path, options):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", poolclass=poolclass, **options)
    assert len(all_at_once(20, engine.connect)) == 20


def test_a_timeout_of_zero_refuses_only_when_the_pool_is_full(create):
    engine = create(**ONE, pool_timeout=0)
    with engine.connect(), pytest.raises(exc.TimeoutError):
        engine.connect()


def test_many_callers_share_few_connections(create):
    engine = create(pool_size=3, max_overflow=0)
    backend(engine)
    assert len(set(run_all(40, lambda _: backend(engine)))) <= 3


def test_recycle_replaces_an_old_connection(create):
    engine = create(**ONE, pool_recycle=0.05)
    first = backend(engine)
    pause(0.06)
    assert backend(engine) != first


@pytest.mark.parametrize(("pre_ping", "failures"), [(True, 0), (False, 1)])
def test_killed_connections_fail_one_query_or_none_with_pre_ping(create, postgres_admin, name, pre_ping, failures):
    engine = create("psycopg", pool_pre_ping=pre_ping)
    for connection in [engine.connect() for _ in range(4)]:
        connection.close()
    terminate(postgres_admin, name)
    errors = [error for _ in range(8) if (error := Task(backend, engine).join().error)]
    assert [type(error) for error in errors] == [exc.OperationalError] * failures


def test_listeners_hear_the_same_events(create):
    engine, heard = create(**ONE), []
    for each in EVENTS.split():
        event.listen(engine, each, lambda *_, each=each: heard.append(each))
    backend(engine)
    with engine.connect() as connection:
        connection.invalidate()
    raw = engine.raw_connection()
    raw.invalidate(soft=True)
    raw.close()
    with engine.connect() as connection:
        connection.detach()
        backend(engine)  # its place is free again
    engine.dispose()
    backend(engine)
    assert " ".join(heard) == (
        "first_connect connect checkout reset checkin checkout invalidate close checkin "
        "connect checkout soft_invalidate reset checkin close connect checkout detach "
        "connect checkout reset checkin reset close_detached close first_connect connect checkout reset checkin"
    )


def test_a_checkout_listener_can_refuse_a_connection(create):
    engine, refusals = create(**ONE), [exc.DisconnectionError(), KeyError()]
    first = backend(engine)

    @event.listens_for(engine, "checkout")
    def refuse(*_):
        if refusals:
            raise refusals.pop(0)

    with pytest.raises(KeyError):
        backend(engine)
    assert backend(engine) != first


def test_connecting_sees_the_callers_context(create):
    engine, token, seen = create(), contextvars.ContextVar("token"), []
    event.listen(engine, "do_connect", lambda *_: seen.append((token.get(), threading.get_ident())))
    token.set("secret")
    backend(engine)
    assert seen == [("secret", threading.get_ident())]


def test_info_lasts_as_long_as_the_connection_and_record_info_longer(create):
    engine = create(**ONE)
    with engine.connect() as connection:
        connection.connection.info["a"] = connection.connection.record_info["b"] = 1
    with engine.connect() as connection:
        assert connection.connection.info["a"] == 1
        connection.invalidate()
    with engine.connect() as connection:
        assert ("a" in connection.connection.info, connection.connection.record_info) == (False, {"b": 1})


def test_an_isolation_level_does_not_reach_the_next_holder(create):
    engine = create(**ONE)
    with engine.connect().execution_options(isolation_level="SERIALIZABLE") as connection:
        assert ask(connection, "SHOW transaction_isolation") == "serializable"
    with engine.connect() as connection:
        assert ask(connection, "SHOW transaction_isolation") == "read committed"


@pytest.mark.parametrize(("style", "rows"), [("rollback", []), ("commit", [1])])
def test_reset_on_return(create, table, style, rows):
    raw = create(pool_reset_on_return=style).raw_connection()
    raw.cursor().execute(f"INSERT INTO {table} VALUES (1)")
    raw.close()
    assert table.rows() == rows


def test_dispose_leaves_held_connections_working_and_starts_a_new_count(create, postgres_admin, name):
    engine = create(pool_size=2, max_overflow=0)
    with engine.connect() as held:
        first, pool = backend(engine), engine.pool
        engine.dispose()
        eventually(lambda: sessions(postgres_admin, name) == 1)
        assert (ask(held, "SELECT 1"), type(engine.pool), engine.pool.size()) == (1, type(pool), 2)
        assert len(all_at_once(2, engine.connect)) == 2
        assert backend(engine) != first
    pool.connect().close()
    pool.dispose()


def test_dispose_fails_no_waiter(create):
    engine, asking = create(**ONE), threading.Event()
    with engine.connect():
        pool = engine.pool
        waiter = Task(lambda: (asking.set(), pool.connect().close()))
        asking.wait()
        engine.dispose()
    waiter.result()
    pool.dispose()


def test_a_dropped_engine_closes_its_connections(create, postgres_admin, name):
    backend(create())
    create.made.clear()
    gc.collect()
    eventually(lambda: sessions(postgres_admin, name) == 0)


def test_a_dropped_connection_is_rolled_back_and_used_again(create, table):
    engine = create(**ONE)
    first = backend(engine)
    engine.connect().execute(text(f"INSERT INTO {table} VALUES (1)"))
    gc.collect()
    with engine.begin() as connection:
        assert ask(connection, "SELECT pg_backend_pid()") == first
    assert table.rows() == []


def test_a_session_outlives_the_greenlet_that_gave_it_a_connection(create, table):
    engine = create(**ONE, pool_timeout=0.4)

    def begin_and_fail():
        session.execute(text(f"INSERT INTO {table} VALUES (1)"))
        raise KeyError

    with orm.Session(engine) as session:
        assert isinstance(Task(begin_and_fail).join().error, KeyError)
        with pytest.raises(exc.TimeoutError):
            engine.connect()
        session.commit()
    assert table.rows() == [1]


def test_a_failed_connect_raises_the_drivers_error_and_loses_no_place(poolclass):
    engine = sqlalchemy.create_engine(f"postgresql+psycopg://{HOST}:{free_port()}/db", poolclass=poolclass, **ONE)
    for _ in range(3):
        with pytest.raises(exc.OperationalError, match="refused"):
            engine.connect()


@green
def test_a_kill_in_a_query_drops_the_connection(create, postgres_admin, name):
    engine = create(**ONE)

    def work():
        with engine.connect() as connection:
            ask(connection, ECHO.format("'late'", 5))

    task = Task(work)
    until_sleeping(postgres_admin, name)
    task.interrupt()
    assert isinstance(task.join().error, Interruption)
    with engine.connect() as connection:
        assert ask(connection, "SELECT 'mine'") == "mine"


@green
def test_a_timeout_between_queries_costs_no_transaction(create, table):
    with create().begin() as connection:
        connection.execute(text(f"INSERT INTO {table} VALUES (1)"))
        with Timeout(0.001, False):
            pause(10)
        with pytest.raises(exc.DBAPIError), connection.begin_nested():
            ask(connection, "SELECT 1 / 0")
        with pytest.raises(ValueError):
            connection.scalar(
                sqlalchemy.select(sqlalchemy.literal_column("'none'", sqlalchemy.Uuid(native_uuid=False)))
            )
    assert table.rows() == [1]


@pytest.mark.parametrize("how", ["file", "memory", "creator"])
def test_sqlite_with_its_thread_check(poolclass, tmp_path, caplog, how):
    path = tmp_path / "db"
    url, options = {
        "file": (f"sqlite:///{path}", {"connect_args": {"check_same_thread": True}}),
        "memory": ("sqlite://", {}),
        "creator": ("sqlite://", {"creator": lambda: sqlite3.connect(path)}),
    }[how]
    engine = sqlalchemy.create_engine(url, poolclass=poolclass, pool_size=1, pool_pre_ping=True, **options)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE numbers AS SELECT 7 AS n"))
        if Timeout is not None:
            with Timeout(0.001, False):
                pause(10)
    with engine.connect() as overflow, engine.connect() as connection:
        assert (ask(overflow, "SELECT n FROM numbers"), ask(connection, "SELECT 1")) == (7, 1)
    engine.dispose()
    assert not caplog.records


def test_an_sqlite_file_serves_many_threads(poolclass, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", poolclass=poolclass, **ONE)

    def echo(number):
        with engine.connect() as connection:
            return ask(connection, f"SELECT {number}")

    assert run_all(20, echo) == list(range(20))


def test_a_pool_made_by_hand_or_from_a_configuration(poolclass):
    pool = poolclass(lambda: sqlite3.connect(":memory:"), pool_size=2)
    pool.connect().close()
    configured = {"sqlalchemy.url": "sqlite://", "sqlalchemy.pool_size": "2"}
    for engine in (
        sqlalchemy.create_engine("sqlite://", pool=pool),
        sqlalchemy.engine_from_config(configured, poolclass=poolclass),
    ):
        with engine.connect() as connection:
            assert (ask(connection, "SELECT 1"), engine.pool.size()) == (1, 2)


def test_flask_sqlalchemy(poolclass, postgres, table):
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = postgres.url.replace("postgresql", "postgresql+psycopg")
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"poolclass": poolclass, **ONE}
    db = flask_sqlalchemy.SQLAlchemy(app)

    @app.post("/<int:number>")
    def add(number):
        db.session.execute(text(f"INSERT INTO {table} VALUES ({number})"))
        if number % 2:
            flask.abort(400)
        db.session.commit()
        return "", 201

    assert run_all(10, lambda number: app.test_client().post(f"/{number}").status_code) == [201, 400] * 5
    assert table.rows() == [0, 2, 4, 6, 8]
    with app.app_context():
        assert (type(db.engine.pool), db.engine.pool.checkedin()) == (poolclass, 1)
        db.engine.dispose()


@green
def test_an_error_tracker_finds_the_locals_of_a_greenlet_that_used_its_parents_session(create):
    engine, errors = create(pool_size=2, max_overflow=0), []

    def fail(order):
        session.execute(text("SELECT 1"))
        errors.append(KeyError())
        raise errors[0]

    with orm.Session(engine) as session:
        kept = spawn_linked(lambda: fail("tea"))
        eventually(lambda: kept.dead)
        backend(engine)
        pause(1.2)
    assert list(traceback.walk_tb(errors[0].__traceback__))[-1][0].f_locals.get("order") == "tea"


@green
def test_sessions_that_outlive_their_greenlets_cause_few_collections(create, monkeypatch):
    engine, collections = create(**ONE), []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))

    def serve(_):
        with orm.Session(engine) as session:
            Task(session.execute, text("SELECT 1")).result()
            pause(0.06)

    run_all(15, serve)
    assert len(collections) < 8


def test_a_connection_that_another_greenlet_closes_is_used_again(create):
    engine = create("psycopg", **ONE)
    with Task(engine.connect).result() as connection:
        first = ask(connection, "SELECT pg_backend_pid()")
    assert backend(engine) == first


def test_a_database_in_memory_survives_a_close_by_another_greenlet(poolclass):
    pool = poolclass(lambda: sqlite3.connect(":memory:", check_same_thread=False), pool_size=1, max_overflow=0)
    with contextlib.closing(Task(pool.connect).result()) as connection:
        connection.cursor().execute("CREATE TABLE numbers AS SELECT 7")
    with contextlib.closing(pool.connect()) as connection:
        assert connection.cursor().execute("SELECT * FROM numbers").fetchall() == [(7,)]
