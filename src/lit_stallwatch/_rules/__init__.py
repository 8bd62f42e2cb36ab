"""Pure functions from records to findings, with their advice."""
