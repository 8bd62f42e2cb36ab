"""A new adapter. Such a file goes in `_adapters/`, and its class in `_HOMES` in `lit_stallwatch/__init__.py`.

`Adapter` gives it the options, `report()` and copying. `_record/plain_loop.py` cuts a loop with no hooks into steps.
"""

import torch

from lit_stallwatch._adapters.adapter import Adapter
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.schedule import LoopPlan


class EngineWatch(Adapter):
    def on_start(self, steps):
        self._session.safely(self._session.start, "stallwatch", torch.device("cpu"), every=50)
        self._loop = self._driver.begin_epoch("train", lambda done: LoopPlan(end=done + steps))

    def on_fetch(self):
        self._driver.step(self._loop)

    def on_batch(self):
        self._driver.switch(Part.FORWARD)

    def on_end(self):
        self._session.stop()
