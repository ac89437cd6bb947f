"""A seeded state machine that mixes every operation, against a model that knows only counts and order."""

import threading

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from greenpool import Pool, PoolClosed, PoolTimeout
from tests.support import GREEN, PATIENCE, Factory, Task, eventually, lease_once, until_stats

anyone = st.integers(0, 20)


class Caller(Task):
    def __init__(self, pool):
        self.connection, self.go_on = None, threading.Event()
        super().__init__(self._hold, pool)

    def _hold(self, pool):
        with pool.lease() as self.connection:
            self.go_on.wait(PATIENCE * 3)


class Lending(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.factory, self.size, self.closed = Factory(), 2, False
        self.holders, self.waiters, self.unfit = [], [], set()
        self.pool = Pool(self.factory, max_size=2, check_after=0, check=lambda each: not hasattr(each, "dropped"))

    def _settle(self):
        """In the model a free place goes to the oldest waiter."""
        while self.waiters and len(self.holders) < self.size:
            caller = self.waiters.pop(0)
            eventually(lambda caller=caller: caller.connection)
            assert caller.connection not in self.unfit
            self.holders.append(caller)
        until_stats(self.pool, in_use=len(self.holders), waiting=len(self.waiters), connecting=0)
        eventually(lambda: (stats := self.pool.stats()).open == stats.idle + stats.in_use == len(self.factory.live))

    def _idle(self):
        held = {caller.connection for caller in self.holders}
        return [each for each in self.factory.made if not each.closed and each not in held]

    @rule()
    def acquire(self):
        caller = Caller(self.pool)
        if self.closed:
            assert isinstance(caller.join().error, PoolClosed)
        else:
            self.waiters.append(caller)

    @precondition(lambda self: self.holders)
    @rule(which=anyone)
    def release(self, which):
        caller = self.holders.pop(which % len(self.holders))
        caller.go_on.set()
        caller.result()

    @precondition(lambda self: GREEN and self.holders)
    @rule(which=anyone)
    def kill(self, which):
        caller = (everyone := self.holders + self.waiters)[which % len(everyone)]
        (self.holders if caller in self.holders else self.waiters).remove(caller)
        self.unfit.add(caller.connection)
        thrown = caller.interrupt()
        assert caller.join().error is thrown

    @precondition(lambda self: len(self.holders) >= self.size and not self.closed)
    @rule()
    def time_out(self):
        assert isinstance(Task(lease_once, self.pool, timeout=0.001).join().error, PoolTimeout)

    @precondition(lambda self: len(self.holders) < self.size and not self._idle() and not self.closed)
    @rule()
    def fail_to_connect(self):
        self.factory.failures.append(refusal := ConnectionRefusedError())
        assert Caller(self.pool).join().error is refusal

    @precondition(lambda self: self._idle())
    @rule(which=anyone)
    def fail_a_check(self, which):
        connection = (idle := self._idle())[which % len(idle)]
        connection.dropped = True
        self.unfit.add(connection)

    @rule(size=st.integers(1, 4))
    def resize(self, size):
        self.pool.resize(size)
        self.size = size

    @rule()
    def clear(self):
        self.unfit.update(self.factory.made)
        self.pool.clear()

    @precondition(lambda self: len(self.factory.made) > 5 and not self.closed)
    @rule()
    def close(self):
        self.closed, self.closing = True, Task(self.pool.close, PATIENCE)
        eventually(lambda: "closed" in repr(self.pool))
        while self.waiters:
            assert isinstance(self.waiters.pop().join().error, PoolClosed)

    @invariant()
    def agrees_with_the_model(self):
        self._settle()
        held = [caller.connection for caller in self.holders]
        assert len(set(held)) == len(held)
        assert not any(connection.closed for connection in held)
        assert len(self.factory.live) <= max(self.size, len(held))
        assert not any(caller.connection or caller.done for caller in self.waiters)

    def teardown(self):
        for caller in self.holders + self.waiters:
            caller.go_on.set()
        self.pool.close()
        eventually(lambda: not self.factory.live)


def test_the_pool_agrees_with_its_model():
    seeded = settings(
        max_examples=40,
        stateful_step_count=50,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would wait out each failure many times
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Lending, settings=seeded)
