"""Profiler JSON to records and back: the only place that knows its keys and event names."""
