"""The user's code as syntax trees, questions about it, and edits to it. It knows no fix."""
