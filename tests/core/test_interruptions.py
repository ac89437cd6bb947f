import contextlib
import gc
import itertools
import random
import signal
import threading
import time

import greenlet
import pytest

from greenpool import Pool, scope
from greenpool.runtime import current_hub
from tests.support import (
    Factory,
    Holding,
    Interruption,
    Task,
    Timeout,
    call_soon,
    eventually,
    green,
    lease_once,
    pause,
    queue_up,
    run_all,
    until_stats,
)


def assert_whole(pool, factory, size):
    """Every slot can be had, all at once, and the pool knows of every connection that exists."""
    until_stats(pool, in_use=0, waiting=0, connecting=0)
    holders = [Holding(pool) for _ in range(size)]
    assert len({holder.client for holder in holders}) == size
    assert not any(holder.client.closed for holder in holders)
    assert len(factory.live) == pool.stats().open == size
    for holder in holders:
        holder.finish()


@green
@pytest.mark.parametrize("kill_first", [True, False])
def test_a_waiter_killed_as_it_is_granted_passes_the_connection_on(factory, kill_first):
    pool = Pool(factory, max_size=1)
    connection = pool.current()
    doomed, following = queue_up(pool), queue_up(pool)
    error = Interruption()
    if kill_first:
        # The throw is queued ahead of the wake-up, and lands when the connection is already granted.
        doomed.interrupt(error)
        pool.release()
    else:
        pool.release()
        call_soon(greenlet.getcurrent().switch)
        doomed.greenlet.throw(error)
    assert doomed.join().error is error
    assert following.result() is connection
    assert pool.stats().closed == 0


@green
def test_a_timeout_during_release_and_another_during_the_clean_up(factory):
    resetting = threading.Event()
    pools = [
        Pool(factory, max_size=1, reset=lambda _: (resetting.set(), pause(stall.pop() if stall else 0))) for _ in "ab"
    ]
    stall, caught = [30], []

    def work():
        try:
            with scope():
                for pool in pools:
                    pool.current()
        except Interruption as error:
            caught.append(error)
            pause(30)

    task = Task(work)
    resetting.wait(20)
    first, second = task.interrupt(), task.interrupt()
    assert task.join().error is second
    assert caught == [first]
    for pool in pools:
        assert lease_once(pool, timeout=10)
        until_stats(pool, open=1, idle=1)
    assert len(factory.live) == 2


@green
def test_an_ordinary_exception_thrown_into_a_reset_reaches_the_caller(factory):
    error = TimeoutError()
    pool = Pool(factory, min_size=1, reset=lambda _: pause(30))
    pool.wait_ready()
    with pytest.raises(TimeoutError) as caught, Timeout(0.01, error):
        lease_once(pool)
    assert caught.value is error


@green
def test_a_swallowed_timeout_still_discards(factory):
    pool = Pool(factory, max_size=1)
    with pool.lease() as mid_reply, Timeout(0.001, False):
        pause(30)
    assert lease_once(pool) is not mid_reply


@green
def test_a_throw_before_the_lease_does_not_discard(factory):
    pool = Pool(factory)
    first = lease_once(pool)
    with Timeout(0.001, False):
        pause(30)
    assert lease_once(pool) is lease_once(pool) is first


def interrupt_at(points, function):
    """Run `function`, throwing into it at its n-th switch for each n in `points`. Returns what happened."""
    switches, thrown = itertools.count(), []

    def trace(event, switch):
        if switch[0] is task.greenlet and not task.done and next(switches) in points:
            call_soon(lambda: task.done or (thrown.append(Interruption()), task.greenlet.throw(thrown[-1])))
        earlier(event, switch)

    earlier = greenlet.settrace(trace)
    current_hub().check_tracer()
    try:
        task = Task(function)
        task.join()
    finally:
        greenlet.settrace(earlier)
    return task, thrown, next(switches)


@green
def test_a_throw_at_each_switch_point_and_each_pair_loses_nothing():
    def trial(points):
        factory = Factory()

        def slow(_):
            pause(0.001)

        pool = Pool(factory, max_size=1, check_after=0, check=slow, reset=slow)
        other = Pool(Factory(), max_size=1, reset=slow)
        lease_once(other)

        def converse(connection):
            assert not getattr(connection, "unread", False)
            connection.unread = True
            pause(0.001)
            connection.unread = False

        def rival():
            with pool.lease() as connection:
                converse(connection)

        def work():
            with contextlib.suppress(Interruption), pool.lease() as connection:  # waits for a connect
                converse(connection)
            with pool.lease() as connection:  # waits for a check
                rivals.append(Task(rival))
                with contextlib.suppress(Interruption):
                    converse(connection)
            with scope():  # waits for the rival
                other.current()
                converse(pool.current())

        rivals = []
        task, thrown, switches = interrupt_at(points, work)
        assert task.error is None or task.error is thrown[-1]
        for each in rivals:
            each.result()
        rival()
        assert_whole(pool, factory, 1)
        assert lease_once(other)
        pool.close()
        assert not factory.live
        return switches, len(thrown)

    switches, _ = trial(())
    assert switches >= 10
    assert all(trial({point})[1] == 1 for point in range(switches))
    assert sum(trial(set(pair))[1] == 2 for pair in itertools.combinations(range(switches), 2)) >= 20


@green
def test_a_storm_of_nested_timeouts(factory):
    pool = Pool(factory, max_size=5, check_after=0.001, check=lambda _: pause(0), reset=lambda _: pause(0))
    served = []

    def work(number):
        rng = random.Random(number)
        for _ in range(30):
            outer, inner = Timeout(rng.random() / 50), Timeout(rng.random() / 50)
            try:
                with outer, inner, pool.lease() as connection:
                    assert getattr(connection, "owner", None) is None
                    connection.owner = number
                    pause(rng.random() / 1000)
                    connection.owner = None
                    served.append(number)
            except Timeout as timeout:
                assert timeout in (outer, inner)

    run_all(100, work)
    assert 0 < len(served) < 3000
    assert factory.most_live <= 5
    assert_whole(pool, factory, 5)


class SoftLimit(Exception):
    pass


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("reset", [None, lambda _: None], ids=["plain", "with reset"])
def test_a_storm_of_signal_handlers_that_raise(factory, reset):
    pool, main, rng = Pool(factory, max_size=2, reset=reset), greenlet.getcurrent(), random.Random(1)
    armed, raised, caught = [], [], 0

    def handler(*_):
        if armed and greenlet.getcurrent() is main:
            raised.append(armed.pop())
            raise SoftLimit

    def work_until_interrupted():
        armed.append(None)
        while armed:
            with pool.lease(), pool.lease():
                pass
            with scope():
                pool.current()

    # Python drops an exception that is raised in a finalizer, so imports and the collector are kept out.
    lease_once(pool)
    gc.disable()
    earlier = signal.signal(signal.SIGALRM, handler)
    deadline = time.monotonic() + 30
    try:
        while caught < 600 and time.monotonic() < deadline:
            with scope():
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-4), 1e-4)
                    work_until_interrupted()
                except SoftLimit:
                    caught += 1
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            assert (pool.stats().in_use, pool.stats().waiting) == (0, 0)
    finally:
        signal.signal(signal.SIGALRM, earlier)
        gc.enable()
    assert caught == len(raised) > 100
    assert_whole(pool, factory, 2)


@green
def test_a_lost_tracer_is_put_back_and_what_it_may_have_missed_is_discarded(factory):
    pool = Pool(factory)
    with pool.lease() as unwatched:
        greenlet.settrace(None)
        eventually(greenlet.gettrace)
    assert lease_once(pool) is not unwatched
