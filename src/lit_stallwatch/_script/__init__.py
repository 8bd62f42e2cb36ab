"""Runs a script that has not been edited, and puts StallWatch into each of its processes."""
