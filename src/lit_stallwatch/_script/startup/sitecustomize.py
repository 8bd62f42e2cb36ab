"""Python imports this as it starts, in each process of a script that `stallwatch run` or `tune` has started.

It may be another Python than ours, so it needs nothing but the standard library.
"""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [path for path in sys.path if path != here]
    request = json.loads(os.environ.get("STALLWATCH_RUN", "{}"))
    try:
        ours = sys.modules.pop(__name__)
        if find_spec(__name__):  # the user's or the system's own, which this one has hidden
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)
        if request.get("python") == sys.prefix:
            import_module("lit_stallwatch._script.install").install(request)


_start()
