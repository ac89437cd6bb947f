"""What Django's backend does that Django's own pool does not."""

import contextlib
import gc
import threading

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, OperationalError, close_old_connections, connections, transaction

import greenpool
from tests.frameworks.django_site import request
from tests.frameworks.support import (
    ECHO,
    all_at_once,
    metrics,
    only_pool,
    report,
    sessions,
    storm_of_nested_timeouts,
    terminate,
    until_sleeping,
)
from tests.support import PATIENCE, Interruption, Task, eventually, green, run_all, spawn_raw, until_stats
from tools.servers import free_port

ONE = {"max_size": 1}


def holding(db):
    @contextlib.contextmanager
    def hold():
        with request():
            yield db.backend()

    return hold


def test_a_connection_comes_back_when_its_greenlet_ends(database):
    db, wrappers = database({"max_size": 2}), []

    def work(_):
        wrappers.append(db.connection)  # so that it is not the collector that gives them back
        return db.backend()

    assert len(set(run_all(12, work))) <= 2
    until_stats(db.connection.pool, in_use=0, closed=0)
    assert [wrapper.connection for wrapper in wrappers] == [None] * 12


@green
def test_a_connection_comes_back_from_a_raw_greenlet(database):
    db, done = database(ONE), []
    for _ in range(3):
        spawn_raw(lambda: done.append((db.connection, db.backend())))
    eventually(lambda: len(done) == 3)


def test_a_greenlet_that_ends_in_a_transaction_commits_nothing(database):
    db = database(ONE)
    Task(lambda: (transaction.set_autocommit(False, db.alias), db.numbers.create(n=1))).result()
    db.numbers.create(n=2)
    assert database().rows() == [2]


def test_a_wrapper_that_is_dropped_gives_its_connection_back(database):
    db = database(ONE)
    connections.create_connection(db.alias).ensure_connection()
    gc.collect()
    assert db.rows() == []


@green
@pytest.mark.parametrize("atomic", [False, True])
def test_a_kill_cancels_the_query_and_frees_the_place(database, postgres_admin, name, atomic):
    db = database(ONE)

    def work():
        with transaction.atomic(db.alias) if atomic else contextlib.nullcontext():
            db.ask("INSERT INTO number SELECT 1 FROM pg_sleep(100)")

    task = Task(work)
    until_sleeping(postgres_admin, name)
    task.interrupt()
    assert isinstance(task.join().error, Interruption)
    assert db.rows() == []
    eventually(lambda: sessions(postgres_admin, name) == 1)


@green
def test_a_storm_of_nested_timeouts_crosses_no_reply_and_loses_no_place(database):
    db = database({"max_size": 3})

    def echo(token, delay):
        try:
            with request(), transaction.atomic(db.alias) if token[-1] < "5" else contextlib.nullcontext():
                return db.ask(ECHO.format("%s", delay), token)
        except Error as error:
            # Django's clean-up after an interrupted COMMIT raises an error of its own.
            raise error.__cause__.__context__ or error from None

    storm_of_nested_timeouts(echo)
    assert len(set(all_at_once(3, holding(db)))) == 3
    until_stats(db.connection.pool, in_use=0, waiting=0)


def test_an_unfinished_iterator_never_reaches_the_next_holder(database):
    db = database(ONE)
    db.ask("INSERT INTO number SELECT generate_series(1, 10)")
    with request():
        rows, first = db.numbers.iterator(chunk_size=1), db.backend()
        next(rows)
    assert db.backend() != first
    with pytest.raises(Error):
        list(rows)


def test_killed_connections_fail_no_request_even_without_health_checks(database, postgres_admin, name):
    db = database({"max_size": 3})
    killed = all_at_once(3, holding(db))
    terminate(postgres_admin, name)
    assert not {*killed} & {*all_at_once(3, holding(db))}


def test_conn_max_age_holds_no_connection_between_requests(database):
    db = database(ONE, CONN_MAX_AGE=600)
    with request():
        first = db.backend()
    assert Task(db.backend).result() == first


def test_conn_max_age_lets_a_command_close_old_connections_as_it_iterates(database):
    db, seen = database(None, CONN_MAX_AGE=600), []
    db.ask("INSERT INTO number SELECT generate_series(1, 3)")
    for row in db.numbers.iterator(chunk_size=1):
        close_old_connections()
        seen.append(row.n)
    close_old_connections()
    assert (seen, only_pool().in_use) == ([1, 2, 3], 0)


def test_a_changed_name_leads_to_the_other_database(database):
    db = database()
    for each in ("postgres", "template1", "postgres"):
        db.connection.settings_dict["NAME"] = each
        with request():
            assert db.ask("SELECT current_database()") == each
    assert db.connection.pool.stats().created == 1


def test_changed_options_replace_the_pool(database, postgres_admin, name):
    db = database({"min_size": 1})
    with request():
        db.rows()
    db.connection.settings_dict["OPTIONS"]["application_name"] = "other"
    assert db.ask("SHOW application_name") == "other"
    eventually(lambda: sessions(postgres_admin, name) == 0)


def test_a_new_password_serves_the_next_connect_of_the_same_pool(database, postgres_admin, name):
    postgres_admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'first'")
    db = database({"max_uses": 1}, USER=name, PASSWORD="first")
    with request():
        db.backend()
    pool = db.connection.pool
    postgres_admin.execute(f"ALTER ROLE {name} PASSWORD 'second'")
    db.connection.settings_dict["PASSWORD"] = "second"
    assert db.backend() and db.connection.pool is pool


def test_assume_role_needs_no_second_connection(database):
    assert database(ONE, {"assume_role": "pg_monitor"}).ask("SELECT current_user") == "pg_monitor"


def test_aliases_share_the_cap(database):
    greenpool.configure(max_connections=3)
    aliases, inside, most = [database({"max_size": 10}) for _ in range(2)], set(), []

    def serve(number):
        with request():
            inside.add(backend := aliases[number % 2].backend())
            aliases[number % 2].ask("SELECT pg_sleep(0.01)")
            most.append(len(inside))
            inside.remove(backend)

    run_all(40, serve)
    assert max(most) <= 3


@pytest.mark.parametrize(("pool", "suffix"), [(True, None), ({"suffix": "reports"}, "reports"), ({"name": "n"}, "n")])
def test_the_report_names_the_pool_by_its_alias_or_suffix(database, postgres, pool, suffix):
    db = database(pool, PASSWORD="hunter2")
    db.rows()
    assert db.connection.pool.name == f"postgresql://{postgres.address}/postgres#{suffix or db.alias}"
    assert db.connection.pool.name in report() and "hunter2" not in report()
    assert only_pool().in_use == 1 and f'"postgresql://{postgres.address}/postgres"' in metrics()


def test_max_waiting_refuses_with_operational_error(database):
    db = database({**ONE, "max_waiting": 1})
    db.rows()
    waiter = Task(db.rows)
    until_stats(db.connection.pool, waiting=1)
    error = Task(db.rows).join().error
    assert isinstance(error, OperationalError) and "max_waiting" in str(error)
    db.connection.close()
    assert waiter.result() == []


def test_a_server_that_is_down_gives_its_own_error(database):
    with pytest.raises(OperationalError, match="refused"):
        database(PORT=free_port()).rows()


def test_the_orm_works_again_after_close_all(database):
    db, held, go_on = database(), threading.Event(), threading.Event()

    def hold():
        with request():
            db.rows()
            held.set()
            go_on.wait(PATIENCE)

    task = Task(hold)
    held.wait(PATIENCE)
    greenpool.close_all(timeout=0)
    go_on.set()
    task.result()
    assert db.rows() == []


@pytest.mark.parametrize(
    ("pool", "options", "named"),
    [
        ({"max_sise": 1}, {}, "'max_sise'; did you mean 'max_size'"),
        ({"max_size": -1}, {}, "max_size"),
        ({"min_size": 5, "max_size": 2}, {}, "min_size"),
        ({"timeout": "soon"}, {}, "timeout"),
        ({"timeout": 1, "acquire_timeout": 1}, {}, "acquire_timeout"),
        ({"suffix": object()}, {}, "suffix"),
        ({"reset": "DISCARD ALL"}, {}, "reset"),
        ({"connection_class": object}, {}, "connection_class"),
        (20, {}, "pool must be"),
        (True, {"sslmod": "require"}, "sslmod"),
    ],
)
def test_a_bad_setting_is_improperly_configured(database, pool, options, named):
    db = database(pool, options)
    with pytest.raises(ImproperlyConfigured, match=f"{db.alias}.*{named}"):
        db.rows()
