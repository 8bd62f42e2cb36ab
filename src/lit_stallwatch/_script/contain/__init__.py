"""Keeps a run that will be cut short from changing the user's files, and from publishing anything.

`cut_run` starts such a run and ends it, and `start` sets the guards up in each of its processes.
"""
