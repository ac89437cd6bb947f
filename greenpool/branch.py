"""A pool's lanes in one home. A pool with no branch is asleep: it is memory and nothing else."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any

from greenpool import forking, upkeep
from greenpool.budget import budget
from greenpool.errors import PoolFull
from greenpool.holders import Holder, current_holder
from greenpool.home import TICK, Home
from greenpool.lane import Lane
from greenpool.native import LOCK
from greenpool.settings import UNLIMITED, Settings
from greenpool.slots import CLOSING, OPENING, Source

if TYPE_CHECKING:
    from greenpool.pool import Pool

SLEEP_AFTER = 1.0  # with no connection and no use


@dataclass(slots=True)
class Tally:
    """What a pool's statistics are read from. It outlives the branches."""

    branches: dict[Branch, None] = field(default_factory=dict)
    created: int = 0
    closed: int = 0
    timeouts: int = 0


class Branch:
    """Its methods run under LOCK and never block."""

    def __init__(self, pool: Pool[Any], home: Home, source: Source, settings: Settings) -> None:
        self.home = home
        self.name, self.key = pool.name, pool.key
        self.tally = pool._tally
        self.settings = pool._settings
        # Only a persistent pool is kept alive by its connections.
        self.pin = pool if pool._pinned else None
        self.pool = weakref.ref(pool, lambda _: home.later(self._lose_pool))
        self.asleep = False
        self.closing = False
        self.due = 0.0
        self.used = True
        self._empty_since = UNLIMITED
        self.lane = Lane(self, source, settings)  # the one that leases draw on
        self.lanes = {self.lane: None}

    def is_busy(self) -> bool:
        return any(lane.is_busy() for lane in self.lanes)

    def is_full(self) -> bool:
        """Whether it has its `min_size` connections."""
        return all(
            sum(slot.state not in (OPENING, CLOSING) for slot in lane.slots) >= lane.settings.min_size
            for lane in self.lanes
            if not lane.paused and not lane.closed
        )

    def reach(self, timeout: float) -> None:
        """Find the servers, if there are any to find. Unlike the rest, this may block."""

    def tend(self, now: float) -> None:
        budget.tend(now)
        self.due = UNLIMITED
        for lane in list(self.lanes):
            if lane.closed and not lane.slots and lane is not self.lane:
                del self.lanes[lane]
                continue
            self.due = min(self.due, upkeep.retire_idle(lane, now))
            lane.supply(now)
            if len(lane.slots) < lane.settings.min_size:
                self.due = now
        connected = any(lane.slots for lane in self.lanes if not lane.source.permits)
        if connected or self.used or self.is_busy() or (self.settings.min_size and self.pool() is not None):
            self._empty_since = now
        if not connected:
            self.due = now
            if now - self._empty_since >= SLEEP_AFTER:
                self.evict()
        self.used = False

    def resize(self, settings: Settings) -> None:
        self.settings = settings
        self.lane.resize(settings)

    def evict(self) -> None:
        """Put the key to sleep here. Its next use makes a new branch."""
        if not self.closing:
            self.asleep = True
            self._detach()
            self.close()

    def _lose_pool(self) -> None:
        with LOCK:
            self.close()

    def close(self) -> None:
        """Refuse new work, and close each connection as it comes free."""
        self.home.watch(self)
        self.closing = True
        awake.pop(self, None)
        self.lane.close()

    def revoke(self, holder: Holder | None = None) -> None:
        """Close the connections that `holder`, or anybody, still has."""
        for lane in list(self.lanes):
            for slot in list(lane.slots):
                if slot.claim is not None and holder in (None, slot.claim.holder):
                    lane.revoke(slot.claim)

    def tick(self, now: float) -> bool:
        """Watched while closing."""
        return not self.try_finish()

    def is_drained(self) -> bool:
        return not any(lane.slots for lane in self.lanes)

    def try_finish(self) -> bool:
        if not self.is_drained():
            return False
        self._leave()
        return True

    def _detach(self) -> None:
        pool = self.pool()
        if pool is not None and pool._branches.get(self.home) is self:
            del pool._branches[self.home]

    def _leave(self) -> None:
        self._detach()
        self.pin = None
        self.pool = lambda: None  # type: ignore[assignment]
        self.tally.branches.pop(self, None)
        self.home.residents.pop(self, None)

    def forget(self) -> None:
        self.closing = True
        for lane in self.lanes:
            forking.forget_lane(lane)
        self._leave()


class AwakeKeys(OrderedDict[Branch, None]):
    """The persistent keys that have a branch, longest awake first, and `max_keys` over them."""

    limit: float = 20_000
    _all_busy_at = -UNLIMITED

    def make_room(self, error: type[PoolFull] = PoolFull) -> None:
        with LOCK:
            # Just after a search has found them all busy, look only at a few, so that refusing stays quick.
            thorough = monotonic() - self._all_busy_at > TICK
            for _ in range(len(self) if thorough else min(len(self), 16)):
                if len(self) < self.limit:
                    return
                branch = next(iter(self))
                if branch.is_busy():
                    self.move_to_end(branch)
                else:
                    branch.evict()
            if len(self) >= self.limit:
                if thorough:
                    self._all_busy_at = monotonic()
                current_holder().refusals += 1
                raise error(f"{len(self)} keys are in use at this moment, and max_keys is {self.limit}")


awake = AwakeKeys()


def settle(branch: Branch, pool: Pool[Any]) -> None:
    """Enter a new branch in the records. The caller holds LOCK."""
    home = branch.home
    home.residents[branch] = pool._tally.branches[branch] = None
    pool._branches[home] = branch
    if pool._persistent:
        awake[branch] = None
    home.rouse()
    if branch.settings.min_size:
        branch.lane.supply(monotonic())
