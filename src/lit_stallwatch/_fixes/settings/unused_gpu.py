"""Using a GPU that stands idle beside the job."""

from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Offer
from lit_stallwatch._fixes.settings.setting import Kind, Line, Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.steps import COMPUTE
from lit_stallwatch._words import duration

_LAUNCH_US = 5.0  # the least that launching an operator on a GPU takes
_MIN_COMPUTING_MS = 10.0  # a step that computes for less would be bound by its launches on a GPU


class UnusedGpu(Setting):
    name = "unused_gpu"
    kind = Kind.MISTAKE
    advice = Advice(
        "the GPU",
        'Move the model and each batch to the GPU: accelerator="gpu" for a Trainer, or .to("cuda") in your own loop.',
        "numerics",
    )

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, loop = evidence.compute, evidence.times
        if compute.on_gpu or not compute.settings or compute.calls.training is None:
            return None
        gpu = loop.entry.device if loop.entry.device_clock else compute.settings.idle_gpu
        if not gpu or (computing_ms := min(compute.total_ms, loop.step_ms)) <= _MIN_COMPUTING_MS:
            return None
        launching_ms = compute.per_step_ms(_LAUNCH_US * len(compute.operators))
        saved_ms = max(float(loop.mean(loop.base)[list(COMPUTE)].sum()) - launching_ms, 0)
        why = f"The model's operators take {duration(computing_ms)} a step on the CPU, and this machine has an {gpu}."
        return Offer(why, saved_ms, "bound", "The job runs on the CPU, beside a GPU")

    def lines(self, setup: Setup) -> Iterator[Line]:
        return map(Line, setup.sources.trainer_calls(setup.framework) if setup.framework else ())
