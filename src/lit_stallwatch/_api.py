"""`analyze`, for files."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._config import is_number, require
from lit_stallwatch._report.report import Report

PathLike = str | os.PathLike[str]


def analyze(path: PathLike | Iterable[PathLike], *more: PathLike, step_ms: float | None = None) -> Report:
    """Analyses `torch.profiler` traces, folders of them, or a StallWatch run. It needs no GPU, and imports no torch.

    `step_ms` is the step time with no profiler, against which savings are calibrated. Input that can't be used
    raises a `ValueError` that says why.
    """
    paths = [*([path] if isinstance(path, str | os.PathLike) or not isinstance(path, Iterable) else path), *more]
    require(
        "path", path, bool(paths) and all(isinstance(each, str | os.PathLike) for each in paths), "one or more paths"
    )
    check_step_ms("step_ms", step_ms)
    return Report(analyse_paths([Path(each) for each in paths], step_ms and float(step_ms)))


def check_step_ms(name: str, value: float | None) -> None:
    require(
        name, value, value is None or (is_number(value) and 0 < value < math.inf), "a time above 0, in milliseconds"
    )
