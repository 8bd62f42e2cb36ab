"""Gradients that nothing uses, a GPU that stands idle, and too many or too few threads."""

from collections.abc import Iterator
from dataclasses import replace

from lit_stallwatch._advice.switches import ADVICE
from lit_stallwatch._evidence.compute import line_of
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.estimate import Estimate
from lit_stallwatch._findings.rule import Replayed, Rule, large_enough
from lit_stallwatch._findings.sampled_sites import site_of
from lit_stallwatch._findings.settings.script import setting
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.settings import Settings
from lit_stallwatch._model.steps import COMPUTE, Part
from lit_stallwatch._words import counted, duration

_RECORDING = 0.3  # an estimate of the share of the host's time for an operator that goes on its autograd node
_FEWEST_NODES = 3  # in a step. A choice: fewer may be a metric's or a logger's, and cost nothing
_LAUNCH_US = 5.0  # the least that launching an operator on a GPU takes
_WORTH_A_GPU_MS = 10.0  # a choice: a step that computes for less would be bound by its launches there
_PARALLEL_US = 1000.0  # a choice: an operator this long has the work to keep several threads busy
_SURELY_TOO_FEW = 4  # cores for each thread. A choice: with fewer, the others may well be meant for another job


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    yield from _grad_in_eval(evidence)
    if (settings := evidence.compute.settings) and not evidence.compute.on_gpu:
        entry = evidence.times.entry
        if gpu := entry.device if entry.device_clock else settings.idle_gpu:
            yield from _unused_gpu(evidence, gpu)
        yield from _threads(evidence, settings)


def _grad_in_eval(evidence: Evidence) -> Iterator[Finding | Replayed]:
    compute, loop, replay = evidence.compute, evidence.times, evidence.traced.replay
    nodes = sum(end - first for first, end, _, _ in compute.calls.nodes)
    evaluates = loop.entry.name != "train" or compute.calls.training is False
    if not evaluates or nodes < _FEWEST_NODES or any(each.is_node for each in compute.operators):
        return
    advice, line = (
        ADVICE["grad_in_eval"],
        next(filter(None, (line_of(each) for each in compute.operators if each.makes_node)), None),
    )
    sites = [site_of(line, advice)] if line else []
    title = "Gradients are recorded in evaluation"
    message = (
        f"Each step makes {nodes:,} autograd nodes, and no backward pass uses them. They take the host's time, keep "
        "every activation in memory, and rule out the fast paths that some modules have for inference."
    )
    if replay:
        (estimate := Estimate(replay)).scale_host(Part.FORWARD, 1 - _RECORDING)
        gain_ms = replay.gain_ms(estimate.changes)
        yield Replayed(setting(evidence, "grad_in_eval", title, message, gain_ms, sites=sites), estimate.changes)
        return
    counted_ms = compute.per_step_ms(sum(piece.us for _, piece in compute.pieces() if piece.counted or compute.on_gpu))
    saved_ms = _RECORDING * max(float(loop.mean(loop.base)[Part.FORWARD]) - counted_ms, 0)
    yield setting(evidence, "grad_in_eval", title, message, saved_ms, sites=sites)


def _unused_gpu(evidence: Evidence, gpu: str) -> Iterator[Finding]:
    compute = evidence.compute
    computing_ms = min(compute.total_ms, evidence.times.step_ms)
    if compute.calls.training is not None and computing_ms > _WORTH_A_GPU_MS:
        launching_ms = compute.per_step_ms(_LAUNCH_US * len(compute.operators))
        saved_ms = float(evidence.times.mean(evidence.times.base)[list(COMPUTE)].sum()) - launching_ms
        message = (
            f"The model's operators take {duration(computing_ms)} a step on the CPU, and this machine has an {gpu}."
        )
        yield setting(
            evidence, "unused_gpu", "The job runs on the CPU, beside a GPU", message, max(saved_ms, 0), "bound"
        )


def _threads(evidence: Evidence, settings: Settings) -> Iterator[Finding]:
    compute, loop, threads, cores = evidence.compute, evidence.times, settings.threads, int(settings.cores)
    free = max(cores - loop.entry.workers, 1)
    if threads > cores:
        saved_ms, wanted = min(compute.total_ms, loop.step_ms) * (1 - cores / threads), free
        title, effect = (
            "torch runs more threads than there are cores",
            "They wait for each other at the end of each operator.",
        )
    elif free >= _SURELY_TOO_FEW * threads:
        long_ms = compute.per_step_ms(sum(piece.us for _, piece in compute.pieces() if piece.us > _PARALLEL_US))
        saved_ms, wanted = min(long_ms, loop.step_ms) * (1 - threads / free), free
        title, effect = "torch uses few of the cores", "torchrun sets OMP_NUM_THREADS=1 unless that is given."
    else:
        return
    if large_enough(saved_ms, loop.step_ms):
        message = f"It has {counted(threads, 'thread')}, and this process {counted(cores, 'core')}. {effect}"
        advice = replace(ADVICE["threads"], fix=ADVICE["threads"].fix.format(wanted))
        yield setting(evidence, "threads", title, message, saved_ms, "bound", advice, advised={"threads": wanted})


RULE = Rule(("setting",), find, subjects=("grad_in_eval", "unused_gpu"), needs_trace=True)
