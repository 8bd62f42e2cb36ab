"""Writes to the training log."""

import logging
import sys
from contextlib import nullcontext

logger = logging.getLogger("lit_stallwatch")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(level: int, text: str) -> None:
    """Shows even where the script has set up no logging, and doesn't tear a progress bar."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # With no bar showing, tqdm would make a lock, which fixes multiprocessing's start method.
    with tqdm.external_write_mode(file=sys.stderr) if tqdm and getattr(tqdm, "_instances", None) else nullcontext():
        if logger.hasHandlers():
            logger.log(level, "%s", text)
        elif logger.isEnabledFor(level):
            print(text, file=sys.stderr, flush=True)
