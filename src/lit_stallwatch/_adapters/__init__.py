"""Adapters that forward a framework's hooks to a session."""
