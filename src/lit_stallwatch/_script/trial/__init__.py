"""Runs inside a trial's processes."""
