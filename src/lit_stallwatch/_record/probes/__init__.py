"""The ways of measuring."""
