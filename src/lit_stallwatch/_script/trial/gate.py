"""Holds a timed trial back before its training, until the runs that have started beside it are done or wait too."""

import time
from typing import Any

from lit_stallwatch._script.request import Request
from lit_stallwatch._script.steps.module_calls import ModuleCalls
from lit_stallwatch._script.trial import record
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import Original, lasting

_POLL_S = 0.02


class _Gate:
    """It stands before the first batch or the first call of a model, as cuDNN and compilers time kernels in that."""

    def __init__(self) -> None:
        self._calls = ModuleCalls(lambda _: self._wait())
        self._is_open = False

    def start(self, request: Request) -> None:
        self._request = request
        self._calls.watch_all()
        lasting.around(*loader_internals.NEW_ITERATOR, self._make_iterator)

    def open(self) -> None:
        """Once the training is under way, it is too late to wait."""
        self._is_open = True
        self._calls.stop()

    def _make_iterator(self, make: Original, loader: Any) -> Any:
        self._wait()
        return make(loader)

    def _wait(self) -> None:
        if self._is_open:
            return
        self.open()
        self._request.mark(record.WAITING)
        while not self._request.is_marked(record.LET_GO):
            time.sleep(_POLL_S)


gate = _Gate()
