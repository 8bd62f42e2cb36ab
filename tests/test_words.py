import pytest

from lit_stallwatch._report.phrases import speed
from lit_stallwatch._words import duration, percent


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (duration, 0, "0.0 ms"),
        (duration, 0.004, "<0.01 ms"),
        (duration, 0.006, "0.01 ms"),
        (percent, 0, "0%"),
        (percent, 0.0004, "<0.1%"),
        (percent, 0.0006, "0.1%"),
        (speed, 3e6, "3.0 MFLOP/s"),
        (speed, 4e8, "0.40 GFLOP/s"),
        (speed, 5e13, "50.0 TFLOP/s"),
    ],
)
def test_only_nothing_is_shown_as_zero(show, value, text):
    assert show(value) == text
