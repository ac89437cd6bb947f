"""Each scenario has the same outcome on Django's own pool and on greenpool's backend."""

import contextlib
import datetime
import threading

import greenlet
import psycopg
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, IntegrityError, OperationalError, connections, transaction
from django.db.backends.signals import connection_created
from django.test import override_settings

from tests.frameworks import django_site
from tests.frameworks.django_site import ENGINES, request
from tests.frameworks.support import all_at_once, listening, sessions, terminate
from tests.support import GREEN, Task, eventually, run_all

database = django_site.database
ONE = {"min_size": 1, "max_size": 1}


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


def test_atomic_commits_and_savepoints_roll_back_only_their_part(database):
    db, called = database(), []
    with request(), transaction.atomic(db.alias):
        db.numbers.create(n=1)
        with pytest.raises(IntegrityError), transaction.atomic(db.alias):
            db.numbers.create(n=2)
            transaction.on_commit(lambda: called.append("inner"), db.alias)
            db.numbers.create(n=1)
        transaction.on_commit(lambda: called.append("outer"), db.alias)
        db.numbers.create(n=3)
    with request(), pytest.raises(KeyError), transaction.atomic(db.alias):
        db.numbers.create(n=4)
        raise KeyError
    assert (db.rows(), called) == ([1, 3], ["outer"])


def test_requests_take_turns_on_few_connections(database):
    db = database({"min_size": 1, "max_size": 3})

    def serve(number):
        with request(), transaction.atomic(db.alias):
            db.numbers.create(n=number)
            backend = db.backend()
            transaction.set_rollback(number % 2, db.alias)
        return backend

    assert len(set(run_all(30, serve))) <= 3
    assert db.rows() == list(range(0, 30, 2))


def test_pool_true_means_four_connections(database):
    db = database(True)

    @contextlib.contextmanager
    def hold():
        with request():
            yield db.backend()

    backends = set(all_at_once(4, hold))
    assert set(run_all(20, lambda _: all_at_once(1, hold)[0])) <= backends and len(backends) == 4


@pytest.mark.parametrize("binding", [False, True])
def test_a_server_side_cursor_reads_in_chunks(database, binding):
    db = database(ONE, {"server_side_binding": binding})
    db.ask("INSERT INTO number SELECT generate_series(1, 10)")
    first = db.backend()
    for block in (contextlib.nullcontext(), transaction.atomic(db.alias)):
        with request(), block:
            rows = db.numbers.order_by("n").iterator(chunk_size=3)
            assert (next(rows).n, db.ask("SELECT count(*) FROM pg_cursors WHERE name <> ''")) == (1, 1)
            assert [row.n for row in rows] == list(range(2, 11))
    assert db.backend() == first


def test_aliases_with_equal_settings_have_their_own_pools_and_transactions(database):
    first, second = database(ONE), database(ONE)
    with transaction.atomic(first.alias):
        first.numbers.create(n=1)
        assert second.rows() == []
    assert second.rows() == [1]


def test_a_transaction_left_open_is_rolled_back_at_the_end_of_the_request(database):
    db = database(ONE)
    with request():
        transaction.set_autocommit(False, db.alias)
        db.numbers.create(n=1)
    with request():
        db.numbers.create(n=2)
    assert database().rows() == [2]


def test_autocommit_false_needs_a_commit_in_each_request(database):
    db = database(ONE, AUTOCOMMIT=False)
    for number in range(4):
        with request():
            db.numbers.create(n=number)
            if number % 2:
                transaction.commit(db.alias)
    assert db.rows() == [1, 3]


def test_closing_inside_atomic_loses_the_transaction_and_says_so(database):
    db = database(ONE)
    with transaction.atomic(db.alias):
        db.numbers.create(n=1)
        db.connection.close()
        with pytest.raises(Error):
            db.numbers.create(n=2)
    assert db.rows() == []


def test_each_checkout_has_the_isolation_level_and_time_zone(database):
    db = database(ONE, {"isolation_level": psycopg.IsolationLevel.SERIALIZABLE}, TIME_ZONE="Asia/Tokyo")
    for _ in range(2):
        with request(), transaction.atomic(db.alias):
            assert (db.ask("SHOW transaction_isolation"), db.ask("SHOW TimeZone")) == ("serializable", "Asia/Tokyo")
            assert db.ask("SELECT now()").utcoffset() == datetime.timedelta(hours=9)
            assert db.ask("""SELECT '{"a": 1}'::jsonb""") == '{"a": 1}'  # Django decodes it itself


def test_a_changed_time_zone_leaves_the_open_transaction_alone(database):
    db = database()
    with transaction.atomic(db.alias):
        db.numbers.create(n=1)
        with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
            assert (db.ask("SHOW TimeZone"), db.rows()) == ("Asia/Tokyo", [1])
    with request():
        assert (db.ask("SHOW TimeZone"), db.rows()) == ("UTC", [1])


def test_connection_created_is_sent_at_each_checkout(database):
    db, heard = database(ONE), []
    with listening(connection_created, lambda connection, **_: heard.append(connection.alias)):
        for _ in range(3):
            with request():
                db.rows()
    assert heard == [db.alias] * 3


def test_reset_runs_between_holders(database):
    db = database({**ONE, "reset": lambda connection: connection.execute("RESET work_mem")})
    with request():
        usual = db.ask("SHOW work_mem")
        db.ask("SET work_mem = '77MB'")
    assert db.ask("SHOW work_mem") == usual


def test_a_full_pool_raises_operational_error(database):
    db = database({**ONE, "timeout": 2, "max_waiting": 0, "num_workers": 1})
    db.rows()
    assert isinstance(Task(db.rows).join().error, OperationalError)


def test_health_checks_hide_a_killed_connection(database, postgres_admin, name):
    db = database(ONE, CONN_HEALTH_CHECKS=True)
    with request():
        first = db.backend()
    terminate(postgres_admin, name)
    with request():
        assert db.backend() != first


def test_a_connection_killed_in_a_request_fails_only_that_request(database, postgres_admin, name):
    db = database(ONE)
    with request(), pytest.raises(OperationalError), transaction.atomic(db.alias):
        db.numbers.create(n=1)
        terminate(postgres_admin, name)
        db.numbers.create(n=2)
    with request():
        assert db.rows() == []


def test_close_pool_closes_idle_connections_and_the_others_as_they_come_back(database, postgres_admin, name):
    db = database({"min_size": 2})
    first = db.backend()
    Task(lambda: (db.rows(), db.connection.close())).result()
    db.connection.close_pool()
    eventually(lambda: sessions(postgres_admin, name) == 1)
    assert db.backend() == first
    db.connection.close()
    eventually(lambda: sessions(postgres_admin, name) == 0)
    assert db.backend() != first


def test_a_shared_wrapper_outlives_the_thread_that_connected(database):
    db = database()
    shared = connections.create_connection(db.alias)
    shared.inc_thread_sharing()

    def begin():
        shared.set_autocommit(False)
        shared.cursor().execute("INSERT INTO number VALUES (1)")

    Task(begin).result()
    threading.Event().wait(0.3)  # three of the ticks at which the pool looks for threads that have ended
    shared.commit()
    shared.close()
    assert db.rows() == [1]


def test_pool_false_connects_for_each_request(database):
    db, backends = database(False), set()
    for _ in range(2):
        with request():
            backends.add(db.backend())
    assert (len(backends), db.connection.pool) == (2, None)


def test_with_no_pool_option_there_is_no_limit(database):
    db = database(None, CONN_MAX_AGE=0)

    @contextlib.contextmanager
    def hold():
        with request():
            yield db.backend()

    assert len(set(all_at_once(12, hold))) == 12


def test_a_bad_isolation_level_is_a_configuration_error(database):
    with pytest.raises(ImproperlyConfigured, match=r"isolation.level"):
        database(None, {"isolation_level": 99}).rows()


@pytest.mark.parametrize(
    ("change", "question"),
    [
        ("SET work_mem = '77MB'", "SELECT current_setting('work_mem') = '77MB'"),
        ("CREATE TEMP TABLE scratch ()", "SELECT to_regclass('scratch') IS NOT NULL"),
        ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"),
    ],
)
def test_with_no_pool_option_a_session_ends_with_its_request(database, change, question):
    db = database(None)
    with request():
        db.ask(change)
    with request():
        assert not db.ask(question)


def test_with_no_pool_option_conn_max_age_keeps_a_session_for_its_own_thread(database):
    db = database(None, CONN_MAX_AGE=None)
    with request():
        assert db.ask("SELECT pg_try_advisory_lock(8)")
    assert not Task(lambda: (db.ask("SELECT pg_try_advisory_lock(8)"), db.connection.close())).result()[0]
    with request():
        assert db.ask("SELECT pg_advisory_unlock(8)")


def test_with_no_pool_option_conn_max_age_keeps_uncommitted_work(database):
    db = database(None, CONN_MAX_AGE=None, AUTOCOMMIT=False)
    db.numbers.create(n=1)
    db.connection.close_if_unusable_or_obsolete()
    transaction.commit(db.alias)
    assert database().rows() == [1]


def test_a_wrapper_that_was_shared_for_a_while_keeps_its_transaction(database):
    db, connected, may_end = database(), threading.Event(), threading.Event()
    wrapper = db.connection
    wrapper.inc_thread_sharing()
    helper = Task(lambda: (wrapper.ensure_connection(), connected.set(), may_end.wait()))
    connected.wait()
    wrapper.dec_thread_sharing()
    with transaction.atomic(db.alias):
        db.numbers.create(n=1)
        may_end.set()
        helper.result()
        threading.Event().wait(0.3)
        db.numbers.create(n=2)
    assert db.rows() == [1, 2]


@pytest.mark.skipif(GREEN, reason="in a patched process, each greenlet has its own wrapper")
def test_the_greenlets_of_an_unpatched_thread_share_its_transaction(database):
    db = database()
    greenlet.greenlet(db.rows).switch()
    with transaction.atomic(db.alias):
        db.numbers.create(n=1)
        threading.Event().wait(0.3)
        db.numbers.create(n=2)
    assert db.rows() == [1, 2]
