import contextlib
import random
import time

import pytest

import greenpool
from greenpool import PoolFull, PoolTimeout, get_pool
from greenpool.settings import StallTimeout
from tests.support import (
    PATIENCE,
    Holding,
    Interruption,
    Task,
    eventually,
    green,
    lease_once,
    pause,
    queue_up,
    run_all,
    run_program,
    until_stats,
)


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


def test_a_timeout_at_the_cap_names_the_cap_and_who_has_the_places(tenant):
    greenpool.configure(max_connections=1)
    with tenant("a").lease(), pytest.raises(PoolTimeout, match=r"has 1 open, and max_connections is 1; \S+#a has 1"):
        Task(lease_once, tenant("b"), timeout=0.05).result()
    assert lease_once(tenant("b"))


def test_a_deadlock_at_the_cap_is_broken_by_one_connection_for_each_level_and_one_warning(factory, tenant, caplog):
    greenpool.configure(max_connections=1)
    with tenant("a").lease(), tenant("b").lease(), tenant("c").lease():
        assert len(factory.live) == 3
    eventually(lambda: len(factory.live) == 1)
    assert caplog.text.count("beyond the cap") == 1


def test_holders_who_nest_two_pools_in_opposite_orders_are_all_served(factory, tenant):
    def work(number):
        with tenant(number % 2).lease():
            time.sleep(0.002)
            return lease_once(tenant(1 - number % 2))

    greenpool.configure(max_connections=4)
    assert all(run_all(8, work))
    assert factory.most_live <= 5


def test_two_inner_pools_do_not_take_turns_with_one_place(factory, tenant):
    def request(_):
        with outer.lease():
            time.sleep(0.003)
            return [lease_once(pool) for pool in inner]

    greenpool.configure(max_connections=4)
    outer, inner = tenant("outer"), [tenant("first"), tenant("second")]
    for holding in [Holding(outer) for _ in range(3)]:
        holding.finish()
    run_all(100, request)
    assert len(factory.made) <= 25


def test_a_holder_goes_beyond_the_cap_in_the_end_if_the_other_places_never_come_free(factory, tenant, monkeypatch):
    monkeypatch.setattr("greenpool._core.limit.DEADLOCKED_AFTER", 0.5)
    greenpool.configure(max_connections=2)
    subscriber = Holding(tenant("subscriber"))
    with tenant("outer").lease():
        with pytest.raises(PoolTimeout):
            lease_once(tenant("inner"), timeout=0.25)
        assert lease_once(tenant("inner"))
    subscriber.finish()


def test_a_holder_who_needs_a_second_pool_goes_before_those_who_hold_nothing(factory, tenant):
    greenpool.configure(max_connections=2)
    with tenant("outer").lease():
        other = Holding(tenant("other"))
        earlier = queue_up(tenant("earlier"))
        inner = tenant("inner")
        Task(lambda: (until_stats(inner, waiting=1), other.finish()))
        with inner.lease():
            assert not earlier.done
    assert earlier.result() and factory.most_live == 2


def test_the_default_wait_lasts_while_the_line_at_the_cap_moves(tenant):
    def work(number):
        with tenant(number, acquire_timeout=StallTimeout(0.6)).lease():
            time.sleep(0.03)
        return True

    greenpool.configure(max_connections=1)
    assert all(run_all(30, work))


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


def test_a_busy_key_gets_the_places_that_a_quiet_one_barely_uses(tenant):
    def work(pool, hold, rest):
        while not stopping:
            with pool.lease():
                time.sleep(hold)
            time.sleep(rest)

    greenpool.configure(max_connections=8)
    busy, quiet, stopping = tenant("busy"), tenant("quiet"), False
    for holding in [Holding(quiet) for _ in range(4)]:
        holding.finish()
    tasks = [Task(work, quiet, 0, 0.01), *(Task(work, busy, 0.002, 0) for _ in range(20))]
    try:
        until_stats(busy, open=7)
    finally:
        stopping = True
    for task in tasks:
        task.result()
    assert quiet.stats().created <= 5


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


@green
def test_a_storm_of_nested_leases_lost_connects_and_kills_leaves_the_cap_whole(factory):
    chance, over, served = random.Random(1), False, []

    def connect():
        time.sleep(PATIENCE if not over and chance.random() < 0.03 else 0.001)
        return factory()

    def work():
        while not over:
            with contextlib.suppress(Interruption, PoolTimeout), contextlib.ExitStack() as stack:
                for pool in sorted(chance.sample(pools, chance.choice((1, 1, 2))), key=pools.index):
                    stack.enter_context(pool.lease(timeout=chance.choice((0.01, 0.3))))
                    time.sleep(0.001)
                served.append(None)

    greenpool.configure(max_connections=6)
    pools = [greenpool.Pool(connect, max_size=4, connect_timeout=0.5) for _ in range(8)]
    tasks = [Task(work) for _ in range(30)]
    for _ in range(300):
        time.sleep(0.005)
        chance.choice(tasks).interrupt()
    over = True
    for task in tasks:
        task.result()
    assert served and factory.most_live <= 7
    for pool in pools:
        until_stats(pool, in_use=0, waiting=0, connecting=0)
    for holding in [Holding(pool) for pool in pools[:6]]:
        holding.finish()
    eventually(lambda: len(factory.live) == 6)
