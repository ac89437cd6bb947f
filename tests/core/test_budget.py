import time

import pytest

import greenpool
from greenpool import PoolFull, PoolTimeout, get_pool
from tests.support import Holding, Task, eventually, lease_once, pause, queue_up, run_all, run_program, until_stats


@pytest.fixture
def tenant(factory):
    return lambda suffix, **settings: get_pool(factory, suffix=suffix, **settings)


def test_the_cap_holds_over_many_keys_and_everybody_is_served(factory, tenant):
    greenpool.configure(max_connections="5")

    def work(number):
        for _ in range(10):
            with tenant(number % 20).lease() as connection:
                assert owners.setdefault(connection.number, number % 20) == number % 20
                pause(0)

    owners = {}
    run_all(60, work)
    assert factory.most_live == 5


def test_at_the_cap_the_longest_idle_connection_makes_way(tenant):
    greenpool.configure(max_connections=3)
    first, second, third = (lease_once(tenant(number)) for number in range(3))
    lease_once(tenant(0))
    lease_once(tenant(3))
    assert (first.closed, second.closed, third.closed) == (False, True, False)


def test_a_leased_connection_is_never_taken(tenant):
    greenpool.configure(max_connections=1)
    holding = Holding(tenant("a"))
    waiter = queue_up(tenant("b"))
    with pytest.raises(PoolTimeout):
        lease_once(tenant("c"), timeout=0.4)
    assert not holding.client.closed
    holding.finish()
    assert waiter.result() is not holding.client


def test_asking_for_a_second_key_at_the_cap_times_out_with_the_counts(tenant):
    greenpool.configure(max_connections=1)
    with tenant("a").lease(), pytest.raises(PoolTimeout, match="has 1 open, and max_connections is 1"):
        lease_once(tenant("b"), timeout=0.05)
    assert lease_once(tenant("b"))


def test_a_busy_key_cannot_starve_a_quiet_one(tenant):
    greenpool.configure(max_connections=4)
    stopping = False

    def hog():
        while not stopping:
            with tenant("busy").lease():
                time.sleep(0.001)

    hogs = [Task(hog) for _ in range(30)]
    until_stats(tenant("busy"), open=4)
    try:
        assert all(lease_once(tenant(number), timeout=10) for number in range(3))
    finally:
        stopping = True
    for each in hogs:
        each.result()


def test_the_cap_can_be_lowered_and_lifted_while_it_is_in_use(factory, tenant):
    holdings = [Holding(tenant(number)) for number in range(4)]
    greenpool.configure(max_connections=2)
    waiter = queue_up(tenant("late"))
    holdings.pop().finish()
    eventually(lambda: len(factory.live) == 3)
    assert not waiter.done
    greenpool.configure(max_connections=None)
    waiter.result()
    for holding in holdings:
        holding.finish()


def test_min_size_gives_way_to_a_waiter(factory, tenant):
    greenpool.configure(max_connections=2)
    tenant("warm", min_size=2).wait_ready()
    assert lease_once(tenant("other"), timeout=10)
    assert factory.most_live == 2


def test_past_max_keys_an_idle_key_sleeps_and_with_all_busy_the_next_is_refused(tenant):
    greenpool.configure(max_keys=2)
    kept = tenant("idle")
    idle = lease_once(kept)
    holdings = [Holding(tenant(number)) for number in range(2)]
    eventually(lambda: idle.closed)
    with pytest.raises(PoolFull, match="max_keys is 2"):
        lease_once(tenant("refused"))
    for holding in holdings:
        holding.finish()
    assert tenant("idle") is kept
    assert not lease_once(kept).closed


def test_ever_new_suffixes_leave_a_bounded_number_of_keys_and_connections():
    run_program(
        """
        import resource, greenpool
        from tests.support import eventually, lease_once, run_all
        from tools import census
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
        greenpool.configure(max_keys=2000)
        live = set()

        def connect():
            live.add(connection := object())
            return connection

        def visit(first, count):
            for suffix in range(first, first + count):
                lease_once(greenpool.get_pool(connect, suffix=suffix, close=live.remove))

        visit(0, 4000)
        before = census.blocks()
        visit(4000, 8000)
        eventually(lambda: len(live) < 500)
        eventually(lambda: (census.blocks(), len(greenpool.stats()) <= 2000)[1])
        assert census.blocks() - before < 40_000
        """
    )
