"""Groups pools into a bounded number of series."""

from collections import Counter, defaultdict

from greenpool.frameworks import pools
from greenpool.runtime import thread
from greenpool.settings import UNLIMITED, count

MAX_NAMES = 100
OTHER = "other"
# A free connection is had in microseconds, and one can be held for minutes.
BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 30.0, 120.0)


class Series:
    """Pools that differ only in what a name leaves out, or in their suffix, share a label."""

    def __init__(self, max_names: int | str | None) -> None:
        self._limit = count("max_names", max_names)
        self._labels: set[str] = set()
        self._lock = thread.RLock()

    def label(self, name: str) -> str:
        target = name.partition("#")[0]
        if target not in self._labels:
            with self._lock:
                if len(self._labels) >= self._limit:
                    target = OTHER
                self._labels.add(target)
        return target

    def read(self) -> dict[str, Counter[str]]:
        """The sums for each label. One whose pools have all closed reads 0, and does not keep its last value."""
        with self._lock:
            sums: dict[str, Counter[str]] = defaultdict(Counter, {label: Counter() for label in self._labels})
        for pool in pools():
            total = sums[self.label(pool.name)]
            if pool.asleep:
                continue
            stats, settings = pool.stats(), pool.settings
            total.update(
                idle=stats.idle,
                used=stats.open - stats.idle,
                waiting=stats.waiting,
                min_size=int(settings.min_size),
                max_size=0 if settings.max_size == UNLIMITED else int(settings.max_size),
            )
        return sums
