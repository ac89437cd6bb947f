"""`max_keys`: the limit on how many persistent keys have connections, sockets or greenlets at once."""

from collections import OrderedDict
from typing import Protocol

from greenpool._runtime.hub import TICK
from greenpool._runtime.native import LOCK, monotonic
from greenpool._runtime.state import current_state
from greenpool.errors import PoolFull
from greenpool.settings import UNLIMITED


class Key(Protocol):
    def is_busy(self) -> bool: ...

    def evict(self) -> None: ...


class AwakeKeys(OrderedDict[Key, None]):
    """Longest awake first."""

    limit: float = 20_000
    _all_busy_at = -UNLIMITED

    def make_room(self, error: type[PoolFull] = PoolFull) -> None:
        with LOCK:
            # Just after a search has found them all busy, look only at a few, so that refusing stays quick.
            thorough = monotonic() - self._all_busy_at > TICK
            for _ in range(len(self) if thorough else min(len(self), 16)):
                if len(self) < self.limit:
                    return
                key = next(iter(self))
                if key.is_busy():
                    self.move_to_end(key)
                else:
                    key.evict()
            if len(self) >= self.limit:
                if thorough:
                    self._all_busy_at = monotonic()
                current_state().refusals += 1
                raise error(f"{len(self)} keys are in use at this moment, and max_keys is {self.limit}")
