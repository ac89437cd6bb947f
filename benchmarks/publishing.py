"""Puts the latest results into docs/benchmarks.md, each between its markers, and draws their ratios."""

import json
import re

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.harness import RESULTS

DOCS = RESULTS.parent.parent / "docs"


def draw(name: str, title: str, rows: list[dict]) -> None:
    figure = Figure(figsize=(10, 0.9 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row["ratio"] for row in rows]
    colours = ["#2e8b57" if ratio >= 1 else "#c0603a" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:,.{0 if ratio >= 100 else 2}f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["work"].replace("`", "") for row in rows], fontsize=8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 1.6, max(*ratios, 2) * 2), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(f"{title}: greenpool beside its peer; right of the line is better", fontsize=10)
    (DOCS / "plots").mkdir(exist_ok=True)
    figure.savefig(DOCS / "plots" / f"{name}.png", dpi=90)


def publish() -> None:
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for path in RESULTS.glob("*.json"):
        name, record = path.stem, json.loads(path.read_text())
        section = record["markdown"]
        if compared := [row for row in record["rows"] if row["ratio"]]:
            draw(name, record["title"], compared)
            section += f"\n\n![The table's ratios as bars](plots/{name}.png)"
        found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if found is None:
            raise LookupError(f"{page.name} has no place for the table {name!r}")
        text = f"{text[: found.start(1)]}\n{section}\n\n{text[found.end(1) :]}"
    page.write_text(text)


if __name__ == "__main__":
    publish()
