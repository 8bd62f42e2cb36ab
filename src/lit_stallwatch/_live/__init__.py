"""Runs capture, analysis and reporting beside a live job."""
