"""`greenpool.report()`."""

from typing import IO, Any

from greenpool import diagnosis
from greenpool.native import LOCK
from greenpool.pool import Pool, pools

_COUNTS = ("open", "idle", "in_use", "waiting", "timeouts")


def _row(pool: Pool[Any]) -> list[str]:
    with LOCK:
        stats = pool.stats()
        lanes = [lane for branch in pool._tally.branches for lane in branch.lanes]
        notes = [diagnosis.longest_hold(lanes)]
    # Only its class: an error's text may quote the arguments of a connect.
    failures = {type(diagnosis.last_failure(lane)).__name__ for lane in lanes if lane.last_failure}
    notes += [f"The last connect raised {name}." for name in sorted(failures)]
    return [pool.name, *(str(getattr(stats, count)) for count in _COUNTS), " ".join(filter(None, notes))]


def report(file: IO[str] | None = None) -> None:
    """Print a table of every open pool: its counts, its longest holder and its last connect failure."""
    with LOCK:
        every = list(pools.values())
    rows = [["pool", *_COUNTS, ""], *sorted(map(_row, every))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *counts, notes in rows:
        cells = [name.ljust(widths[0]), *map(str.rjust, counts, widths[1:]), notes]
        print("  ".join(cells).rstrip(), file=file)
