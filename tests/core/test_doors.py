"""What frameworks stand on: scope handles, and checkouts with no block."""

import gc
import threading

import pytest

from greenpool import Pool, PoolClosed, PoolTimeout, frameworks, scope
from tests.support import Task, Timeout, eventually, green, lease_once, pause, run_program, until_stats


def test_a_scope_is_opened_in_one_place_and_closed_in_another(factory):
    pool, handle = Pool(factory), frameworks.open_scope()
    held = pool.current()
    Task(handle.close).result()
    handle.close(failed=True)
    assert frameworks.current_scope() is None and lease_once(pool) is held


def test_a_scope_can_end_its_leases_and_stay_open(factory):
    pool, handle = Pool(factory), frameworks.open_scope()
    spoilt = pool.current()
    handle.release(failed=True)
    assert pool.current() is not spoilt and frameworks.current_scope() is handle
    handle.close()
    assert pool.stats().in_use == 0


def test_scopes_that_end_out_of_order_each_end_their_own_leases(factory):
    first, second, both = Pool(factory), Pool(factory), Pool(factory)
    outer = frameworks.open_scope()
    first.current(), both.current()
    inner = frameworks.open_scope()
    second.current(), both.current()
    outer.close()
    assert [pool.stats().in_use for pool in (first, second, both)] == [0, 1, 1]
    inner.close()
    assert [pool.stats().idle for pool in (first, second, both)] == [1, 1, 1]


def test_a_checkout_is_shared_with_nobody_and_outlives_its_scope_and_greenlet(factory):
    pool = Pool(factory, max_size=3)
    with scope():
        first, second = pool.checkout(), Task(pool.checkout).result()
        assert len({first.client, second.client, pool.current()}) == 3
        with pytest.raises(PoolTimeout):
            pool.checkout(timeout=0)
    assert pool.stats().in_use == 2
    first.release(), first.release(), second.release(broken=True)
    until_stats(pool, in_use=0, idle=2, closed=1)
    assert (first.client.closed, second.client.closed, first.is_held) == (False, True, False)


def test_a_dropped_checkout_comes_back_closed(factory):
    pool = Pool(factory)
    client = pool.checkout().client
    gc.collect()
    eventually(lambda: client.closed)


def test_a_greenlet_that_ends_with_a_checkout_is_reported(factory):
    pool, abandoned = Pool(factory), threading.Event()
    loan = Task(pool.checkout, on_abandon=abandoned.set).result()
    assert abandoned.wait(20) and loan.is_held


@green
def test_a_checkout_knows_of_a_swallowed_timeout(factory):
    loan = Pool(factory).checkout()
    assert not loan.interrupted
    with Timeout(0.001, False):
        pause(30)
    assert loan.interrupted


def test_a_retired_pool_leaves_held_connections_alone(factory):
    pool = Pool(factory)
    held, idle = pool.checkout(), lease_once(pool)
    pool.retire()
    eventually(lambda: idle.closed)
    assert held.is_held and not held.client.closed
    with pytest.raises(PoolClosed):
        pool.checkout()
    held.release()
    eventually(lambda: held.client.closed)


def test_a_drain_leaves_the_pools_usable(factory):
    first = lease_once(pool := Pool(factory))
    frameworks.drain(20)
    assert first.closed and not lease_once(pool).closed


@pytest.mark.parametrize("page_is_wiped", [True, False])
@pytest.mark.parametrize("first_use", ["lease_once(pool)", "pool.current()", "loan.release()", "greenpool.close_all()"])
def test_a_fork_that_runs_no_hook_is_noticed_at_whatever_comes_first(first_use, page_is_wiped):
    run_program(
        f"""
        import os, greenpool
        from greenpool._runtime import forks
        from tests.support import Factory, fork_without_hooks, lease_once

        if not {page_is_wiped}:
            forks.process._can_mark = forks.UNFORKED[0] = False
        resets = []
        pool = greenpool.Pool(Factory(), reset=resets.append)
        loan, idle = pool.checkout(), lease_once(pool)
        resets.clear()
        if not (child := fork_without_hooks()):
            got = {first_use}
            os._exit(any(each is got or each.closed or each in resets for each in (idle, loan.client)))
        assert greenpool.runtime.pristine("posix").waitpid(child, 0)[1] == 0
        assert lease_once(pool) is idle
        """
    )
