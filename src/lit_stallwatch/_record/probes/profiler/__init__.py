"""Runs `torch.profiler` for a window of a few steps."""
