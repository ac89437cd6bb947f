"""The tests of silent faults and of limits. Their times leave room for a busy machine."""

import contextlib
from unittest import SkipTest

from greenpool.runtime import monotonic, pristine
from greenpool.settings import StallTimeout
from greenpool.testing.harness import AnyPool, Harness
from greenpool.testing.tasks import (
    Interruption,
    Task,
    eventually,
    expect,
    hold_together,
    is_green,
    needs_greenlets,
    pause,
    until_stats,
)

HEALED_WITHIN = 4.0  # less than any driver's own timeout
IMPATIENT = 0.5


class Callers:
    """Twelve callers, each of whose calls is cut short after `IMPATIENT` where the runtime can do that."""

    def __init__(self, pool: AnyPool, harness: Harness) -> None:
        self.answered_at = 0.0  # when the latest call that has been answered began
        self._pool, self._echo, self._over = pool, harness.echo, False
        self._began = [monotonic()] * 12
        self._tasks = [Task(self._call, number) for number in range(12)]
        self._watch = Task(self._interrupt_late_calls)

    def _call(self, number: int) -> None:
        while not self._over:
            with contextlib.suppress(Exception, Interruption):
                pause(0.01)
                began = self._began[number] = monotonic()
                with self._pool.lease() as client:
                    self._echo(client, "hello", 0)
                self.answered_at = max(self.answered_at, began)

    def _interrupt_late_calls(self) -> None:
        while not all(task.done for task in self._tasks):
            pause(0.01)
            for number, task in enumerate(self._tasks):
                if monotonic() - self._began[number] > IMPATIENT:
                    self._began[number] = monotonic()
                    task.interrupt()

    def close(self) -> None:
        self._over = True
        self._watch.result()


class Faults(Harness):
    def _outage(self, seconds: float) -> float:
        """How long after the network's return the first call is answered."""
        # Nothing frees a thread that waits for a reply. So there the outage meets only connects and the wait for them.
        pool, relay = self._open_relayed() if is_green() else self._open_relayed(acquire_timeout=IMPATIENT)
        if not is_green():
            pool.clear()
            until_stats(pool, open=0)
            relay.go_silent()
        callers, before = self._cleanup.enter_context(contextlib.closing(Callers(pool, self))), relay.accepted
        self._cleanup.callback(relay.reset)  # first, to free the callers
        if is_green():
            eventually(lambda: callers.answered_at, what="a call was answered")
            relay.go_silent()
        away = monotonic()
        pause(seconds)
        eventually(lambda: relay.accepted > before, what="a connect had met the outage")
        lent = pool.stats().in_use
        relay.come_back()
        back = monotonic()
        if lent and not is_green():
            raise SkipTest("the driver connects without a handshake, so its threads wait for replies")
        eventually(lambda: callers.answered_at > away, what="a call was answered again")
        return monotonic() - back

    def test_connects_that_an_outage_left_silent_keep_nobody_out(self) -> None:
        expect(self._outage(IMPATIENT + 0.2) < HEALED_WITHIN, True, "whether it healed before any timeout")

    def test_idle_connections_that_went_silent_are_replaced_together(self) -> None:
        if not self.checks_idle_connections:
            raise SkipTest("the driver lends an idle connection without asking the server")
        pool, relay = self._open_relayed(max_size=10, check_after=0)
        hold_together(pool, 10, self.identify)
        relay.forget()
        for task in [Task(self._ask, pool) for _ in range(3)]:
            task.result(HEALED_WITHIN)
        Task(self._expect_whole, pool, 10).result()

    def test_min_size_keeps_no_connection_past_max_idle(self) -> None:
        pool, relay = self._open_relayed(min_size=2, max_size=2, max_idle=0.3, check_after=None)
        pool.wait_ready()
        relay.forget()
        created = pool.stats().created
        eventually(lambda: pool.stats().created >= created + 2, what="both had been replaced in the background")
        Task(self._ask, pool).result(HEALED_WITHIN)

    def test_time_in_which_the_hub_was_blocked_fails_nobody(self) -> None:
        needs_greenlets()
        pool = self._open(connect_timeout=1, acquire_timeout=StallTimeout(1))

        def call() -> None:
            with pool.lease() as client:
                self.identify(client)

        tasks = [Task(call) for _ in range(20)]
        while not (pool.stats().connecting or tasks[0].done):
            pause(0)
        pause(0)
        pristine("time").sleep(1.3)
        for task in tasks:
            task.result()

    def test_the_default_wait_lasts_while_the_queue_moves(self) -> None:
        pool = self._open(max_size=1, acquire_timeout=StallTimeout(0.6))
        self._ask(pool)

        def call() -> None:
            with pool.lease() as client:
                self.echo(client, "slow", 0.05)

        for task in [Task(call) for _ in range(17)]:
            task.result()

    def test_holders_of_every_place_under_the_cap_can_use_another_pool(self) -> None:
        self._cap(4)
        outer, inner = self._open(max_size=4), self._open()
        holders: list[object] = []

        def nest(client: object) -> None:
            holders.append(self.identify(client))
            eventually(lambda: len(holders) == 4, what="every place was held")
            self._ask(inner)

        hold_together(outer, 4, nest)
        expect(inner.stats().created, 1, "connections opened beyond the cap")
        eventually(lambda: outer.stats().open + inner.stats().open <= 4, what="the cap held again")
