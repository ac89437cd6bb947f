import threading

import pytest
from zope.interface import implementer

from greenpool import Pool, PoolClosed, PoolFull, PoolTimeout
from greenpool.interfaces import IDriver
from tests.support import (
    Factory,
    Holding,
    Task,
    eventually,
    lease_once,
    pause,
    queue_up,
    run_all,
    until_stats,
)


def test_making_a_pool_connects_nothing(factory):
    pool = Pool(factory, min_size=3)
    pause(0.15)
    assert not factory.most_live
    assert pool.stats().open == 0


def test_a_released_connection_is_used_again(factory):
    pool = Pool(factory)
    assert lease_once(pool) is lease_once(pool)
    stats = pool.stats()
    assert (stats.open, stats.idle, stats.in_use, stats.created) == (1, 1, 0, 1)


def test_leases_are_re_entrant(factory):
    pool = Pool(factory, max_size=1)
    with pool.lease() as outer:
        assert lease_once(pool) is outer is pool.current()
        assert pool.stats().in_use == 1
    assert pool.stats().in_use == 0


def test_a_lease_object_is_for_one_block(factory):
    lease = Pool(factory).lease()
    with lease, pytest.raises(RuntimeError, match="each block"), lease:
        pass


def test_a_cold_pool_never_passes_its_limit():
    factory = Factory(gated=True)
    pool = Pool(factory, max_size=4, max_connecting=100)
    tasks = [Task(lease_once, pool) for _ in range(200)]
    until_stats(pool, waiting=200, connecting=4)
    eventually(lambda: len(factory.live) == 4)
    factory.gate.set()
    assert {task.result() for task in tasks} <= set(factory.made)
    assert factory.most_live == 4


def test_max_connecting_bounds_connects_in_progress():
    factory = Factory(gated=True)
    pool = Pool(factory)
    tasks = [Task(lease_once, pool) for _ in range(8)]
    until_stats(pool, waiting=8, connecting=2)
    factory.gate.set()
    assert all(task.result() for task in tasks)


def test_a_failed_connect_fails_only_its_caller():
    factory = Factory(gated=True)
    factory.failures.append(refusal := ConnectionRefusedError("no"))
    pool = Pool(factory, max_size=1)
    first, second = queue_up(pool), queue_up(pool)
    factory.gate.set()
    assert first.join().error is refusal
    assert second.result() is factory.made[0]


def test_an_impatient_caller_does_not_cancel_the_connect():
    factory = Factory(gated=True)
    pool = Pool(factory, max_size=1, acquire_timeout=0.05)
    for _ in range(3):
        with pytest.raises(PoolTimeout):
            lease_once(pool)
    factory.gate.set()
    until_stats(pool, idle=1)
    assert lease_once(pool).number == 0


def test_a_late_caller_is_spared_the_failure_of_an_earlier_connect():
    factory = Factory(gated=True)
    factory.failures.append(OSError("long ago"))
    pool = Pool(factory, max_size=1)
    with pytest.raises(PoolTimeout):
        lease_once(pool, timeout=0.01)
    late = queue_up(pool)
    factory.gate.set()
    assert late.result().number == 1


def test_a_timeout_fails_only_its_waiter(factory):
    pool = Pool(factory, max_size=1)
    holder, patient = Holding(pool), queue_up(pool)
    with pytest.raises(PoolTimeout, match=r"1 open, 1 in use, 0 connecting, 1 waiting, max_size 1"):
        lease_once(pool, timeout=0.02)
    holder.finish()
    assert patient.result() is holder.client
    stats = pool.stats()
    assert (stats.created, stats.closed, stats.timeouts) == (1, 0, 1)


def test_the_janitor_ends_long_waits(factory, monkeypatch):
    monkeypatch.setattr("greenpool._core.queue.LONG_WAIT", 0)
    pool = Pool(factory, max_size=1, acquire_timeout=0.3)
    with pool.lease(timeout=10):
        forever = queue_up(pool, lambda pool: lease_once(pool, timeout=float("inf")))
        errors = [task.join().error for task in [Task(lease_once, pool) for _ in range(3)]]
    assert [type(error) for error in errors] == [PoolTimeout] * 3
    assert forever.result()


def test_a_timeout_chains_the_last_connect_failure(factory):
    pool = Pool(factory, max_size=1)
    factory.failures.append(failure := OSError("down"))
    with pytest.raises(OSError, match="down"):
        lease_once(pool)
    factory.gate.clear()
    with pytest.raises(PoolTimeout) as caught:
        lease_once(pool, timeout=0.02)
    factory.gate.set()
    assert caught.value.__cause__ is failure


def test_a_holder_that_waits_for_its_child_is_told_so(factory):
    pool = Pool(factory, max_size=1)
    with pool.lease(), pytest.raises(PoolTimeout, match="waits for its children"):
        Task(lease_once, pool, timeout=0.02).result()


def test_grants_follow_arrival(factory):
    pool, served = Pool(factory, max_size=1), []

    def note(pool, number):
        with pool.lease():
            served.append(number)

    with pool.lease():
        tasks = [queue_up(pool, lambda pool, number=number: note(pool, number)) for number in range(20)]
    note(pool, "the releaser, back at once")
    assert served == [*range(20), "the releaser, back at once"]
    assert all(task.join().error is None for task in tasks)


def test_loops_with_no_pause_starve_nobody(factory):
    pool, served = Pool(factory, max_size=10, min_size=10), []
    pool.wait_ready()
    holders = [Holding(pool) for _ in range(10)]

    def loop(pool, number):
        for _ in range(20):
            with pool.lease():
                served.append(number)
                pause(0.0001)

    tasks = [queue_up(pool, lambda pool, number=number: loop(pool, number)) for number in range(100)]
    for holder in holders:
        holder.finish()
    assert all(task.join().error is None for task in tasks)
    # Up to nine holders can be slow to run, so the last of a round comes that much late at most.
    assert len(set(served[:100])) >= 90
    assert pool.stats().timeouts == 0


def test_no_connection_ever_has_two_holders(factory):
    pool, owners = Pool(factory, max_size=5), {}

    def work(number):
        for _ in range(30):
            with pool.lease() as connection:
                assert owners.setdefault(connection, number) == number
                pause(0)
                del owners[connection]

    run_all(40, work)
    assert factory.most_live <= 5


def test_idle_connections_go_out_newest_first(factory):
    pool = Pool(factory)
    holders = [Holding(pool) for _ in range(3)]
    for holder in holders:
        holder.finish()
    assert lease_once(pool) is holders[-1].client


def test_a_closing_connection_counts_and_its_end_wakes_a_waiter(factory):
    pool = Pool(factory, max_size=1, max_uses=1)
    factory.close_gate.clear()
    first = lease_once(pool)
    waiter = queue_up(pool)
    assert (pool.stats().open, pool.stats().connecting) == (1, 0)
    factory.close_gate.set()
    assert waiter.result() is not first
    assert factory.most_live == 1


def test_max_waiting_refuses_at_once(factory):
    pool = Pool(factory, max_size=1, max_waiting=1)
    with pool.lease():
        waiter = queue_up(pool)
        with pytest.raises(PoolFull, match="max_waiting"):
            Task(lease_once, pool).result()
    assert waiter.result()


def test_max_waiting_of_zero_still_connects(factory):
    pool = Pool(factory, max_size=1, max_waiting=0)
    with pool.lease(), pytest.raises(PoolFull):
        Task(lease_once, pool).result()


def test_an_exception_that_leaves_a_lease_discards_the_connection(factory):
    pool = Pool(factory)
    with pool.lease() as spoilt, pytest.raises(KeyError), pool.lease():
        raise KeyError
    assert lease_once(pool) is not spoilt
    eventually(lambda: spoilt.closed)


def test_reset_runs_before_the_lease_ends_and_a_failure_discards(factory, caplog):
    outcomes = [None, OSError("secret")]

    def reset(connection):
        connection.was_reset = True
        if outcomes and (error := outcomes.pop(0)):
            raise error

    pool = Pool(factory, reset=reset)
    first = lease_once(pool)
    assert first.was_reset
    assert lease_once(pool) is first
    assert lease_once(pool) is not first
    assert "OSError" in caplog.text
    assert "secret" not in caplog.text


def test_close_replaces_the_clients_own(factory):
    closed = []
    with Pool(factory, close=closed.append) as pool:
        connection = lease_once(pool)
    assert closed == [connection]
    assert not connection.closed


def test_a_driver_decides_what_an_interruption_means(factory):
    @implementer(IDriver)
    class Driver:
        resets = []  # noqa: RUF012

        def connect(self):
            return factory()

        def check(self, client):
            return True

        def reset(self, client, interrupted):
            self.resets.append(interrupted)
            return len(self.resets) < 2

        def close(self, client):
            client.close()

    pool = Pool(Driver())
    with pytest.raises(KeyError), pool.lease() as first:
        raise KeyError
    assert lease_once(pool) is first
    assert Driver.resets == [True, False]
    eventually(lambda: first.closed)


def test_resize_up_serves_waiters_and_down_closes_the_surplus(factory):
    pool = Pool(factory, max_size=1)
    holder, waiter = Holding(pool), queue_up(pool)
    pool.resize("3")
    assert waiter.result() is not holder.client
    others = [Holding(pool), Holding(pool)]
    pool.resize(1)
    assert pool.stats().in_use == 3
    for each in (holder, *others):
        each.finish()
    until_stats(pool, open=1, closed=2)
    with pytest.raises(ValueError, match="max_size"):
        pool.resize(-1)


def test_clear_retires_idle_connections_now_and_held_ones_later(factory):
    pool = Pool(factory)
    holder, idle = Holding(pool), lease_once(pool)
    pool.clear()
    eventually(lambda: idle.closed)
    assert not holder.client.closed
    holder.finish()
    assert lease_once(pool) not in (idle, holder.client)
    eventually(lambda: holder.client.closed)


def test_close_fails_waiters_and_waits_for_holders(factory):
    pool = Pool(factory, max_size=1)
    holder, waiter = Holding(pool), queue_up(pool)
    closing = Task(pool.close, timeout=30)
    assert isinstance(waiter.join().error, PoolClosed)
    with pytest.raises(PoolClosed):
        lease_once(pool)
    assert not holder.client.closed
    holder.finish()
    closing.result()
    assert holder.client.closed
    with pytest.raises(PoolClosed):
        pool.current()


def test_close_takes_what_is_still_held_at_its_deadline(factory):
    pool = Pool(factory)
    holder = Holding(pool)
    pool.close(timeout=0.02)
    assert holder.client.closed
    holder.finish()
    assert (pool.stats().open, pool.stats().closed) == (0, 1)


def test_close_does_not_wait_for_its_own_caller(factory):
    pool = Pool(factory)

    def close_inside():
        with pool.lease() as connection:
            pool.close(timeout=None)
        return connection

    assert Task(close_inside).result().closed


def test_a_connect_that_ends_after_close_is_closed():
    factory = Factory(gated=True)
    pool = Pool(factory)
    waiter = queue_up(pool)
    eventually(lambda: factory.live)
    closing = Task(pool.close)
    assert isinstance(waiter.join().error, PoolClosed)
    factory.gate.set()
    closing.result()
    assert factory.made[0].closed


def test_a_callback_may_use_the_pool(factory):
    """Callbacks run outside the accounting."""
    seen = threading.Event()
    pool = Pool(factory, max_uses=1, close=lambda _: Task(pool.stats).result() and seen.set())
    lease_once(pool)
    assert seen.wait(10)
