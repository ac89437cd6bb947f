"""`greenpool.report()`."""

from typing import IO

from greenpool._api.registry import registry
from greenpool._core import diagnosis
from greenpool._core.local import PoolCore
from greenpool._core.statistics import read_stats
from greenpool._runtime.native import LOCK

_COUNTS = ("open", "idle", "in_use", "waiting", "timeouts")


def _row(core: PoolCore) -> list[str]:
    with LOCK:
        stats, queues = read_stats(core), core.queues()
        notes = [diagnosis.longest_hold(queues)]
    # Only its class: an error's text may quote the arguments of a connect.
    failures = {type(queue.last_failure).__name__ for queue in queues if queue.last_failure}
    notes += [f"The last connect raised {name}." for name in sorted(failures)]
    return [core.name, *(str(getattr(stats, count)) for count in _COUNTS), " ".join(filter(None, notes))]


def report(file: IO[str] | None = None) -> None:
    """Print a table of every open pool: its counts, its longest holder and its last connect failure."""
    rows = [["pool", *_COUNTS, ""], *sorted(map(_row, registry.cores()))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *counts, notes in rows:
        cells = [name.ljust(widths[0]), *map(str.rjust, counts, widths[1:]), notes]
        print("  ".join(cells).rstrip(), file=file)
