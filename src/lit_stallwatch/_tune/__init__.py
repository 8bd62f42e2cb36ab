"""Tries fixes on a script in short runs, and makes a patch of those that pay."""
