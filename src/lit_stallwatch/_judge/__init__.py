"""Runs two forms of a job, and says which is faster and whether they train the same."""
