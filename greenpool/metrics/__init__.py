"""Exports the pools' statistics and events: `prometheus` and `opentelemetry`."""
