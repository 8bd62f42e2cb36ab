"""The kinds of finding."""
