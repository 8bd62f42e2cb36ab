"""Which line made the slow steps slow, from written samples."""

from types import SimpleNamespace

import numpy as np
import pytest

from lit_stallwatch._evidence.rare_lines import find_rare_work
from lit_stallwatch._evidence.sampled import _each_line_once
from lit_stallwatch._evidence.spots import CallStack, Sample
from lit_stallwatch._model.samples import Line, Spike
from lit_stallwatch._model.steps import Part

STEPS, USUAL_MS = 120, 10.0
REQUEST = CallStack((Line("train.py", 7, "notify", "train", True, "post(loss)"),), Part.FORWARD)
PRODUCT = CallStack((Line("train.py", 3, "forward", "train", True, "x @ w"),), Part.FORWARD)


def rare_work(requests_ms, hiccups_ms, waits_at=REQUEST):
    """Each maps a step to its extra time. A request waits, and a hiccup stretches tensor work."""
    samples = [Sample(waits_at, ms, 0, step) for step, ms in requests_ms.items()]
    samples += [Sample(PRODUCT, ms, ms, step) for step, ms in hiccups_ms.items()]
    extra_ms = np.array([requests_ms.get(step, 0) + hiccups_ms.get(step, 0) for step in range(STEPS)], float)
    spikes = [Spike(Part.FORWARD, step, ms) for step, ms in enumerate(extra_ms) if ms]
    host_ms = np.zeros((STEPS, len(Part)))
    host_ms[:, Part.FORWARD] = USUAL_MS + extra_ms
    loop = SimpleNamespace(steps=STEPS, host=host_ms, base=host_ms, steady=np.ones(STEPS, bool))
    return find_rare_work(loop, samples, [], {Part.FORWARD: extra_ms.sum()}, spikes, [])


@pytest.mark.parametrize("hiccup_ms", [0, 30, 100, 2000])
def test_hiccups_of_another_size_neither_hide_a_rare_line_nor_change_its_figures(hiccup_ms):
    (work,) = rare_work(dict.fromkeys(range(5, STEPS, 20), 400), dict.fromkeys(range(0, STEPS, 4), hiccup_ms))

    assert [(spot.line.text, spot.ms) for spot in work.spots] == [("post(loss)", pytest.approx(400))]
    assert work.lost_ms[work.lost_ms > 0] == pytest.approx([400] * 6)


@pytest.mark.parametrize(("text", "named"), [("x @ w", 0), ("y = torch.mm(x, w)", 0), ("file.write(text)", 1)])
def test_an_operator_that_sleeps_for_its_threads_is_no_line_that_waits(text, named):
    line = CallStack((Line("train.py", 3, "forward", "train", True, text),), Part.FORWARD)

    assert len(rare_work(dict.fromkeys(range(5, STEPS, 20), 400), {}, line)) == named


def test_a_line_whose_time_varies_is_charged_with_all_of_it():
    requests_ms = {10: 50, 30: 400, 50: 90, 70: 420, 90: 200}

    (work,) = rare_work(requests_ms, {})

    assert work.lost_ms.sum() == pytest.approx(sum(requests_ms.values()))


@pytest.mark.parametrize("requests_ms", [{5: 400}, {5: 100, 25: 100}])
def test_a_line_that_a_few_of_the_machines_pauses_fall_on_is_not_blamed(requests_ms):
    assert rare_work(requests_ms, dict.fromkeys(range(0, STEPS, 4), 100) | {50: 400}) == []


@pytest.mark.parametrize(("every_step_ms", "findings"), [(0, 1), (50, 2)])
def test_a_lesser_line_of_a_rare_finding_has_a_finding_of_its_own_only_if_it_is_slow_in_every_step(
    every_step_ms, findings
):
    longest, lesser = SimpleNamespace(line=9, ms=300), SimpleNamespace(line=7, ms=100)
    rare = SimpleNamespace(spots=[longest, lesser], lost_ms=np.array([400, 0, 0, 0]))
    in_window = SimpleNamespace(spots=[lesser], every_step_ms=every_step_ms)

    kept = _each_line_once(SimpleNamespace(mean=np.mean), [in_window], [rare])

    assert kept == ([in_window] * (findings - 1), [rare])
