"""Every way to use and leave a pool, mixed at random, with interruptions where the runtime has them."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable
from typing import Generic

from greenpool import Pool, scope
from greenpool.errors import PoolTimeout
from greenpool.runtime import monotonic
from greenpool.testing.tasks import PATIENCE, Client, Interruption, Task, is_green, pause

ENOUGH = 30  # replies, and interruptions, before a storm counts as one


class _Failure(Exception):
    """The application's own."""


class Storm(Generic[Client]):
    def __init__(self, pool: Pool[Client], echo: Callable[[Client, str, float], str], seed: int) -> None:
        self._pool, self._echo, self._random = pool, echo, random.Random(seed)
        self._over = False
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.most_open = 0

    def rage(self, callers: int, seconds: float) -> None:
        tasks = [Task(self._call) for _ in range(callers)]
        started, green = monotonic(), is_green()
        while not self.faults and monotonic() - started < seconds + PATIENCE:
            stats = self._pool.stats()
            self.most_open = max(self.most_open, stats.open + stats.connecting)
            seen = min(self.counts["replies"], self.counts["interruptions" if green else "failures"])
            if seen >= ENOUGH and monotonic() - started >= seconds:
                break
            pause(self._random.uniform(0, 0.003))
            if green:
                # The second lands in the clean-up after the first.
                victim = self._random.choice(tasks)
                for _ in range(self._random.choice((1, 2))):
                    victim.interrupt()
        else:
            self.faults.append(f"the storm did not get far enough: {dict(self.counts)}")
        self._over = True
        for task in tasks:
            task.result()

    def _call(self) -> None:
        ways = (self._lease, self._current, self._impatient, self._fail, self._swallow, self._abandon)
        while not self._over:
            try:
                self._random.choice(ways)()
            except Interruption:
                self.counts["interruptions"] += 1
            except _Failure:
                self.counts["failures"] += 1
            except Exception as error:
                self.faults.append(f"a caller got {error!r}")
                return

    def _ask(self, client: Client) -> None:
        text = f"storm-{self._random.getrandbits(48)}"
        reply = self._echo(client, text, self._random.choice((0, 0, 0, 0.003)))
        self.counts["replies"] += 1
        if reply != text:
            self.faults.append(f"{text!r} was answered with {reply!r}")

    def _lease(self) -> None:
        with self._pool.lease() as client:
            self._ask(client)

    def _current(self) -> None:
        with scope():
            self._ask(self._pool.client)
            self._lease()

    def _impatient(self) -> None:
        with contextlib.suppress(PoolTimeout), self._pool.lease(timeout=self._random.uniform(0, 0.01)) as client:
            self._ask(client)

    def _fail(self) -> None:
        with self._pool.lease() as client:
            self._ask(client)
            if self._random.random() < 0.3:
                raise _Failure

    def _swallow(self) -> None:
        swallowed = False
        try:
            with self._pool.lease() as client:
                try:
                    self._ask(client)
                except Interruption:
                    swallowed = True
        except Exception:
            if not swallowed:  # otherwise a transaction may well refuse to commit
                raise

    def _abandon(self) -> None:
        # A thread's end is noticed only at the next tick, so this way is rare.
        if self._random.random() < 0.1:
            Task(lambda: self._ask(self._pool.current())).result()
