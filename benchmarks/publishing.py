"""Puts the latest results into docs/benchmarks.md, each between its markers, and draws their ratios."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.harness import RESULTS

DOCS = RESULTS.parent.parent / "docs"
PAGE = DOCS / "benchmarks.md"

_CELERY = "gevent, concurrency 200, results in Redis"
_BLOCKING = "redis-py's blocking pool"
# The summary's label for the work, the table and row that it comes from, a piece of that row's peer, and its label.
HEADLINES = [
    (
        "MongoDB `find_one`, 100 greenlets: CPU",
        "client",
        "`find_one`, 100 greenlets: client CPU for each",
        "",
        "PyMongo",
    ),
    ("MongoDB `find_one`, alone: CPU", "client", "`find_one`, alone: client CPU for each", "", "PyMongo"),
    ("MongoDB `insert_one`: CPU", "client", "`insert_one`, 100 greenlets: client CPU for each", "", "PyMongo"),
    (
        "gunicorn, three MongoDB calls: requests/s",
        "wsgi",
        "A read, an update and an insert, 50 connections",
        "",
        "PyMongo",
    ),
    ("Redis `GET`, 200 greenlets: CPU", "redis_commands", "`GET`, 200 greenlets, client CPU", "", _BLOCKING),
    (
        "Redis `GET`, 200 greenlets: CPU",
        "redis_hiredis",
        "`GET`, 200 greenlets, client CPU",
        "",
        "the same, both with hiredis",
    ),
    ("Redis `GET`, alone: CPU", "redis_commands", "`GET`, 1 greenlet, client CPU", "", _BLOCKING),
    ("Celery gevent task: CPU", "celery_tasks", _CELERY, "defaults", "Celery's defaults"),
    ("Celery gevent task: CPU", "celery_tasks", _CELERY, "thread_safe", "Celery tuned to one backend"),
    ("Django `SELECT 1`: CPU", "frameworks", "Django: `SELECT 1`, client CPU", "", "Django's own pool"),
    ("SQLAlchemy `SELECT 1`: CPU", "frameworks", "SQLAlchemy: `SELECT 1`, client CPU", "", "`QueuePool`"),
]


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


def write(page: Path, name: str, section: str) -> None:
    text = page.read_text()
    found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
    if found is None:
        raise LookupError(f"{page.name} has no place for the table {name!r}")
    page.write_text(f"{text[: found.start(1)]}\n{section}\n\n{text[found.end(1) :]}")


def with_plot(name: str, title: str, rows: list[dict], markdown: str) -> str:
    if compared := [row for row in rows if row["ratio"]]:
        draw(name, title, compared)
        markdown += f"\n\n![The table's ratios as bars](plots/{name}.png)"
    return markdown


def summarise(records: dict[str, dict]) -> None:
    rows = []
    for label, name, work, peer, peers_label in HEADLINES:
        (row,) = (each for each in records[name]["rows"] if each["work"] == work and peer in each["peer"])
        rows.append({"work": f"{label}, beside {peers_label}", "ratio": row["ratio"], "cells": (label, peers_label)})
    lines = [f"| {' | '.join(row['cells'])} | {row['ratio']:.1f}x |" for row in rows]
    markdown = "\n".join(["| Work | Beside | Ratio |", "|---|---|---|", *lines])
    write(PAGE, "summary", with_plot("summary", "Summary", rows, markdown))
    write(DOCS.parent / "README.md", "summary", markdown)


def publish() -> None:
    records = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    for name, record in records.items():
        write(PAGE, name, with_plot(name, record["title"], record["rows"], record["markdown"]))
    if {name for _, name, *_ in HEADLINES} <= records.keys():
        summarise(records)


if __name__ == "__main__":
    publish()
