"""A callback, a hook or a logger that holds the loop up."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.sampled import Sampled
from lit_stallwatch._evidence.spots import tally, total_ms
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import large_enough
from lit_stallwatch._fixes.sampled_sites import sites_of
from lit_stallwatch._model.report import Effect, Finding, Site
from lit_stallwatch._model.steps import NAMED_FLOOR_MS, Array, Part
from lit_stallwatch._statistics import EVENT_FLOOR_MS, without_one_off
from lit_stallwatch._words import counted, duration

_LOG_INTERVAL: dict[str | None, str] = {"lightning": " (log_every_n_steps)", "transformers": " (logging_steps)"}


def find_callbacks(evidence: Evidence) -> Iterator[Finding]:
    for cost, in_steps, in_gaps in evidence.times.named:
        if cost.part == Part.CALLBACKS or cost.name.endswith("on_before_batch_transfer"):
            yield from _if_slow(evidence, cost.name, cost.part, in_steps, in_gaps)


def find_loggers(evidence: Evidence) -> Iterator[Finding]:
    unnamed = evidence.times.base[:, Part.LOGGING]
    for cost, in_steps, in_gaps in evidence.times.named:
        if cost.part == Part.LOGGING:
            unnamed = np.maximum(unnamed - in_steps, 0)
            yield from _if_slow(evidence, cost.name, cost.part, in_steps, in_gaps)
    yield from _if_slow(evidence, "Logging", Part.LOGGING, unnamed, np.zeros(0))


def _if_slow(evidence: Evidence, name: str, part: Part, in_steps: Array, in_gaps: Array) -> Iterator[Finding]:
    loop, replay, syncs_removed = evidence.times, evidence.traced.replay, evidence.traced.groups.all_removed
    calls = in_steps[loop.steady & (in_steps > NAMED_FLOOR_MS)]
    if len(calls) + len(in_gaps) < 2:
        return
    if replay and syncs_removed:  # time that would go once the syncs are fixed is theirs
        calls = calls * min(replay.parts_ms(syncs_removed)[part] / max(replay.parts_ms()[part], 1e-6), 1)
    times = without_one_off(np.r_[calls, in_gaps])
    saved_ms = float(times[: len(calls)].sum() / loop.steady.sum() + times[len(calls) :].sum() / loop.steps)
    often = large_enough(float(np.median(times)), loop.step_ms) and large_enough(saved_ms, loop.step_ms)
    if often or (times >= EVENT_FLOOR_MS).sum() > 1:
        finding = _describe(name, part, times, saved_ms, loop.entry.framework)
        yield replace(finding, sites=_lines_in(evidence.sampled, name, float(times.mean()), finding))


def _lines_in(sampled: Sampled, region: str, each_ms: float, finding: Finding) -> list[Site]:
    """With their times in one call."""
    samples = [sample for sample in (*sampled.samples, *sampled.in_spikes) if sample.stack.region == region]
    advice = Advice(finding.title, finding.fix, finding.changes)
    return sites_of(tally(samples, total_ms(samples) / each_ms), lambda _: advice, each_ms)


def _describe(name: str, part: Part, times: Array, saved_ms: float, framework: str | None) -> Finding:
    changes: Effect = "training"
    fix = (
        "Make it cheaper, or run it less often if the training doesn't depend on it. In the background it must work "
        "on copies of any tensors."
    )
    if part == Part.LOGGING:
        fix = f"Write less often{_LOG_INTERVAL.get(framework, '')}, or hand the writing to a background thread."
    elif part == Part.TRANSFER:
        fix = "Move that work into the DataLoader's workers, or onto the GPU in on_after_batch_transfer."
    elif "ProgressBar" in name and framework == "lightning":
        # The Rich bar's refresh_rate counts batches in some versions of Lightning, and refreshes a second in others.
        fix, changes = "Use a bar that is drawn once in 50 batches: TQDMProgressBar(refresh_rate=50).", "nothing"
    return Finding(
        kind="logging" if part == Part.LOGGING else "callback",
        saved_ms=saved_ms,
        basis="measured",
        subject=name,
        title=f"{name} is slow at logging" if part == Part.LOGGING and name != "Logging" else f"{name} is slow",
        message=f"{name} holds the loop up for {duration(float(times.mean()))} each time, and ran "
        f"{counted(len(times), 'time')} in the steps that were timed.",
        fix=fix,
        changes=changes,
    )


CALLBACK_RULE = Rule(("callback",), find_callbacks, "host_bound", part=Part.CALLBACKS)
LOGGING_RULE = Rule(("logging",), find_loggers, "host_bound", part=Part.LOGGING)
