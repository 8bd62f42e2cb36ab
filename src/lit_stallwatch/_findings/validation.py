"""Evaluation takes much of the run."""

from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.spots import tally, total_ms
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.sampled_sites import sites_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._statistics import RUN_FLOOR_MS
from lit_stallwatch._words import counted, duration, percent

_MIN_SHARE_OF_RUN = 0.25  # a tenth of the data, with no backward pass, takes about a thirtieth
_LESS_OFTEN: dict[str | None, str] = {
    "lightning": " (check_val_every_n_epoch, val_check_interval, limit_val_batches)",
    "transformers": " (eval_steps)",
}


def find(evidence: Evidence) -> Iterator[Finding]:
    loop, sampled = evidence.times, evidence.sampled
    beside = [each for each in evidence.journal.loops if each.stage == loop.entry.stage] if evidence.journal else []
    if loop.entry.name != "validate" or not any(each.name == "train" for each in beside):
        return
    share = evidence.run_share_per_ms / evidence.loop_share_per_ms
    if share < _MIN_SHARE_OF_RUN or loop.wall_ms < RUN_FLOOR_MS:
        return
    advice = Advice(
        "it evaluates", "Do less here for each batch, such as a narrower beam or fewer samples.", "training"
    )
    whole_ms = total_ms(sampled.samples)
    yield Finding(
        kind="validation",
        title=f"Validation takes {percent(share)} of the run",
        sites=sites_of(tally(sampled.samples, whole_ms / loop.step_ms), lambda _: advice, loop.step_ms),
        message=f"Its {counted(loop.steps, 'step')} took {duration(loop.step_ms)} each.",
        fix=f"Validate less often or on fewer batches{_LESS_OFTEN.get(loop.entry.framework, '')}, or do less for each "
        "batch, such as decoding with a narrower beam.",
        changes="training",
    )


RULE = Rule(("validation",), find, ranks_as=_MIN_SHARE_OF_RUN)
