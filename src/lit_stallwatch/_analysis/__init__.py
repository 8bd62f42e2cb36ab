"""Records to a ranked report. Imports neither torch nor Lightning."""
