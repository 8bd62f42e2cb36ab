"""Keeping more batches ready, where the wait comes in bursts."""

import math

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.loader.setting import DataWait, LoaderAdvice, LoaderSetting


class PrefetchFactor(LoaderSetting):
    name = "prefetch_factor"
    advice = Advice(
        "more batches kept ready", "Keep more batches ready, with {}, or find what makes some batches slow.", "nothing"
    )
    default = "None"
    needs_workers = True

    def advise(self, wait: DataWait) -> LoaderAdvice | None:
        fetches, workers = wait.fetches, wait.loader.workers
        if not (workers and fetches.come_in_bursts(workers)):
            return None
        depth = math.ceil(fetches.burst_ms / fetches.burst_share / wait.ready_ms / workers) + 2
        fix = self.advice.fix.format(f"{self.name_in(wait.entry.framework)}={depth}")
        return LoaderAdvice(fix, "nothing", {self.name: depth})
