"""Watches a plain loop that has not been edited: `hooks` tells `step_finder` what the script does."""
