"""Settings that would make this job faster, each with what it would gain by itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._advice.switches import ADVICE, FUSED_AGAIN, WITH_CUDA_GRAPHS
from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.gpu_speeds import GpuSpeeds
from lit_stallwatch._evidence.work import Kind
from lit_stallwatch._findings.estimate import Estimate
from lit_stallwatch._findings.rule import Rule, large_enough
from lit_stallwatch._findings.settings import kernels, precision
from lit_stallwatch._findings.settings.script import is_ruled_out, setting, undone_by_resume
from lit_stallwatch._findings.slow_line import without_host_work
from lit_stallwatch._model.report import Basis, Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.changes import AS_IT_IS, Changes, ShortenHost
from lit_stallwatch._replay.graph import Wait
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._words import duration, file_name, gibibytes, percent, sentence

SUBJECTS = (
    "tf32",
    "mixed_precision",
    "channels_last",
    "fused_optimizer",
    "attention",
    "deterministic",
    "compile",
    "batch_size",
)
_WORTH_OFFERING = 0.03  # of a step. A choice: about the error of these estimates
_WORTH_A_TRIAL = 0.15  # a choice: a ceiling must be far higher, as no real change reaches it
_MOST_TIMES, _MEMORY_TO_USE = 4, 0.8  # choices: a batch that is still like the job's own, and room for the allocator
_FUSED_ON_CPU = 0.3  # an estimate of the share of the optimizer's time that is left
# In a forward pass. A choice: each read breaks the compiler's graph, and a model with many can come out slower.
_MOST_READS = 3
_MEANING = "This is what it gains by itself, with the job as it is now."


def find(evidence: Evidence) -> Iterator[Finding]:
    compute, replay, taken = evidence.compute, evidence.traced.replay, settings_in_use(evidence.compute)
    if evidence.fetches.starved:  # a shorter step would only wait longer for its batch
        return
    can_fuse = (
        compute.optimizer in kernels.FUSABLE and "fused_optimizer" not in taken and kernels.optimizer_pieces(compute)
    )
    if not replay:
        if can_fuse and evidence.times.entry.device == "cpu" and not is_ruled_out(evidence, "fused_optimizer"):
            yield from _fused_on_cpu(evidence)
        return
    offers = _Offers(evidence, replay)
    if compute.speeds:
        yield from _with_tensor_cores(offers, compute, compute.speeds, taken)
    if kernels.changes_layout(compute) and not {"channels_last", "compile"} & set(taken):
        why = "Convolutions change the layout of their images on the way in, and back on the way out."
        yield from offers.make("channels_last", why, lambda it: kernels.with_channels_last(compute, it))
    if can_fuse:
        why, advice = _case_for_fusing(evidence)
        yield from offers.make(
            "fused_optimizer", why, lambda it: kernels.with_fused_optimizer(compute, it), advice=advice
        )
    if compute.settings and compute.settings.deterministic:
        why = "Deterministic mode fills each new tensor, and uses slower kernels for some operators."
        yield from offers.make(
            "deterministic",
            why,
            lambda it: kernels.nondeterministic_at_best(compute, it),
            "bound",
            least=_WORTH_OFFERING,
        )
    reads = [
        each for each in replay.graph.actions if each.wait is Wait.READ and each.call and each.part == Part.FORWARD
    ]
    in_one_graph = len(reads) <= _MOST_READS * replay.graph.steps
    lines_fixed = without_host_work(evidence, replay)  # a slow line's time is no reason for either of the last two
    if (
        "compile" not in taken
        and compute.operators
        and in_one_graph
        and (not compute.settings or compute.settings.compiles)
    ):
        yield from _compile(offers, evidence, lines_fixed, replay.step_ms())
    yield from _larger_batch(evidence, replay, lines_fixed)


def settings_in_use(compute: Compute) -> list[str]:
    kinds = {piece.counted.kind for _, piece in compute.pieces() if piece.counted}
    half, settings = precision.uses_half(compute), compute.settings
    tests = {
        "tf32": compute.on_gpu and settings and settings.tf32,
        "mixed_precision": compute.on_gpu and half,
        "channels_last": compute.on_gpu and kernels.has_channels_last(compute),
        "fused_optimizer": kernels.is_fused(compute),
        "attention": compute.on_gpu and Kind.ATTENTION in kinds,
        "compile": kernels.is_compiled(compute),
    }
    return [subject for subject, applies in tests.items() if applies]


class _Offers:
    def __init__(self, evidence: Evidence, replay: Replay) -> None:
        self._evidence, self._replay = evidence, replay

    def gain_ms(self, change: Callable[[Estimate], None], after: Changes = AS_IT_IS) -> float:
        change(estimate := Estimate(self._replay))
        return self._replay.gain_ms(estimate.changes | after, after)

    def make(
        self,
        subject: str,
        why: str,
        change: Callable[[Estimate], None],
        basis: Basis = "rough",
        advice: Advice | None = None,
        least: float = _WORTH_OFFERING,
    ) -> Iterator[Finding]:
        """Nothing, if it would gain less than `least` of a step, or the job rules it out."""
        gain_ms = self.gain_ms(change)
        if gain_ms >= least * self._replay.step_ms() and not is_ruled_out(self._evidence, subject):
            title = sentence((advice or ADVICE[subject]).what)
            ending = "Only a trial can tell how near it comes to that." if basis == "bound" else _MEANING
            advised: dict[str, bool | int] = {"cuda_graphs": True} if advice is WITH_CUDA_GRAPHS else {}
            yield setting(self._evidence, subject, title, f"{why} {ending}", gain_ms, basis, advice, advised=advised)


def _with_tensor_cores(offers: _Offers, compute: Compute, speeds: GpuSpeeds, taken: list[str]) -> Iterator[Finding]:
    slow_ms = compute.per_step_ms(sum(piece.us for _, piece in compute.pieces() if precision.is_slow_product(piece)))
    if slow_ms and "tf32" in speeds.flops and "tf32" not in taken:
        why = f"Matrix products in float32 take {duration(slow_ms)} a step, off the GPU's tensor cores."
        yield from offers.make("tf32", why, lambda it: precision.with_tf32(compute, speeds, it))
    full_ms = compute.per_step_ms(
        sum(each.us for _, each in compute.pieces() if each.counted and each.counted.dtype == "float32")
    )
    if full_ms and "mixed_precision" not in taken:
        why = f"Products, convolutions and attention in float32 take {duration(full_ms)} a step."
        last = "channels_last" in taken
        yield from offers.make(
            "mixed_precision",
            why,
            lambda it: precision.with_mixed_precision(compute, speeds, it, channels_last=last),
        )
    if attentions := list(kernels.written_out_attentions(compute)):
        line = attentions[0][0].location
        why = "Attention is written out as two products and a softmax" + (
            f", from {file_name(line.file)}:{line.line}." if line else "."
        )
        yield from offers.make("attention", why, lambda it: kernels.with_fused_attention(compute, speeds, it))


def _compile(offers: _Offers, evidence: Evidence, lines_fixed: Changes, step_ms: float) -> Iterator[Finding]:
    """The ceiling is that of CUDA graphs in either case, as compiled code has little Python around its launches."""

    def at_best(estimate: Estimate) -> None:
        kernels.compiled_at_best(evidence.compute, estimate)

    def only_launches(estimate: Estimate) -> None:
        for part in (Part.FORWARD, Part.BACKWARD):
            estimate.scale_host(part, 0)

    if (own_gain_ms := offers.gain_ms(at_best, lines_fixed)) < _WORTH_A_TRIAL * step_ms:
        return
    for_graphs = offers.gain_ms(only_launches, lines_fixed) > own_gain_ms / 2
    why = "The GPU waits for the host's launches." if for_graphs else "Compiling can merge the small operators."
    advice = WITH_CUDA_GRAPHS if for_graphs and not is_ruled_out(evidence, "cuda_graphs") else None
    yield from offers.make("compile", why, at_best, "bound", advice, _WORTH_A_TRIAL)


def _case_for_fusing(evidence: Evidence) -> tuple[str, Advice]:
    name = evidence.compute.optimizer
    if undone_by_resume(evidence):
        return f"{name} was made with fused=True, but loading a checkpoint has undone that.", FUSED_AGAIN
    return f"{name} goes over the weights several times in each step.", ADVICE["fused_optimizer"]


def _fused_on_cpu(evidence: Evidence) -> Iterator[Finding]:
    loop = evidence.times
    saved_ms = float(loop.mean(loop.base)[Part.OPTIMIZER]) * (1 - _FUSED_ON_CPU)
    updating_ms = evidence.compute.per_step_ms(sum(piece.us for piece in kernels.optimizer_pieces(evidence.compute)))
    if large_enough(saved_ms := min(saved_ms, updating_ms), loop.step_ms) and saved_ms > _WORTH_OFFERING * loop.step_ms:
        why, advice = _case_for_fusing(evidence)
        yield setting(evidence, "fused_optimizer", sentence(advice.what), f"{why} {_MEANING}", saved_ms, advice=advice)


def _larger_batch(evidence: Evidence, replay: Replay, lines_fixed: Changes) -> Iterator[Finding]:
    """Only for a loop whose GPU waits for the host, and has the memory."""
    entry, peak_mib = evidence.times.entry, float(evidence.times.memory_mib[:, 1].max())
    times = min(int(_MEMORY_TO_USE * entry.device_mib / peak_mib), _MOST_TIMES) if entry.device_mib and peak_mib else 0
    if times < 2 or not (entry.batch_size and entry.device_mib):
        return
    # What the host does once for a batch is then shared among more samples.
    shares = tuple(
        (action.part not in (Part.DATA_WAIT, Part.TRANSFER)) * (1 - 1 / times) for action in replay.graph.actions
    )
    if replay.gain_ms(lines_fixed | {ShortenHost(shares)}, lines_fixed) < _WORTH_A_TRIAL * replay.step_ms():
        return
    trains = any(operator.is_node for operator in evidence.compute.operators)
    # At best, all but the making of the batch takes no longer for the larger batch, until the GPU is at full speed.
    gain_ms = min(
        (replay.step_ms() - _per_sample_ms(evidence)) * (1 - 1 / times),
        replay.step_ms() - precision.arithmetic_ms(evidence.compute),
    )
    fix = f"Try a batch of {entry.batch_size * times}, in place of {entry.batch_size}."
    fix += (
        " The learning rate and the schedule may need to change with it."
        if trains
        else " In evaluation that changes only rounding, and any mean of the batches' means."
    )
    why = (
        f"The GPU works for {percent(replay.device_ms / replay.step_ms())} of a step, and has used "
        f"{gibibytes(peak_mib)} of its {gibibytes(entry.device_mib)}. The saving is in the time for a sample."
    )
    advice = replace(ADVICE["batch_size"], fix=fix, changes="training" if trains else "numerics")
    yield setting(evidence, "batch_size", sentence(advice.what), why, gain_ms, "bound", advice)


def _per_sample_ms(evidence: Evidence) -> float:
    """What surely grows with the batch. Much of a copy, and of the hand-over from a worker, does not."""
    times = evidence.times
    return 0.0 if times.entry.workers else float(times.mean(times.base)[Part.DATA_WAIT])


RULE = Rule(
    ("setting",), find, subjects=SUBJECTS, is_opportunity=True, adds_up=False, needs_trace=True, needs_true_step=True
)
