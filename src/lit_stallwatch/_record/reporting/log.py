"""Writes to the training log."""

import logging
import sys
from contextlib import nullcontext

logger = logging.getLogger("lit_stallwatch")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(level: int, text: str) -> None:
    """Logs a message without breaking a progress bar. It is shown even if the script has set up no logging."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # With no bar showing, tqdm is left alone: it would make a lock, which locks in multiprocessing's start method.
    with tqdm.external_write_mode(file=sys.stderr) if tqdm and getattr(tqdm, "_instances", None) else nullcontext():
        if logger.hasHandlers():
            logger.log(level, "%s", text)
        elif logger.isEnabledFor(level):
            print(text, file=sys.stderr, flush=True)
