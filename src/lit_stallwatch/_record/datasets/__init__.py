"""Finds the state of a dataset that a loader's workers would copy, share or lose."""
