"""Finds the lines at which the host waits for the GPU, or would wait if there were one."""
