"""Storms of interruptions on a MongoDB client, and what they cost. The tests and `make chaos` share them."""

import contextlib
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pymongo
from pymongo.errors import AutoReconnect, NetworkTimeout, PyMongoError, ServerSelectionTimeoutError

from greenpool.testing import Relay

SIZE = 10
RECOVERY = 10.0


@dataclass
class Storm:
    """`Timeout` and `spawn` are gevent's or eventlet's. `admin` is a client that the storm leaves alone."""

    client: Any
    admin: Any
    Timeout: Any
    spawn: Callable[..., Any]
    seed: int = 0

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)
        self.counts: Counter[str] = Counter()
        self.foreign: Counter[str] = Counter()  # errors that were not the caller's own timeout
        self.database = self.client.get_default_database()
        self.view = self.admin[self.database.name]
        self.admin.drop_database(self.view.name)
        self.view.numbers.insert_many({"_id": number} for number in range(1000))
        self.view.create_collection("pairs")
        self.client.admin.command("ping")

    def _rage(self, greenlets: int, seconds: float, longest: float, work: Callable[[], None]) -> None:
        until = time.monotonic() + seconds
        running = set(range(greenlets))

        def loop(number: int) -> None:
            while time.monotonic() < until:
                outer, inner = (self.Timeout(self.random.uniform(0, longest)) for _ in range(2))
                try:
                    with outer, inner:
                        work()
                    self.counts["completed"] += 1
                except BaseException as error:
                    if error is outer or error is inner:
                        self.counts["timed out"] += 1
                    else:
                        self.foreign[type(error).__name__] += 1
                        time.sleep(0.001)
            running.discard(number)

        for number in range(greenlets):
            self.spawn(loop, number)
        while running and time.monotonic() < until + 10:
            time.sleep(0.05)
        self.counts["stuck"] += len(running)

    def queries(self, seconds: float, greenlets: int = 500) -> None:
        def query() -> None:
            number = self.random.randrange(1000)
            self.counts["crossed"] += self.database.numbers.find_one({"_id": number}) != {"_id": number}

        self._rage(greenlets, seconds, 0.4, query)

    def inserts(self, seconds: float, greenlets: int = 500) -> None:
        acknowledged = []

        def insert() -> None:
            acknowledged.append(self.database.notes.insert_one({"_id": self.random.getrandbits(62)}).inserted_id)

        self._rage(greenlets, seconds, 0.4, insert)
        self.counts["lost writes"] += len(set(acknowledged) - {each["_id"] for each in self.view.notes.find()})

    def transactions(self, seconds: float, greenlets: int = 300) -> None:
        def write_pair() -> None:
            pair = self.random.getrandbits(62)
            with self.client.start_session() as session, session.start_transaction():
                self.database.pairs.insert_one({"pair": pair}, session=session)
                self.database.pairs.insert_one({"pair": pair}, session=session)

        self._rage(greenlets, seconds, 1.5, write_pair)

    def silences(self, seconds: float, relay: Relay) -> None:
        """Queries, while the network between the client and its server fails in each way, in a random order."""

        def go_away() -> None:
            relay.go_silent()
            time.sleep(seconds / 5)
            relay.come_back()

        def fail() -> None:
            for fault in self.random.sample([go_away, relay.forget, relay.reset], 3):
                time.sleep(seconds / 5)
                fault()
            over.set()

        over, earlier = threading.Event(), self.foreign.copy()
        self.spawn(fail)
        self.queries(seconds)
        over.wait()
        # A caller may well hear of a fault, but only as a network error.
        for kind in (AutoReconnect, NetworkTimeout, ServerSelectionTimeoutError):
            self.foreign[kind.__name__] = earlier[kind.__name__]
        self.counts["slow recoveries"] += not self._serves_within(RECOVERY)

    def _serves_within(self, seconds: float) -> bool:
        """Whether a hundred queries in a row succeed. Each connection that is still silent costs one timeout."""
        until, in_a_row = time.monotonic() + seconds, 0
        while in_a_row < 100 and time.monotonic() < until:
            before, in_a_row = in_a_row, 0
            with contextlib.suppress(PyMongoError, RuntimeError), self.Timeout(0.5, False):
                self.database.numbers.find_one()
                in_a_row = before + 1
        return in_a_row == 100

    def half_done(self) -> int:
        stages = [{"$group": {"_id": "$pair", "halves": {"$sum": 1}}}, {"$match": {"halves": {"$ne": 2}}}]
        return len(list(self.view.pairs.aggregate(stages)))

    def lost_slots(self) -> int:
        """An exhaust cursor keeps its connection, so a whole pool can have `SIZE` of them open at once."""
        cursors = []
        try:
            while len(cursors) < SIZE:
                cursor = self.database.numbers.find(cursor_type=pymongo.CursorType.EXHAUST, batch_size=2)
                with self.Timeout(5):
                    next(cursor)
                cursors.append(cursor)
        except (self.Timeout, PyMongoError, RuntimeError):
            pass
        for cursor in cursors:
            with self.Timeout(5, False):
                cursor.close()
        return SIZE - len(cursors)
