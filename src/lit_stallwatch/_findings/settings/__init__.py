"""Switches: mistakes that are left on, and opportunities that are not taken."""
