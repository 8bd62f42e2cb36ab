"""What runs inside the training process: the session, its step driver, and the probes."""
