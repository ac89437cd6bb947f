"""What FairPool does that QueuePool does not."""

import contextlib
import gc
import signal
import threading

import pytest
import sqlalchemy
from sqlalchemy import event, exc, orm, text

import greenpool
from greenpool.adapters.sqlalchemy import FairPool
from tests.frameworks.engines import ask, backend
from tests.frameworks.support import (
    ECHO,
    Deadline,
    all_at_once,
    metrics,
    only_pool,
    report,
    sessions,
    storm_of_nested_timeouts,
    terminate,
    until_sleeping,
)
from tests.support import PATIENCE, Task, call_soon, eventually, green, queue_up, run_all, spawn_linked, until_stats

ONE = {"pool_size": 1, "max_overflow": 0}


@pytest.fixture
def no_automatic_collections():
    gc.disable()
    yield
    gc.enable()


def test_waiters_are_served_in_order_and_a_holder_cannot_jump_the_queue(create):
    engine, order = create(**ONE), []

    def take(number):
        with engine.connect():
            order.append(number)

    with engine.connect():
        tasks = [queue_up(engine.pool.greenpool, lambda _, number=number: take(number)) for number in range(5)]
    take("again")
    for task in tasks:
        task.result()
    assert order == [0, 1, 2, 3, 4, "again"]


@pytest.mark.usefixtures("no_automatic_collections")
@pytest.mark.parametrize(
    "ending", ["returns", pytest.param("raises", marks=green), pytest.param("killed", marks=green)]
)
def test_a_dead_greenlet_loses_no_place_and_commits_nothing(create, table, capsys, ending):
    engine, inserted = create(**ONE), threading.Event()

    def leak():
        session = orm.Session(engine)
        session.execute(text(f"INSERT INTO {table} VALUES (1)"))
        inserted.set()
        if ending == "raises":
            raise KeyError
        if ending == "killed":
            threading.Event().wait(PATIENCE)

    kept = spawn_linked(leak)  # and with it, its exception
    assert inserted.wait(PATIENCE)
    if ending == "killed":
        kept.kill()
    with engine.begin() as connection:
        assert ask(connection, f"SELECT count(*) FROM {table}") == 0


@pytest.mark.usefixtures("no_automatic_collections")
def test_a_dead_greenlets_locks_are_freed_though_nobody_waits_in_the_pool(create, postgres_admin, table):
    engine = create()
    Task(lambda: engine.connect().execute(text(f"LOCK {table}")).close()).result()
    until_stats(engine.pool.greenpool, in_use=0, idle=1)
    assert table.rows() == []


@green
@pytest.mark.parametrize("raw", [False, True])
def test_a_swallowed_timeout_of_any_class_crosses_no_reply(create, postgres_admin, name, raw):
    engine = create(**ONE, pool_reset_on_return=None)

    def work():
        with engine.connect() as connection:
            with contextlib.suppress(Deadline):
                (connection.connection.cursor().execute if raw else connection.exec_driver_sql)(ECHO.format(1, 1))
            if not raw:
                connection.rollback()
                assert ask(connection, "SELECT 2") == 2

    first, task = backend(engine), Task(work)
    until_sleeping(postgres_admin, name)
    task.interrupt(Deadline())
    task.result()
    assert backend(engine) != first


def test_an_exception_from_a_signal_handler_crosses_no_reply(create):
    def handler(*_):
        raise Deadline

    class Signalling:
        """Stands in the driver's socket, so that the signal comes with the query sent and its reply unread."""

        def __getattr__(self, name):
            if name == "read":
                signal.raise_signal(signal.SIGUSR1)
            return getattr(stream, name)

    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        with create().connect() as connection:
            ask(connection, "SELECT 0")
            raw = connection.connection.dbapi_connection
            stream, raw._sock = raw._sock, Signalling()
            with pytest.raises(Deadline):
                ask(connection, "SELECT 1")
            assert connection.invalidated
    finally:
        signal.signal(signal.SIGUSR1, usual)


@green
def test_a_storm_of_nested_timeouts_crosses_no_reply_and_loses_no_place(create):
    engine = create(pool_size=2, max_overflow=1)
    backend(engine)

    def echo(token, delay):
        with engine.begin() if token[-1] < "5" else engine.connect() as connection:
            return ask(connection, ECHO.format(f"'{token}'", delay))

    storm_of_nested_timeouts(echo)
    assert len(all_at_once(3, engine.connect)) == 3
    until_stats(engine.pool.greenpool, in_use=0, waiting=0, idle=2)


@green
def test_a_connection_that_is_collected_in_the_hub_loses_no_place(create):
    engine = create(**ONE)
    held = [engine.raw_connection()]
    held[0].cursor().execute("SELECT 1")
    call_soon(held.clear)
    assert backend(engine)


def test_a_checkin_listener_that_raises_loses_no_place(create):
    engine = create(**ONE)
    event.listen(engine, "checkin", lambda *_: 1 / 0, once=True)
    with pytest.raises(ZeroDivisionError):
        backend(engine)
    assert backend(engine)


def test_an_idle_connection_is_checked_before_it_is_lent(create, postgres_admin, name):
    engine = create(check_after=0)
    first = backend(engine)
    assert backend(engine) == first
    terminate(postgres_admin, name)
    assert backend(engine) != first


def test_min_size_opens_connections_ahead(create, postgres_admin, name):
    engine = create(min_size=3)
    engine.pool.greenpool.wait_ready()
    assert sessions(postgres_admin, name) == 3
    engine.dispose()
    eventually(lambda: sessions(postgres_admin, name) == 0)


@green
def test_connect_timeout_bounds_a_silent_server(silent_port):
    engine = sqlalchemy.create_engine(
        f"postgresql+pg8000://me@127.0.0.1:{silent_port}/db", poolclass=FairPool, connect_timeout=0.1
    )
    with pytest.raises(exc.TimeoutError, match="connect_timeout"):
        engine.connect()


def test_max_uses_and_max_idle_close_connections(create, postgres_admin, name):
    engine = create(max_uses=2)
    assert len({backend(engine) for _ in range(4)}) == 2
    backend(create(max_idle=0.01))
    eventually(lambda: sessions(postgres_admin, name) == 0)


def test_refusals_are_sqlalchemys_errors_and_greenpools(create):
    engine = create(max_size=1, acquire_timeout=0.01)
    with engine.connect(), pytest.raises(exc.TimeoutError, match="1 in use") as caught:
        engine.connect()
    assert isinstance(caught.value, greenpool.PoolTimeout)
    engine = create(**ONE, max_waiting=0)
    with engine.connect(), pytest.raises(exc.TimeoutError, match="max_waiting") as caught:
        engine.connect()
    assert isinstance(caught.value, greenpool.PoolFull)


def test_engines_share_the_cap(create):
    greenpool.configure(max_connections=3)
    engines, live, most = [create(pool_size=10) for _ in range(2)], set(), []
    for engine in engines:
        event.listen(engine, "connect", lambda connection, _: (live.add(connection), most.append(len(live))))
        event.listen(engine, "close", lambda connection, _: live.remove(connection))
    run_all(40, lambda number: backend(engines[number % 2]))
    assert max(most) <= 3


@pytest.mark.parametrize("options", [{"suffix": "reports"}, {"pool_logging_name": "reports"}])
def test_the_report_names_the_pool_by_its_dialect_and_suffix(create, options):
    engine = create(**options)
    engine.dispose()
    with engine.connect():
        assert "sqlalchemy.postgresql#reports" in report() and '"sqlalchemy.postgresql"' in metrics()
        assert only_pool().in_use == 1


def test_an_engine_works_again_after_close_all(create, postgres_admin, name):
    engine = create()
    first = backend(engine)
    greenpool.close_all()
    eventually(lambda: sessions(postgres_admin, name) == 0)
    assert backend(engine) != first


@pytest.mark.parametrize(
    "options",
    [
        {"pool_size": -1},
        {"max_overflow": -2},
        {"pool_timeout": "soon"},
        {"min_size": 99},
        {"max_idle": 0},
        {"suffix": object()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_setting_is_an_argument_error(create, options):
    with pytest.raises(exc.ArgumentError, match=next(iter(options))):
        create(**options)


def test_every_setting_is_a_keyword_of_create_engine(create):
    settings = dict.fromkeys(greenpool.settings.NAMES, 7)
    taken = create(**settings).pool.greenpool.settings
    assert {name: getattr(taken, name) for name in settings} == settings
