"""Exports every pool through OpenTelemetry, under its `db.client.connection.*` names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from opentelemetry.metrics import CallbackOptions, Meter, MeterProvider, Observation, get_meter

from greenpool import Event, add_listener, remove_listener
from greenpool.metrics.series import BUCKETS, MAX_NAMES, Series
from greenpool.runtime import records

PREFIX = "db.client.connection."
POOL, STATE = PREFIX + "pool.name", PREFIX + "state"
REASON = "greenpool.close.reason"

# Each instrument's unit and description, and the sums that it reports, with their own attributes.
_OBSERVED: dict[str, tuple[str, str, dict[str, dict[str, str]]]] = {
    "count": ("{connection}", "Open connections.", {"idle": {STATE: "idle"}, "used": {STATE: "used"}}),
    "limit": ("{connection}", "The sum of max_size over pools that are awake and have one.", {"max_size": {}}),
    "idle.min": ("{connection}", "The sum of min_size over pools that are awake.", {"min_size": {}}),
    "pending_requests": ("{request}", "Callers that wait for a connection.", {"waiting": {}}),
}
_TIMED = {
    "checkout": ("wait_time", "Time to get a connection."),
    "release": ("use_time", "Time for which a connection was held."),
    "connect": ("create_time", "Time to open a connection."),
}


class _Made(dict[MeterProvider | None, "_Instruments"]):
    """A provider keeps an instrument and its first callback for good, so they are made once and switched on and off."""


def install(meter_provider: MeterProvider | None = None, *, max_names: int | str | None = MAX_NAMES) -> None:
    """Export every pool, present and future, to `meter_provider` or the global one. Harmless a second time.

    The first `max_names` names, without their suffixes, are attributes; later ones are summed under "other".
    """
    series, made = Series(max_names), records(_Made)
    if meter_provider not in made:
        made[meter_provider] = _Instruments(get_meter("greenpool", meter_provider=meter_provider))
    instruments = made[meter_provider]
    instruments.series = instruments.series or series
    add_listener(instruments.record)


def uninstall(meter_provider: MeterProvider | None = None) -> None:
    """Stop exporting. Harmless if `install` was not called."""
    instruments = records(_Made).get(meter_provider)
    if instruments is not None:
        remove_listener(instruments.record)
        instruments.series = None


class _Instruments:
    def __init__(self, meter: Meter) -> None:
        self.series: Series | None = None
        for name, (unit, description, sums) in _OBSERVED.items():
            meter.create_observable_up_down_counter(PREFIX + name, [partial(self._observe, sums)], unit, description)
        self._histograms = {
            kind: meter.create_histogram(PREFIX + name, "s", description, explicit_bucket_boundaries_advisory=BUCKETS)
            for kind, (name, description) in _TIMED.items()
        }
        self._timeouts = meter.create_counter(PREFIX + "timeouts", "{timeout}", "Waits that ended in PoolTimeout.")
        self._closed = meter.create_counter("greenpool.connection.closed", "{connection}", "Connections closed.")

    def record(self, event: Event) -> None:
        series = self.series
        if series is None:
            return
        attributes = {POOL: series.label(event.name)}
        if event.kind == "close":
            self._closed.add(1, attributes | {REASON: str(event.reason)})
        elif event.kind == "timeout":
            self._timeouts.add(1, attributes)
        else:
            self._histograms[event.kind].record(event.seconds, attributes)

    def _observe(self, sums: Mapping[str, dict[str, str]], _: CallbackOptions) -> Iterator[Observation]:
        series = self.series
        for label, total in series.read().items() if series else ():
            for name, attributes in sums.items():
                yield Observation(total[name], {POOL: label} | attributes)
