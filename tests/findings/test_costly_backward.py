"""A backward pass that is far longer than its forward pass, in made-up traces of a CPU job."""

import pytest
from jobs import finding
from traces import report_of

SLICES, FORWARD_MS, PAUSE_MS = 20, 0.01, 8.0
FORWARD, BACKWARD = "aten::select", "aten::select_backward"
NODE = "autograd::engine::evaluate_function: SelectBackward0"


def sliced(backward_ms, pause_in=None, in_closure=False):
    """Steps that take slices, each with that long a backward pass. In the third, one call loses its core."""

    def step(job, number):
        if in_closure:
            job.span("user_annotation", "Optimizer.step#SGD.step", job.now - 0.002, SLICES * (FORWARD_MS + 0.004))
        for name, ms in ((FORWARD, FORWARD_MS), (BACKWARD, backward_ms)):
            for at in range(SLICES):
                took_ms = ms + PAUSE_MS * ((name, number, at) == (pause_in, 2, 0))
                link = {"Sequence number": number * SLICES + at}
                if name == BACKWARD:
                    job.span("cpu_op", NODE, job.now - 0.001, took_ms + 0.002, **link)
                job.span("cpu_op", name, job.now, took_ms, **(link if name == FORWARD else {}))
                job.host(took_ms + 0.004)

    return step


@pytest.mark.parametrize("pause_in", [None, FORWARD])
def test_a_pause_in_one_forward_call_neither_hides_it_nor_counts_as_forward_time(pause_in):
    found = finding(report_of(sliced(1.0, pause_in)), "slow_op")

    assert found["message"] == "That takes 20.0 ms a step, and its forward pass 0.20 ms."


@pytest.mark.parametrize("pause_in", [None, FORWARD, BACKWARD])
def test_a_pause_does_not_make_a_usual_backward_pass_costly(pause_in):
    report = report_of(sliced(3 * FORWARD_MS, pause_in))

    assert report["loops"]["trace"]["operators"][0]["backward_ms"] >= 0.59
    assert "slow_op" not in [each["kind"] for each in report["findings"]]


@pytest.mark.parametrize(("backward_ms", "is_costly"), [(1.0, True), (3 * FORWARD_MS, False)])
def test_a_forward_pass_inside_the_optimizers_step_counts_too(backward_ms, is_costly):
    report = report_of(sliced(backward_ms, None if is_costly else BACKWARD, in_closure=True))

    messages = [each["message"] for each in report["findings"] if each["kind"] == "slow_op"]
    assert messages == ["That takes 20.0 ms a step, and its forward pass 0.20 ms."] * is_costly
