"""Connects, checks and waits that do not end, and what callers are told about them."""

import threading
import time

import pytest

from greenpool import Pool, PoolTimeout, get_pool
from greenpool.runtime import pristine
from greenpool.settings import StallTimeout
from tests.support import PATIENCE, Factory, Holding, Task, eventually, green, lease_once, queue_up, until_stats


class Network(Factory):
    """A connect that begins while it is `away` waits for the gate, and the others do not."""

    def __init__(self):
        super().__init__()
        self.away, self.lost, self.given_up, self.found = False, 0, 0, threading.Event()

    def __call__(self):
        if self.away:
            self.lost += 1
            try:
                self.found.wait(PATIENCE)
            except BaseException:
                self.given_up += 1
                raise
        return super().__call__()


@pytest.fixture
def network():
    yield (network := Network())
    network.found.set()


def serves(pool):
    return Task(lease_once, pool, timeout=0.1).join().error is None


def test_callers_who_began_together_wait_for_a_slow_connect_and_start_no_more(network):
    network.away = True
    pool = Pool(network)
    tasks = [Task(lease_once, pool) for _ in range(8)]
    until_stats(pool, waiting=8, connecting=2)
    witness = Pool(network, max_size=1, connect_timeout=0.6)
    with pytest.raises(PoolTimeout, match="connect_timeout"):
        lease_once(witness)
    assert pool.stats().connecting == 2
    network.found.set()
    assert all(task.result() for task in tasks)


def test_a_newcomer_gets_a_connection_for_those_who_wait_on_lost_connects(network):
    network.away = True
    pool = Pool(network)
    early = [queue_up(pool), queue_up(pool)]
    eventually(lambda: network.lost == 2)
    network.away = False
    eventually(lambda: serves(pool), timeout=5)
    assert all(task.result() for task in early)


@green
@pytest.mark.parametrize("size", [1, 3])
def test_lost_connects_cannot_fill_the_pool(network, size):
    pool = Pool(network, max_size=size)
    lease_once(pool)
    pool.clear()
    network.away = True
    eventually(lambda: not serves(pool) and network.lost > size, timeout=10)
    network.away = False
    eventually(lambda: serves(pool), timeout=5)
    until_stats(pool, timeout=5, connecting=0)


@green
def test_the_oldest_connect_goes_on_in_case_the_server_is_only_slow(network):
    network.away = True
    pool = Pool(network, max_size=2)
    eventually(lambda: not serves(pool) and network.given_up >= 1)
    until_stats(pool, waiting=0)
    assert network.lost - network.given_up in (1, 2)
    network.found.set()
    eventually(lambda: pool.stats().idle)


def test_a_failed_check_closes_the_idle_siblings_unchecked(factory):
    checked = []
    pool = Pool(factory, min_size=5, check_after=0, check=lambda each: checked.append(each) or each.number >= 5)
    pool.wait_ready()
    assert lease_once(pool).number >= 5
    eventually(lambda: all(each.closed for each in factory.made[:5]))
    assert sum(each.number < 5 for each in checked) == 1


def test_a_timeout_says_that_checks_hang(factory):
    answer = threading.Event()
    pool = Pool(factory, max_size=1, check_after=0, check=lambda _: answer.wait(PATIENCE))
    lease_once(pool)
    with pytest.raises(PoolTimeout, match=r"0 in use, 1 being checked, 0 connecting.*A check has not finished after"):
        lease_once(pool, timeout=0.02)
    answer.set()


def test_a_full_server_fails_nobody_while_a_connection_is_open_and_is_not_hammered(factory):
    pool = Pool(factory)
    holder = Holding(pool)
    factory.failures += [OSError("too many clients") for _ in range(100)]
    waiters = [Task(lease_once, pool) for _ in range(10)]
    until_stats(pool, waiting=10)
    with pytest.raises(PoolTimeout, match="last connect failed with OSError") as caught:
        lease_once(pool, timeout=0.3)
    holder.finish()
    assert {each.result() for each in waiters} == {holder.client}
    assert "Leases hold them all" not in str(caught.value)
    assert len(factory.failures) > 80


def test_a_server_that_is_not_listening_is_reported_at_once_though_a_connection_is_held(factory):
    pool = Pool(factory)
    with pool.lease():
        factory.failures.append(refusal := ConnectionRefusedError())
        assert Task(lease_once, pool).join().error is refusal


def test_the_default_wait_ends_once_the_queue_has_stood_still(factory):
    assert isinstance(Pool(factory).settings.acquire_timeout, StallTimeout)
    pool = Pool(factory, max_size=1, acquire_timeout=StallTimeout(0.2))
    with pool.lease(), pytest.raises(PoolTimeout, match=r"no connection came free for 0\.2 s"):
        Task(lease_once, pool).result()


def test_a_limit_that_the_user_set_ends_a_wait_in_a_moving_queue(factory):
    def hold():
        with pool.lease():
            time.sleep(0.02)

    pool = Pool(factory, max_size=1, acquire_timeout=0.2)
    errors = [task.join().error for task in [Task(hold) for _ in range(30)]]
    assert {type(error) for error in errors} == {type(None), PoolTimeout}
    assert get_pool(factory, acquire_timeout=30) is not get_pool(factory)


@green
def test_a_connect_that_met_its_own_timeout_while_the_hub_was_blocked_is_tried_again_once():
    def connect():
        attempts.append(None)
        pristine("time").sleep(1.3 if len(attempts) == 1 else 0)
        raise TimeoutError(len(attempts))

    attempts = []
    with pytest.raises(TimeoutError, match="2"):
        lease_once(Pool(connect))


def test_a_min_size_that_cannot_be_kept_is_one_warning_without_the_errors_text(factory, caplog):
    factory.failures += [PermissionError("password=secret") for _ in range(4)]
    Pool(factory, min_size=2).wait_ready()
    eventually(lambda: caplog.records)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "min_size (2) cannot be kept" in caplog.text and "PermissionError" in caplog.text
    assert "secret" not in caplog.text
