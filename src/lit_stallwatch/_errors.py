class StallWatchError(ValueError):
    """An input that can't be used. The message names the input, the problem and the way out."""
