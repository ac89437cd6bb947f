"""Exports every pool through `prometheus_client`."""

from __future__ import annotations

import os
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, Metric

from greenpool import Event, add_listener, remove_listener
from greenpool.metrics.series import BUCKETS, MAX_NAMES, Series
from greenpool.runtime import HubContext, current_hub, monotonic, records

REFRESH = 1.0


class _Installed(dict[CollectorRegistry, "_Collector"]):
    pass


def install(registry: CollectorRegistry = REGISTRY, *, max_names: int | str | None = MAX_NAMES) -> None:
    """Export every pool, present and future. Harmless a second time.

    The first `max_names` names, without their suffixes, are labels; later ones are summed under "other".
    """
    if registry not in (installed := records(_Installed)):
        collector = _Collector(Series(max_names))
        registry.register(collector)
        installed[registry] = collector
        add_listener(collector.record)


def uninstall(registry: CollectorRegistry = REGISTRY) -> None:
    """Stop exporting. Harmless if `install` was not called."""
    collector = records(_Installed).pop(registry, None)
    if collector is not None:
        remove_listener(collector.record)
        registry.unregister(collector)


def _gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(name, description, ("pool", *labels), "greenpool", registry=None, multiprocess_mode="livesum")


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(name, description, ("pool", *labels), "greenpool", registry=None)


def _histogram(name: str, description: str) -> Histogram:
    return Histogram(name, description, ("pool",), "greenpool", registry=None, buckets=BUCKETS)


class _Collector:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._connections = _gauge("connections", "Open connections.", "state")
        self._waiting = _gauge("waiting", "Callers that wait for a connection.")
        self._max_size = _gauge("max_size", "The sum of max_size over pools that are awake and have one.")
        self._closed = _counter("closed", "Connections closed.", "reason")
        self._timeouts = _counter("timeouts", "Waits that ended in PoolTimeout.")
        self._histograms = {
            "checkout": _histogram("wait_seconds", "Time to get a connection."),
            "release": _histogram("use_seconds", "Time for which one was held."),
            "connect": _histogram("connect_seconds", "Time to open one."),
        }
        gauges = (self._connections, self._waiting, self._max_size)
        self._metrics = (*gauges, self._closed, self._timeouts, *self._histograms.values())
        self._children: dict[tuple[str, str], Histogram] = {}  # `labels()` costs more than `observe()`
        self._refresher = _Refresher(self) if "PROMETHEUS_MULTIPROC_DIR" in os.environ else None

    def record(self, event: Event) -> None:
        label, kind = self._series.label(event.name), event.kind
        if kind == "close":
            self._closed.labels(label, event.reason).inc()
        elif kind == "timeout":
            self._timeouts.labels(label).inc()
        else:
            child = self._children.get((kind, label))
            if child is None:
                child = self._children[kind, label] = self._histograms[kind].labels(label)
            child.observe(event.seconds)
        if self._refresher is not None:
            self._refresher.stir()

    def refresh(self) -> bool:
        """Set the gauges. Returns whether any pool is in use."""
        busy = False
        for label, total in self._series.read().items():
            self._connections.labels(label, "idle").set(total["idle"])
            self._connections.labels(label, "used").set(total["used"])
            self._waiting.labels(label).set(total["waiting"])
            self._max_size.labels(label).set(total["max_size"])
            self._timeouts.labels(label)  # a series that starts at 1 hides its first timeout from rate()
            busy = busy or bool(total["used"] or total["waiting"])
        return busy

    def describe(self) -> Iterator[Metric]:
        for metric in self._metrics:
            yield from metric.describe()

    def collect(self) -> Iterator[Metric]:
        self.refresh()
        for metric in self._metrics:
            yield from metric.collect()


class _Refresher:
    """In multiprocess mode a scrape reads files and asks no worker, so each writes its gauges while it is in use."""

    def __init__(self, collector: _Collector) -> None:
        self._collector = collector
        self._hub: HubContext | None = None
        self._due = 0.0
        self._stirred = False

    def stir(self) -> None:
        self._stirred = True
        if self._hub is None or self._hub.left:
            hub = self._hub = current_hub()
            hub.watch(self)

    def tick(self, now: float) -> bool:
        hub = self._hub
        if hub is None or not self._stirred:
            self._hub = None
            return False
        # With no pool left the housekeeper is about to stop, and the last values cannot wait.
        if now >= self._due or not hub.maintained:
            self._due, self._stirred = now + REFRESH, False
            hub.spawn(self._refresh)
        return True

    def _refresh(self) -> None:
        started = monotonic()
        if self._collector.refresh():
            self.stir()
        # With very many keys, reading them all must stay a small part of the worker's time.
        self._due = max(self._due, started + 50 * (monotonic() - started))
