import gc
import sys
import threading
import traceback

import pytest

from greenpool import Pool, PoolTimeout
from greenpool._runtime.native import is_locked
from tests.support import GREEN, Factory, Holding, eventually, lease_once, pause, until_stats


@pytest.mark.parametrize("failure", [lambda: False, lambda: 1 / 0], ids=["false", "raises"])
def test_a_connection_that_fails_its_check_is_replaced(factory, failure):
    pool = Pool(factory, max_size=1, check_after=0, check=lambda connection: connection.number or failure())
    assert [lease_once(pool).number for _ in range(3)] == [0, 1, 1]
    assert factory.made[0].closed


def test_a_check_that_returns_nothing_passes(factory):
    checked = []
    pool = Pool(factory, check_after=0, check=checked.append)
    assert lease_once(pool) is lease_once(pool)
    assert checked == factory.made


def test_a_connection_in_steady_use_is_not_checked(factory):
    checked = []
    pool = Pool(factory, check_after=60, check=checked.append)
    assert lease_once(pool) is lease_once(pool)
    assert not checked


def test_no_caller_gets_an_idle_connection_that_the_server_dropped(factory):
    dropped = set()
    pool = Pool(factory, min_size=5, check_after=0, check=lambda connection: connection not in dropped)
    pool.wait_ready()
    dropped.update(factory.made)
    assert lease_once(pool) not in dropped


def test_one_deadline_covers_a_check_that_hangs(factory):
    answer = threading.Event()
    pool = Pool(factory, max_size=1, check_after=0, check=lambda _: answer.wait(20))
    first = lease_once(pool)
    with pytest.raises(PoolTimeout):
        lease_once(pool, timeout=0.03)
    answer.set()
    assert lease_once(pool) is first


def test_idle_connections_close_at_max_idle_and_those_of_min_size_are_replaced(factory):
    pool = Pool(factory, min_size=1, max_idle=0.05)
    for holder in [Holding(pool) for _ in range(4)]:
        holder.finish()
    eventually(lambda: all(each.closed for each in factory.made[:4]))
    until_stats(pool, open=1, idle=1)


def test_an_old_connection_is_replaced_while_idle_but_never_under_its_holder(factory):
    pool = Pool(factory, min_size=2, max_size=2, max_lifetime=0.05)
    with pool.lease() as held:
        eventually(lambda: pool.stats().closed >= 2)
        assert not held.closed
    eventually(lambda: held.closed)


def test_max_uses(factory):
    pool = Pool(factory, max_size=1, max_uses=2)
    assert [lease_once(pool).number for _ in range(5)] == [0, 0, 1, 1, 2]


def test_wait_ready_fills_to_min_size_through_failures(factory):
    factory.failures += [OSError(), OSError()]
    pool = Pool(factory, min_size=3)
    pool.wait_ready()
    assert pool.stats().idle == 3


def test_wait_ready_names_the_failure_and_retries_back_off():
    attempts = []

    def refuse():
        attempts.append(None)
        raise ConnectionRefusedError

    with pytest.raises(PoolTimeout, match="min_size") as caught:
        Pool(refuse, min_size=1).wait_ready(timeout=0.5)
    assert isinstance(caught.value.__cause__, ConnectionRefusedError)
    assert len(attempts) < 8


def test_a_connect_is_given_up_at_connect_timeout():
    factory = Factory(gated=True)
    pool = Pool(factory, max_size=1, connect_timeout=0.05)
    with pytest.raises(PoolTimeout, match="connect_timeout"):
        lease_once(pool)
    # A thread cannot be stopped, so it keeps its place until it returns.
    until_stats(pool, connecting=0 if GREEN else 1)
    factory.gate.set()
    until_stats(pool, connecting=0, open=0)
    assert factory.most_live == 1


def test_leak_after_logs_where_the_lease_was_taken(factory, caplog):
    def forgetful_function():
        pool.current()

    pool = Pool(factory, leak_after=0.01)
    forgetful_function()
    eventually(lambda: "forgetful_function" in caplog.text)
    pause(0.25)
    assert len(caplog.records) == 1


def test_leak_after_reads_the_stack_outside_the_lock(factory, monkeypatch):
    """A signal handler that lands under the lock gets a connection beyond the limit."""
    locked, walk_stack = [], traceback.walk_stack
    monkeypatch.setattr(traceback, "walk_stack", lambda _: locked.append(is_locked()) or walk_stack(sys._getframe()))
    lease_once(Pool(factory, leak_after=60))
    assert locked and not any(locked)


def test_a_pool_of_ones_own_closes_with_its_last_reference(factory):
    gc.disable()
    try:
        connection = lease_once(Pool(factory))
        eventually(lambda: connection.closed)
    finally:
        gc.enable()
