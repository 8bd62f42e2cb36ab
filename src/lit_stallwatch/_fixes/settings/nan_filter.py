"""Turning off the Hugging Face Trainer's look at each loss, which keeps the host from running ahead of the GPU.

It mostly pays only once graphs have taken the launches out of the step, so `tune` tries it on the chance.
"""

import traceback

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Advised
from lit_stallwatch._fixes.settings.setting import Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

_ARGUMENT = "logging_nan_inf_filter"


class NanFilter(Setting):
    name = "nan_filter"
    label = f"{_ARGUMENT}=False"
    advice = Advice(
        "the Trainer checks each loss for NaN, only to keep it out of the logged mean",
        f"Turn the check off with {_ARGUMENT}=False. A NaN then shows in the logged loss.",
        "nothing",
        f'arguments = TrainingArguments("out", {_ARGUMENT}=False)',
    )
    caution = f"With {_ARGUMENT}=False, a loss that is NaN shows in the logged mean. The Trainer used to leave it out."
    trainer_arguments = {"transformers": (_ARGUMENT, False)}
    leaves_the_model_alone = True

    def may_help(self, setup: Setup) -> bool:
        return setup.framework == "transformers" and setup.on_gpu

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        """It is called from inside the Trainer's loop, whose arguments are read at each step."""
        given = (frame.f_locals.get("args") for frame, _ in traceback.walk_stack(None))
        undo.set_property(next(each for each in given if hasattr(each, _ARGUMENT)), _ARGUMENT, False)
