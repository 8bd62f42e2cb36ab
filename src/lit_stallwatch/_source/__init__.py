"""Reads the user's source with LibCST, and works out edits to it. It is imported only once there is a sync."""
