import pytest

import greenpool
from tests.support import Factory, Holding, Task, lease_once, queue_up, until_stats


@pytest.fixture
def busy_pool():
    """Call it for a pool that has closed one connection, lends its other, has timed one caller out and has a waiter."""
    tasks = []

    def make():
        pool = greenpool.get_pool(Factory(), suffix="tenant", max_size=1)
        with pytest.raises(KeyError), pool.lease():
            raise KeyError
        holder = Holding(pool)
        assert isinstance(Task(lease_once, pool, timeout=0).join().error, greenpool.PoolTimeout)
        tasks.append((holder, queue_up(pool)))
        until_stats(pool, in_use=1, closed=1)
        return pool

    yield make
    for holder, waiter in tasks:
        holder.finish()
        waiter.result()
