"""Switches that slow every operator, and so hide what else is slow."""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.operators import ANOMALY_CHECKS
from lit_stallwatch._evidence.spots import total_ms
from lit_stallwatch._findings.estimate import Estimate
from lit_stallwatch._findings.rule import Replayed, Rule
from lit_stallwatch._findings.settings.script import setting
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import COMPUTE, Part
from lit_stallwatch._replay.changes import removing
from lit_stallwatch._words import duration

_BLOCKED_US = 9.0  # from one job on an H100: what a launch that waits takes beyond its kernel
_MOST = 0.9  # of a part. A choice: samples are taken in slowed steps, and may claim more than the part takes
_FIRST = "Fix this first: until then, other findings about the step are left out."


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    compute = evidence.compute
    if compute.calls.anomaly_mode or _checks_gradients(evidence):
        yield _anomaly_mode(evidence)
    if compute.on_gpu and compute.settings and compute.settings.launch_blocking:
        yield _launch_blocking(evidence)
    if compute.tuning_ms:
        saved_ms = min(max(evidence.times.step_ms - (compute.traced_ms - compute.tuning_ms), 0), compute.tuning_ms)
        message = f"It times its algorithms for each new size of input, in {duration(saved_ms)} a step. {_FIRST}"
        yield setting(
            evidence, "cudnn_benchmark", "cudnn.benchmark tunes convolutions again and again", message, saved_ms
        )


def _checks_gradients(evidence: Evidence) -> bool:
    """For a trace file, which doesn't say what mode it was in."""
    nodes = [each for each in evidence.compute.operators if each.is_node]
    checking = [each for each in nodes if any(piece.name == "aten::_is_any_true" for piece in each.pieces)]
    return 2 * len(checking) > len(nodes) > 0


def _anomaly_mode(evidence: Evidence) -> Finding | Replayed:
    loop, sampled, compute, replay = evidence.times, evidence.sampled, evidence.compute, evidence.traced.replay
    recording = [
        each for each in sampled.samples if any(line.module.endswith("traceback") for line in each.stack.called)
    ]
    host_ms = loop.mean(loop.host)
    stacks_ms = {
        part: total_ms(each for each in recording if each.stack.part == part) / sampled.steps for part in COMPUTE
    }
    checks = [piece for each, piece in compute.pieces() if each.is_node and piece.name in ANOMALY_CHECKS]
    title = "Anomaly detection is on"
    message = f"Each operator records its Python stack, and each gradient is checked for NaN. {_FIRST}"
    if not replay:
        stacks_ms[Part.BACKWARD] += compute.per_step_ms(sum(piece.us for piece in checks))
        return setting(
            evidence,
            "anomaly_mode",
            title,
            message,
            sum(min(ms, _MOST * host_ms[part]) for part, ms in stacks_ms.items()),
        )
    estimate, actions = Estimate(replay), replay.graph.actions
    is_check = np.array(
        [bool(each.context and each.context.node and each.context.op in ANOMALY_CHECKS) for each in actions]
    )
    for piece in checks:
        estimate.remove(piece)
    estimate.scale_host(is_check, 0)
    for part, ms in stacks_ms.items():
        estimate.scale_host(part, 1 - min(ms / max(host_ms[part], 1e-9), _MOST))
    changes = estimate.changes | removing(
        each.stall for each, check in zip(actions, is_check, strict=True) if check and each.wait
    )
    return Replayed(setting(evidence, "anomaly_mode", title, message, replay.gain_ms(changes)), changes)


def _launch_blocking(evidence: Evidence) -> Finding | Replayed:
    title = "CUDA_LAUNCH_BLOCKING is on"
    message = f"The host waits for each kernel before it launches the next, so the two never work at once. {_FIRST}"
    if not (replay := evidence.traced.replay):
        return setting(
            evidence, "launch_blocking", title, message, min(evidence.compute.total_ms, evidence.times.step_ms / 2)
        )
    estimate = Estimate(replay)
    for part in Part:
        waited_us = sum(each.work.us + _BLOCKED_US for each in replay.graph.actions if each.work and each.part == part)
        estimate.scale_host(part, max(1 - waited_us / max(estimate.host_us(part), 1e-9), 0))
    return Replayed(
        setting(evidence, "launch_blocking", title, message, replay.gain_ms(estimate.changes)), estimate.changes
    )


SUBJECTS = ("anomaly_mode", "launch_blocking", "cudnn_benchmark")
RULE = Rule(("setting",), find, "host_bound", subjects=SUBJECTS, needs_trace=True, distorts_step=True)
