"""The rules for outliers, start-up and slowdowns, on series that can be worked out on paper."""

import numpy as np
import pytest

from lit_stallwatch._model.steps import Part
from lit_stallwatch._statistics import lasting_slowdown, lone_pause, start_up_steps, without_one_off


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ([10, 10, 11, 90], [10, 10, 11, 11]),
        ([10, 10, 80, 90], [10, 10, 80, 90]),
        ([10, 10, 10.5], [10, 10, 10.5]),
        ([90], [90]),
    ],
    ids=["once", "twice", "within a tenth", "alone"],
)
def test_only_a_value_that_stands_apart_is_a_one_off(values, kept):
    assert without_one_off(np.array(values, float)).tolist() == kept


@pytest.mark.parametrize(("slow", "pause"), [({7: 5000}, 7), ({7: 5000, 15: 4000}, None), ({7: 60}, None)])
def test_a_pause_is_one_long_step(slow, pause):
    assert lone_pause(np.array([slow.get(step, 10.0) for step in range(20)]), np.ones(20, bool)) == pause


@pytest.mark.parametrize(
    ("untimed", "pause"),
    [({4: 320, 20: 290}, None), ({4: 320, 5: 290, 6: 300}, 36), ({4: 320, 20: 900}, 36)],
    ids=["every 16 steps", "a window's steps", "of other lengths"],
)
def test_a_long_step_is_no_pause_if_its_like_came_in_steps_that_were_not_timed(untimed, pause):
    step_ms = np.array([{**untimed, 36: 300}.get(step, 10.0) for step in range(50)])

    assert lone_pause(step_ms, np.arange(50) > 25) == pause


@pytest.mark.parametrize(
    ("work", "waits", "steps", "start_up"),
    [
        ({}, {}, 40, 0),
        ({0: 300, 1: 40}, {}, 40, 2),
        ({}, {0: 500, 2: 200}, 40, 3),
        ({}, {0: 200, 2: 200, 30: 200}, 40, 0),
        ({}, {0: 500}, 5, 1),
        ({}, {1: 500}, 5, 0),
    ],
    ids=["none", "kernels", "workers", "bursts", "short trace", "burst in a short trace"],
)
def test_start_up_is_what_no_later_step_repeats(work, waits, steps, start_up):
    parts = np.zeros((steps, len(Part)))
    parts[:, Part.FORWARD] = [work.get(step, 10) for step in range(steps)]
    parts[:, Part.DATA_WAIT] = [waits.get(step, 0) for step in range(steps)]

    assert start_up_steps(parts, np.ones(steps, bool)) == start_up


@pytest.mark.parametrize(
    ("step_ms", "since"),
    [
        ([10] * 93 + [20] * 100, 93),
        (([10] * 9 + [500]) * 100, None),
        ([10] * 90 + [20] * 50 + [10] * 50, None),
        ([10] * 93 + [11] * 900, None),
    ],
    ids=["lasting", "spikes", "passing", "drift"],
)
def test_a_slowdown_is_large_and_lasts(step_ms, since):
    assert lasting_slowdown(np.array(step_ms, float)) == since
