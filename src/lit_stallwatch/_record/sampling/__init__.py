"""Samples Python stacks. A loader's worker imports this package, so it stays light."""
