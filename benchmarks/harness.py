"""Measures contenders in turn, and reports a table of greenpool beside its peer."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

RESULTS = Path(__file__).resolve().parent.parent / ".cache" / "benchmarks"
QUICK = "--quick" in sys.argv  # only to see that a benchmark runs; its figures mean nothing


def progress(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)


def in_turn(contenders: Mapping[str, Callable[[], float | Mapping[str, float]]], rounds: int = 5) -> dict:
    """Each contender's median. They take turns, in alternating order, so that drift favours nobody."""
    samples = {name: [] for name in contenders}
    for number in range(1 if QUICK else rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            samples[name].append(contenders[name]())
    return {name: _median(values) for name, values in samples.items()}


def _median(values: list):
    if isinstance(values[0], Mapping):
        return {figure: statistics.median(each[figure] for each in values) for figure in values[0]}
    return statistics.median(values)


def cpu_for_each(work: Callable[[], object], times: int, greenlets: int = 1) -> float:
    """Microseconds of this process's CPU for one call, with `times` calls shared out among `greenlets`."""
    import gevent  # not every benchmark runs on it

    each = max(times // greenlets, 1)

    def loop() -> None:
        for _ in range(each):
            work()

    work()
    started = time.process_time()
    gevent.joinall([gevent.spawn(loop) for _ in range(greenlets)], raise_error=True)
    return (time.process_time() - started) / (each * greenlets) * 1e6


def percentile(values: list[float], fraction: float) -> float:
    return sorted(values)[min(int(len(values) * fraction), len(values) - 1)]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Table:
    """Use it in a `with` block. The ratio is above 1 where greenpool is better."""

    def __init__(self, name: str, title: str) -> None:
        self.name, self.title, self.rows = name, title, []

    def add(self, work: str, unit: str, ours: float, theirs: float | None = None, peer: str = "PyMongo") -> None:
        """A unit that ends in "/s" is a rate, of which more is better. Of anything else, less is."""
        ratio = None
        if theirs is not None and ours > 0 and theirs > 0:
            ratio = ours / theirs if unit.endswith("/s") else theirs / ours
        self.rows.append({"work": work, "unit": unit, "ours": ours, "peer": peer, "theirs": theirs, "ratio": ratio})
        progress(self._line(self.rows[-1]))

    @staticmethod
    def _line(row: dict) -> str:
        theirs = "" if row["theirs"] is None else f"{row['peer']}: {_figure(row['theirs'])} {row['unit']}"
        ratio = "" if row["ratio"] is None else f"{row['ratio']:,.{0 if row['ratio'] >= 100 else 2}f}x"
        return f"| {row['work']} | {_figure(row['ours'])} {row['unit']} | {theirs} | {ratio} |"

    def __enter__(self) -> "Table":
        progress(self.title)
        return self

    def __exit__(self, kind, error, traceback) -> None:
        if kind is not None:
            return
        markdown = "\n".join(["| Work | greenpool | Peer | Ratio |", "|---|---|---|---|", *map(self._line, self.rows)])
        print(f"\n{self.title}\n\n{markdown}\n", flush=True)
        if not QUICK:
            RESULTS.mkdir(parents=True, exist_ok=True)
            record = {"title": self.title, "rows": self.rows, "markdown": markdown}
            (RESULTS / f"{self.name}.json").write_text(json.dumps(record, indent=1))
