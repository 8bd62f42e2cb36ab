"""Tells the user what has been found, while the job runs."""
