"""Python's warning filters, which all threads share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lit_stallwatch._torch.versions import filters_in_force

# Its pattern matches any message, and makes it equal to no filter of the job's.
_IGNORE_ALL = ("ignore", re.compile("(?#StallWatch)"), Warning, None, 0)


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Changes the list of filters in place.

    `catch_warnings` swaps the list for a copy. If another thread does so too and is the last to swap back, it brings
    back our copy, and the job's warnings are hidden for good.
    """
    filters = getattr(*filters_in_force())
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        now_in_force = getattr(*filters_in_force())  # another thread may have made a copy meanwhile
        for each in [filters] if now_in_force is filters else [filters, now_in_force]:
            with suppress(ValueError):
                each.remove(_IGNORE_ALL)
