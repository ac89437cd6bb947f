import contextlib
import threading

import greenlet
import pytest

from greenpool import Pool, scope
from tests.support import (
    GREEN,
    Task,
    eventually,
    green,
    lease_once,
    pause,
    run_all,
    spawn_linked,
    spawn_raw,
    until_stats,
)


def test_current_lasts_until_release(factory):
    pool = Pool(factory)
    pool.release()
    assert pool.current() is pool.current() is lease_once(pool)
    assert pool.stats().in_use == 1
    pool.release()
    pool.release()
    assert (pool.stats().in_use, pool.stats().idle) == (0, 1)


def test_release_never_pulls_a_connection_out_of_a_block(factory):
    pool = Pool(factory)
    pool.current()
    with pool.lease():
        pool.release()
        assert pool.stats().in_use == 1
    assert pool.stats().in_use == 0


def test_a_lease_ends_with_the_innermost_scope_that_took_it(factory):
    outer, inner = Pool(factory), Pool(factory)
    with scope():
        held = outer.current()
        with scope():
            assert outer.current() is held
            outer.release()
            inner.current()
        assert (outer.stats().in_use, inner.stats().in_use) == (1, 0)
    assert (outer.stats().in_use, outer.stats().idle) == (0, 1)


@pytest.mark.parametrize("decorate", [scope, scope()], ids=["bare", "called"])
def test_scope_decorates_functions_and_generators(factory, decorate):
    pool = Pool(factory)

    @decorate
    def work(number):
        pool.current()
        pause(0)
        return number

    @decorate
    def stream():
        yield pool.current()

    assert run_all(5, work) == [0, 1, 2, 3, 4]
    assert work(7) == 7
    assert (work.__name__, pool.stats().in_use) == ("work", 0)
    assert [pool.stats().in_use for _ in stream()] == [1]
    assert pool.stats().in_use == 0


def test_scope_refuses_a_coroutine():
    async def coroutine():
        pass

    with pytest.raises(TypeError, match="async"):
        scope(coroutine)


def test_an_exception_that_ends_a_scope_discards(factory):
    pool = Pool(factory)
    with pytest.raises(KeyError), scope():
        spoilt = pool.current()
        raise KeyError
    assert lease_once(pool) is not spoilt


def test_a_block_that_outlives_its_scope_shares_nothing(factory):
    pool = Pool(factory)

    def stream():
        with pool.lease() as connection:
            yield connection

    with scope():
        suspended = stream()
        connection = next(suspended)
    with pool.lease() as other:
        assert other is not connection
        suspended.close()
        assert pool.stats().in_use == 1


def test_a_generator_closed_elsewhere_ends_its_own_lease(factory):
    pool = Pool(factory)

    def stream():
        with pool.lease():
            yield

    suspended = stream()
    next(suspended)

    def close_it():
        mine = pool.current()
        suspended.close()
        return pool.stats().in_use, pool.current() is mine

    assert Task(close_it).result() == (1, True)


def plain_greenlet(function):
    child = greenlet.greenlet(function)
    child.switch()
    return child


@pytest.mark.parametrize("start", [spawn_linked, pytest.param(spawn_raw, marks=green), plain_greenlet])
def test_a_holders_death_returns_its_slot(factory, start):
    pool = Pool(factory, max_size=1, min_size=1)
    pool.wait_ready()
    taken = []
    still_referenced = start(lambda: taken.append(pool.current()))
    eventually(lambda: taken)
    received = lease_once(pool, timeout=1)
    # Only a hub can see that the holder ended without an exception.
    assert (received is taken[0]) == GREEN
    assert still_referenced is not None


@green
@pytest.mark.parametrize("start", [spawn_linked, spawn_raw])
def test_a_holder_that_dies_of_an_exception_has_its_connection_closed(factory, start, capfd):
    pool, taken = Pool(factory), []

    def fail():
        taken.append(pool.current())
        raise KeyError("half-way through a reply")

    start(fail)
    eventually(lambda: taken and taken[0].closed)


def test_a_suspended_greenlet_that_nobody_can_resume_returns_its_slot(factory):
    pool = Pool(factory, min_size=1)
    pool.wait_ready()
    plain_greenlet(lambda: (pool.current(), greenlet.getcurrent().parent.switch()))
    until_stats(pool, in_use=0)


def test_children_inherit_nothing(factory):
    pool = Pool(factory, max_size=3)
    with scope():
        parents = pool.current()
        assert parents not in run_all(20, lambda _: pool.current())
        assert pool.current() is parents


def test_the_proxy_gives_each_greenlet_its_own_client():
    class Client(dict):
        pass

    pool = Pool(Client)
    proxy, all_hold = pool.client, threading.Barrier(4)

    def use(number):
        proxy["owner"] = proxy.owner = number
        all_hold.wait(20)
        return proxy["owner"], proxy.owner, len(proxy), "owner" in proxy

    assert proxy and "Client" in repr(proxy) and not hasattr(proxy, "__wrapped__")
    assert pool.stats().created == 0
    assert run_all(4, use) == [(number, number, 1, True) for number in range(4)]


@green
def test_an_earlier_tracer_goes_on_working_and_is_put_back(factory):
    import greenpool

    events = []

    def earlier(event, _):
        events.append(event)

    assert greenlet.settrace(earlier) is None
    try:
        with Pool(factory).lease():
            events.clear()
            pause(0)
            assert events
        greenpool.close_all()
        assert greenlet.gettrace() is earlier
    finally:
        greenlet.settrace(None)


@scope
def rows(pool, count):
    connection = pool.current()
    for _ in range(count):
        yield connection


def test_a_generator_that_ends_first_takes_no_lease_from_one_that_goes_on(factory):
    first, second = Pool(factory), Pool(factory)
    short, long = rows(first, 1), rows(second, 2)
    next(short), next(long)
    assert list(short) == []
    assert second.stats().in_use == 1
    assert [connection.closed for connection in long] == [False]
    assert (first.stats().idle, second.stats().idle) == (1, 1)


@pytest.mark.parametrize("enclosed", [True, False])
def test_dropping_a_generator_leaves_a_later_scope_alone(factory, enclosed):
    first, second = Pool(factory), Pool(factory)
    with scope() if enclosed else contextlib.nullcontext():
        its_own = next(dropped := rows(first, 2))
    with scope():
        mine = second.current()
        dropped.close()
        assert second.current() is mine
        assert second.stats().in_use == 1
    eventually(lambda: its_own.closed)
    assert (first.stats().in_use, second.stats().in_use) == (0, 0)


def test_a_dropped_generator_does_no_work_on_its_connection(factory):
    pool = Pool(factory, reset=lambda _: pytest.fail("a finalizer must not reset"))
    connection = next(rows(pool, 2))
    assert pool.stats().in_use == 0
    eventually(lambda: connection.closed)
