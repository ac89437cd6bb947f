"""The tests of lending. Those of faults and limits are inherited."""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable
from typing import Unpack

from greenpool import scope
from greenpool.errors import PoolClosed, PoolTimeout
from greenpool.settings import SettingsKeywords
from greenpool.testing.faults import Faults
from greenpool.testing.storm import Storm
from greenpool.testing.tasks import (
    PATIENCE,
    Interruption,
    Task,
    eventually,
    expect,
    hold_together,
    is_green,
    needs_greenlets,
    until_stats,
)

SLOW = 0.2


class DriverContract(Faults):
    """Inherit from this in a class whose name starts with `Test`, write the four methods, and run pytest.

    The tests run on the runtime that has patched the process, against a real server.
    """

    def test_making_a_pool_opens_nothing(self) -> None:
        pool = self._open(min_size=2)
        expect(bool(pool.client), True, "the client's truth")
        expect((pool.stats().open, pool.stats().connecting), (0, 0), "connections open and opening")
        pool.wait_ready()
        until_stats(pool, idle=2, created=2)

    def test_a_connection_is_used_again(self) -> None:
        pool = self._open()
        expect(len({self._identity(pool) for _ in range(5)}), 1, "connections for five leases in a row")

    def test_a_lease_is_reentrant_and_children_get_other_connections(self) -> None:
        pool = self._open(max_size=3)
        with pool.lease() as client:
            own = self.identify(client)
            children = {task.result() for task in [Task(self._identity, pool) for _ in range(10)]}
            expect([self._identity(pool), self.identify(pool.client)], [own, own], "the holder's connection")
        expect(own in children, False, "whether a child had its parent's connection")

    def test_many_callers_share_few_connections_one_at_a_time(self) -> None:
        pool = self._open(max_size=4)
        owners: dict[Hashable, int] = {}

        def call(number: int) -> None:
            with pool.lease() as client:
                identity = self.identify(client)
                expect(owners.setdefault(identity, number), number, "the connection's owner")
                expect(self.echo(client, str(number), 0.001), str(number), "the reply")
                del owners[identity]

        for task in [Task(call, number) for number in range(40)]:
            task.result()
        expect(pool.stats().created <= 4, True, "whether max_size held")

    def test_waiters_are_served_in_order_and_a_timeout_harms_only_its_own(self) -> None:
        pool = self._open(max_size=1)
        served: list[int] = []

        def wait(number: int, timeout: float = PATIENCE) -> None:
            with pool.lease(timeout=timeout) as client:
                served.append(int(self.echo(client, str(number), 0)))

        with pool.lease() as client:
            first, tasks = self.identify(client), []
            for number in range(5):
                tasks.append(Task(wait, number))
                until_stats(pool, waiting=number + 1)
            expect(isinstance(Task(wait, -1, 0.01).join().error, PoolTimeout), True, "whether one timed out")
        for task in tasks:
            task.result()
        expect(served, list(range(5)), "the order")
        expect(self._identity(pool), first, "the connection")

    def test_a_scope_or_the_end_of_its_holder_returns_the_connection(self) -> None:
        pool = self._open(max_size=1)
        with scope():
            self.identify(pool.current())
            until_stats(pool, in_use=1)
        expect(pool.stats().in_use, 0, "connections in use after the scope")
        Task(lambda: self.identify(pool.current())).result()
        self._expect_whole(pool, 1)

    def test_slow_calls_run_side_by_side(self) -> None:
        pool = self._open(max_size=10)
        ready: list[Hashable] = []
        steps: list[str] = []

        def call(client: object) -> None:
            ready.append(self.identify(client))
            eventually(lambda: len(ready) == 10, what="ten connections were open")
            steps.append("start")
            self.echo(client, "slow", SLOW)
            steps.append("end")

        hold_together(pool, 10, call)
        expect(steps == ["start", "end"] * 10, False, "whether the driver blocks, and runs one call at a time")

    def _interrupt_a_reply(self, swallow: bool) -> None:
        needs_greenlets()
        pool = self._open(max_size=1)
        caught: list[BaseException] = []

        def call() -> None:
            with pool.lease() as client:
                self.identify(client)
                thrown.append(task.interrupt())  # it lands when the next line waits
                try:
                    self.echo(client, "abandoned", SLOW)
                except Interruption as error:
                    caught.append(error)
                    if not swallow:
                        raise

        thrown: list[BaseException] = []
        task = Task(call)
        left_with = task.join().error
        expect(caught, thrown, "what the call raised")
        if not swallow:
            expect([left_with], thrown, "what left the lease")
        self._ask(pool)

    def test_an_interrupted_reply_reaches_nobody(self) -> None:
        self._interrupt_a_reply(swallow=False)

    def test_a_swallowed_interruption_crosses_no_reply(self) -> None:
        self._interrupt_a_reply(swallow=True)

    def test_connections_that_the_server_dropped_are_replaced(self) -> None:
        pool = self._open(max_size=3, check_after=0)
        self.drop(hold_together(pool, 3, self.identify))
        self._expect_whole(pool, 3)

    def test_clear_replaces_connections_and_close_ends_them(self) -> None:
        pool = self._open()
        with pool.lease() as client:
            first = self.identify(client)
            pool.clear()
            expect(self.identify(client), first, "the holder's connection after clear()")
        expect(self._identity(pool) == first, False, "whether a cleared connection was lent again")
        pool.close()
        until_stats(pool, open=0, created=2, closed=2)
        expect(isinstance(Task(self._ask, pool).join().error, PoolClosed), True, "whether it raises PoolClosed")

    def test_the_process_wide_cap_covers_it(self) -> None:
        self._cap(2)
        first, second = self._open(), self._open()
        hold_together(first, 2, self.identify)
        hold_together(second, 2, self.identify)
        expect((first.stats().open, second.stats().open), (0, 2), "the connections of two pools")

    def test_a_forked_child_leaves_its_parents_connections_alone(self) -> None:
        pool = self._open(max_size=3)
        parents = set(hold_together(pool, 3, self.identify))
        steps: list[str] = []

        def in_flight() -> None:
            with pool.lease() as client:
                self.identify(client)
                steps.append("sent")
                steps.append(self.echo(client, "answered", SLOW))

        def in_child() -> None:
            before = list(steps)
            expect(parents & set(hold_together(pool, 3, self.identify)), set(), "connections shared with the parent")
            if is_green():
                task.join()
                expect(steps, before, "how far the parent's call got in the child")
            pool.close()

        with pool.lease() as client:
            own = self.identify(client)
            task = Task(in_flight)
            eventually(lambda: steps, what="a call was under way")
            _run_in_child(in_child)
            expect(self.identify(client), own, "the parent's connection")
        task.result()
        expect(steps, ["sent", "answered"], "the parent's call")
        expect(set(hold_together(pool, 3, self.identify)), parents, "the parent's connections")

    def _weather(self, size: int, callers: int, seed: int, **settings: Unpack[SettingsKeywords]) -> None:
        settings["max_size"] = size
        pool = self._open(**settings)
        storm = Storm(pool, self.echo, seed)
        storm.rage(callers, self.storm_seconds)
        expect(storm.faults[:3], [], "faults")
        expect(storm.most_open <= size, True, "whether max_size held")
        self._expect_whole(pool, size)

    def test_a_storm_of_waiters_loses_no_slot_and_crosses_no_reply(self) -> None:
        self._weather(size=4, callers=60 if is_green() else 16, seed=1)

    def test_a_storm_of_holders_and_turnover_loses_no_slot_and_crosses_no_reply(self) -> None:
        self._weather(size=6, callers=8, seed=2, max_uses=20, check_after=0)


def _run_in_child(work: Callable[[], None]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads, which is the point
        child = os.fork()
    if not child:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    statuses: list[int] = []

    def has_exited() -> bool:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            statuses.append(status)
        return bool(ended)

    try:
        eventually(has_exited, what="the forked child had exited")
    finally:
        if not statuses:
            os.kill(child, signal.SIGKILL)
    expect(statuses, [0], "the forked child's exit status (its traceback is on stderr)")
