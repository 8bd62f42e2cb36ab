"""The allocator runs out of GPU memory, and retries."""

from collections.abc import Iterator

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.report import Finding
from lit_stallwatch._words import counted


def find_retries(loop: LoopTimes) -> Iterator[Finding]:
    hit = (loop.retries > 0) & loop.past_start
    if not hit.any():
        return
    step_ms, calm = loop.base.sum(axis=1), loop.steady & ~hit
    timed = hit & loop.steady
    priced = timed.sum() > 1 and calm.sum() > 2
    excess = max(float(step_ms[timed].mean() - step_ms[calm].mean()), 0) if priced else 0.0
    yield Finding(
        kind="allocator",
        saved_ms=excess * int(hit.sum()) / loop.steps if priced else None,
        basis="rough" if priced else None,
        subject="retries",
        title="The GPU runs out of memory, and the allocator retries",
        message=f"The allocator retried {counted(int(loop.retries[hit].sum()), 'time')}, in {int(hit.sum())} of "
        f"{loop.steps} steps. Each time it waits for the GPU, hands its cache back to the "
        "driver and allocates again.",
        fix="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If that is not enough, padding sizes to a few "
        "values or a smaller batch would help, but can change the training.",
        changes="nothing",
    )
