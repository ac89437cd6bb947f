"""What a lease means to SQL, through psycopg's own driver and through the DB-API."""

import contextlib

import pytest

import greenpool
from greenpool import PoolClosed, PoolError
from tests.drivers.support import TimeLimit, barrier, blocked_backends, hit_time_limit, pg8000_pool, run, terminate
from tests.support import Interruption, Task, eventually, green, lease_once, queue_up, until_stats


@pytest.fixture(params=["psycopg", "dbapi"])
def connect(request, postgres):
    if request.param == "psycopg":
        return lambda **settings: greenpool.get_pool(postgres.url, **settings)
    return lambda **settings: pg8000_pool(postgres, **settings)


@pytest.fixture
def pool(connect):
    return connect(max_size=1)


@pytest.fixture
def insert(pool, table):
    return lambda number: run(pool.client, f"INSERT INTO {table} VALUES (%s)", number)


def test_a_clean_exit_commits_and_an_exception_rolls_back(pool, table, insert):
    with pool.lease():
        insert(1)
    assert table.rows() == [1]
    with pytest.raises(KeyError), pool.lease():
        insert(2)
        raise KeyError
    with pytest.raises(Exception, match="division by zero"), pool.lease() as connection:
        insert(3)
        run(connection, "SELECT 1 / 0")
    with pool.lease():
        insert(4)
    assert table.rows() == [1, 4] and pool.stats().created == 1


def test_only_the_outermost_block_ends_the_transaction(pool, table, insert):
    with pool.lease():
        with pool.lease():
            insert(1)
        with contextlib.suppress(KeyError), pool.lease():
            raise KeyError
        assert table.rows() == []
    with pytest.raises(KeyError), pool.lease():
        with pool.lease():
            insert(2)
        raise KeyError
    assert table.rows() == [1]


@pytest.mark.parametrize("ending", ["scope", "release", "holder"])
def test_the_end_of_current_rolls_back(pool, table, insert, ending):
    def work():
        insert(1)
        pool.current().commit()
        insert(2)

    if ending == "holder":
        Task(work).result()
    elif ending == "scope":
        greenpool.scope(work)()
    else:
        work()
        pool.release()
    with pool.lease():
        insert(3)
    assert table.rows() == [1, 3]


def test_a_block_inside_current_is_a_transaction_too(pool, table, insert):
    with greenpool.scope():
        pool.current()
        with pool.lease():
            insert(1)
        assert table.rows() == [1]
        for number, error in ((2, KeyError), (3, Interruption)):
            with pytest.raises(error), pool.lease():
                insert(number)
                raise error
        with pool.lease():
            insert(4)
            pool.release()
    assert table.rows() == [1, 4] and pool.stats().in_use == 0


def test_a_commit_that_the_server_refuses_raises(pool, table, insert):
    with pytest.raises(Exception, match="duplicate key"), pool.lease():
        insert(1)
        insert(1)
        reached_the_end = True
    assert reached_the_end and table.rows() == []
    lease_once(pool)
    assert pool.stats().created == 1


def test_a_clean_exit_after_a_swallowed_error_raises(pool, table, insert):
    with pytest.raises(Exception, match=r"nothing was committed|transaction is aborted"), pool.lease() as connection:
        insert(1)
        with contextlib.suppress(Exception):
            run(connection, "SELECT 1 / 0")
    with pool.lease():
        insert(2)
    assert table.rows() == [2]


@pytest.mark.parametrize("noticed", [False, True])
def test_a_clean_exit_on_a_lost_connection_raises(pool, table, insert, postgres_admin, noticed):
    def work():
        with pool.lease() as connection:
            insert(1)
            terminate(postgres_admin, [run(connection, "SELECT pg_backend_pid()")])
            if noticed:
                with contextlib.suppress(Exception):
                    insert(2)
            steps.append("end")

    steps = []
    assert isinstance(Task(work).join().error, Exception) and steps == ["end"]
    with pool.lease():
        insert(3)
    assert table.rows() == [3]


def test_a_failed_rollback_does_not_hide_the_exception(pool, postgres_admin):
    with pytest.raises(KeyError), pool.lease() as connection:
        terminate(postgres_admin, [run(connection, "SELECT pg_backend_pid()")])
        raise KeyError
    until_stats(pool, open=0)


def test_a_clean_exit_after_the_pool_took_the_connection_raises(pool, table, insert):
    with pytest.raises(PoolClosed), pool.lease():
        insert(1)
        Task(pool.close, 0).result()
    assert table.rows() == []


def test_a_generator_that_does_not_finish_commits_nothing(pool, table, insert):
    def writer():
        with pool.lease():
            insert(1)
            yield

    abandoned = writer()
    next(abandoned)
    abandoned.close()
    with greenpool.scope():
        next(dropped := writer())
    del dropped
    lease_once(pool)
    assert table.rows() == []


def test_a_block_that_outlives_its_scope_keeps_its_transaction(pool, table, insert):
    def writer():
        with pool.lease():
            yield insert(1)
            insert(2)

    with greenpool.scope():
        next(outliving := writer())
    assert list(outliving) == [] and table.rows() == [1, 2]


@pytest.fixture
def writer(pool, table):
    def write(*numbers):
        with pool.lease() as connection:
            for number in numbers:
                yield run(connection, f"INSERT INTO {table} VALUES (%s)", number)

    return write


def test_a_suspended_generator_does_not_hold_up_a_commit(pool, table, insert, writer):
    with pool.lease():
        next(suspended := writer(1, 4))
        insert(2)
    assert table.rows() == [1, 2]
    list(suspended)
    assert table.rows() == [1, 2, 4] and pool.stats().in_use == 0


def test_a_suspended_generator_does_not_commit_what_an_exception_left(pool, table, insert, writer):
    with pytest.raises(KeyError), pool.lease():
        next(suspended := writer(1))
        insert(2)
        raise KeyError
    with pytest.raises(PoolError, match="rolled back"):
        list(suspended)
    with pool.lease():
        insert(3)
    assert table.rows() == [3]


def test_closing_a_nested_generator_does_not_fail_the_commit(pool, table, insert, writer):
    with pool.lease():
        next(nested := writer(1, 2))
        nested.close()
        insert(3)
    assert table.rows() == [1, 3] and pool.stats().closed == 0


@green
@pytest.mark.parametrize("swallowed", [False, True])
def test_an_insert_before_a_timeout_is_not_committed_by_the_next_holder(pool, table, insert, postgres_admin, swallowed):

    def work():
        with pool.lease() as connection, contextlib.suppress(*[Interruption] * swallowed):
            insert(1)
            run(connection, stalled)

    with barrier(postgres_admin) as stalled:
        task = Task(work)
        eventually(lambda: blocked_backends(postgres_admin))
        error = task.interrupt()
        assert "commit" in str(task.join().error) if swallowed else task.join().error is error
    with pool.lease():
        insert(2)
    assert table.rows() == [2]


def test_an_insert_before_a_time_limit_is_not_committed_by_the_next_holder(pool, table, insert):
    """As a prefork worker meets it."""
    with pytest.raises(TimeLimit), pool.lease():
        insert(1)
        hit_time_limit()
    with pool.lease():
        insert(2)
    assert table.rows() == [2]


def test_ten_queries_are_in_the_server_at_once(connect, postgres_admin, caplog):
    pool = connect(max_connecting=10)
    with barrier(postgres_admin) as stalled:
        tasks = [Task(greenpool.scope(run), pool.client, stalled) for _ in range(10)]
        eventually(lambda: blocked_backends(postgres_admin) == 10)
    assert [task.result() for task in tasks] == [1] * 10
    assert not caplog.records


@green
def test_interrupted_waiters_cost_no_connection(pool):
    with pool.lease() as first:
        waiters = [queue_up(pool) for _ in range(6)]
        errors = [waiter.interrupt() for waiter in waiters[:5]]  # they land just before or after the grant
    assert [waiter.join().error for waiter in waiters] == [*errors, None]
    assert waiters[5].value is first and pool.stats().closed == 0
