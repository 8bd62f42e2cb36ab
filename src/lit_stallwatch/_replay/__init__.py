"""A trace as a dependency graph, simulated as it is and with a fix applied."""
