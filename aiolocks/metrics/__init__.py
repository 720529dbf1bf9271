"""Listeners that turn events into metrics: `prometheus` and `opentelemetry`."""
