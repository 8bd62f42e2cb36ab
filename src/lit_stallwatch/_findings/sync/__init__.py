"""Syncs, blocking copies and allocator calls."""
