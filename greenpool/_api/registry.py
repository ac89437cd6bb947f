"""The one record of a process's pools, and of the limits and listeners that they share."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary, ref

from greenpool._api.keys import Tokens
from greenpool._core.local import Commons, PoolCore
from greenpool._core.slots import Counters
from greenpool._runtime.forks import after_fork, check_fork
from greenpool._runtime.native import LOCK

T = TypeVar("T")


class Spelling:
    """What a call came to, for as long as its surroundings stay the same."""

    def __init__(self, core: PoolCore, surroundings: Callable[[], object] | None) -> None:
        self._core, self._surroundings = ref(core), surroundings
        self._seen = surroundings and surroundings()

    def recall(self) -> object:
        """The pool, or None."""
        core = self._core()
        if core is None or core.closed or (self._surroundings and self._surroundings() != self._seen):
            return None
        return core.handle()


class Registry:
    def __init__(self) -> None:
        self.commons = Commons()
        self.tokens = Tokens()
        self.by_key: WeakValueDictionary[str, PoolCore] = WeakValueDictionary()
        # Calls as they were written, so that a repeated one skips parsing and hashing.
        self.by_spelling: WeakValueDictionary[object, Spelling] = WeakValueDictionary()
        # A key with a listener or callable never seen before may never be asked for again. Only the latest few
        # are kept for their connections' sake; the rest end with their last reference.
        self.on_trial: deque[object] = deque(maxlen=8)
        self._records: dict[type, object] = {}

    def records(self, kind: type[T]) -> T:
        """The process's one `kind()`, for what a driver or exporter must know across pools. A forked child keeps it."""
        found = self._records.get(kind)
        return self._records.setdefault(kind, kind()) if found is None else found  # type: ignore[return-value]

    def cores(self) -> list[PoolCore]:
        """Those of the open pools."""
        check_fork()
        with LOCK:
            return list(self.by_key.values())

    def remember(self, call: object, core: PoolCore, surroundings: Callable[[], object] | None) -> None:
        self.by_spelling[call] = core.spellings[call] = Spelling(core, surroundings)

    def remove(self, core: PoolCore) -> None:
        """The caller holds LOCK."""
        core.closed = True
        if self.by_key.get(core.key) is core:
            del self.by_key[core.key]

    def forget(self) -> None:
        """A forked child keeps the keys, and counts from zero."""
        self.commons.awake.clear()
        self.commons.limit.forget()
        for core in list(self.by_key.values()):
            core.counters = Counters()


registry = Registry()
after_fork(registry.forget)
