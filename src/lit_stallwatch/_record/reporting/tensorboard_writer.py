"""Writes scalars and findings to TensorBoard."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from lit_stallwatch._model import steps
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.report import Loop
from lit_stallwatch._model.steps import DEVICE, FLAGS, GAP, HOST, LOOP, PEAK, PROFILED, WIDTH, Array, Part
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._torch.torch_internals import add_summary

Forward = Callable[[dict[str, float], int], None]
_LAYOUT_RUN = "stallwatch-layout"
_RATES = ("samples_per_s", "tokens_per_s", "flops_utilization")
_MAX_WAITING_POINTS = 200  # of each rate, for the analysis that tells how much a step gets done


class _Interval:
    """The sums over one logging interval, of the steps that no window slowed and of those that one did."""

    def __init__(self, loop: LoopEntry, number: int) -> None:
        self.loop, self.number, self.axis = loop, number, 0
        self.peak_mib = 0.0
        self.sums, self.counts = np.zeros((2, WIDTH + 1)), np.zeros(2)

    def add(self, values: Array, axis: int) -> None:
        slowed = values[:, FLAGS].astype(int) & PROFILED > 0
        hidden = np.maximum(values[:, HOST] - values[:, DEVICE], 0)
        weights = np.array([~slowed, slowed], float)
        self.sums += weights @ np.column_stack([values, hidden])
        self.counts += weights.sum(axis=1)
        self.axis, self.peak_mib = axis, max(self.peak_mib, float(values[:, PEAK].max()))

    def means(self) -> list[float]:
        kind = 0 if self.counts[0] else 1
        return list((self.sums[kind] / self.counts[kind]).tolist())


class TensorBoardWriter:
    def __init__(self, writer: Any, folder: Path, every: int, forward: Forward | None) -> None:
        """With no `writer` of the user's, it makes one in `folder`."""
        self._writer, self._is_ours = writer or SummaryWriter(str(folder)), not writer
        self._every, self._forward = max(every, 1), forward
        self._open: dict[int, _Interval] = {}
        self._charts: dict[str, Any] = {}  # of the Custom Scalars tab, by title
        self._text = ""
        self._loops: dict[str, Loop] = {}  # from the latest analysis
        # For each loop and rate, the place and step time of the intervals that have no point for it yet.
        self._waiting: dict[tuple[str, str], deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_MAX_WAITING_POINTS)
        )

    def add(self, rows: TimedRows, loops: list[LoopEntry]) -> None:
        is_step = rows.values[:, FLAGS].astype(int) & GAP == 0
        values, axis = rows.values[is_step], rows.axis[is_step]
        loop, number = values[:, LOOP].astype(int), axis // self._every
        cuts = np.flatnonzero((np.diff(loop) != 0) | (np.diff(number) != 0)) + 1
        for first, end in zip([0, *cuts], [*cuts, len(values)], strict=True) if len(values) else ():
            interval = self._open.get(loop[first])
            if interval and interval.number != number[first]:
                self._write(interval)
                interval = None
            interval = self._open[loop[first]] = interval or _Interval(loops[loop[first]], number[first])
            interval.add(values[first:end], int(axis[end - 1]))

    def close(self) -> None:
        with closing(self._writer) if self._is_ours else nullcontext():
            self.write_open_intervals()
            self._writer.flush()

    def write_open_intervals(self) -> None:
        while self._open:
            self._write(self._open.pop(next(iter(self._open))))

    def show(self, markdown: str, loops: dict[str, Loop]) -> None:
        self._loops = loops
        for name in loops:
            for axis, scalars in sorted(self._known_rates(name).items()):
                self._send(scalars, axis)
        if markdown != self._text:
            self._text, step = markdown, max((loop.steps for loop in loops.values()), default=0)
            self._writer.add_text("stallwatch/findings", markdown, step)
        self._writer.flush()

    def _add_chart(self, loop: str) -> None:
        """TensorBoard colours a line by its run alone. So each loop has a chart, in which compute is a shade.

        The layout gets a run of its own: TensorBoard shows only the last layout of each run, but joins all runs'.
        """
        title = f"{loop}: data wait (line) against compute (edge of the shade), in ms"
        if title not in self._charts:
            line, edge = (f"stallwatch/{loop}/{name}_ms" for name in ("data_wait", "compute"))
            self._charts = {title: ["Margin", [line, line, edge]]} | self._charts  # the last is shown first
            with SummaryWriter(f"{self._writer.get_logdir()}/{_LAYOUT_RUN}") as writer:
                writer.add_custom_scalars({"StallWatch": self._charts})

    def _write(self, interval: _Interval) -> None:
        loop, means = interval.loop, interval.means()
        parts = means[DEVICE : DEVICE + len(Part)]
        figures = {key: ms for key, ms in zip(steps.PART_KEYS, parts, strict=True) if ms or key not in loop.unmarked}
        figures |= {"step": sum(parts), "compute": sum(parts[part] for part in steps.COMPUTE)}
        if (loop.device_clock or loop.device == "cpu") and Part.DATA_WAIT.key in figures:
            figures["hidden_data_wait"] = means[WIDTH]
        scalars = {f"stallwatch/{loop.name}/{name}_ms": value for name, value in figures.items()}
        if interval.peak_mib and loop.device_mib:
            scalars["stallwatch/memory/peak_gib"] = interval.peak_mib / 1024
            scalars["stallwatch/memory/device_gib"] = loop.device_mib / 1024
        if Part.DATA_WAIT.key in figures:
            self._add_chart(loop.name)
        for rate in _RATES if figures["step"] else ():
            self._waiting[loop.name, rate].append((interval.axis, figures["step"]))
        self._send(scalars | self._known_rates(loop.name)[interval.axis], interval.axis)

    def _known_rates(self, name: str) -> dict[int, dict[str, float]]:
        """Takes the waiting points whose rate is known, by place. The work in a step is taken to stay the same."""
        points: dict[int, dict[str, float]] = defaultdict(dict)
        loop = self._loops.get(name)
        for rate in _RATES:
            if loop and loop.step_ms and (mean := getattr(loop, rate)):
                for axis, step_ms in self._waiting.pop((name, rate), ()):
                    points[axis][f"stallwatch/{name}/{rate}"] = mean * loop.step_ms / step_ms
        return points

    def _send(self, scalars: dict[str, float], axis: int) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        add_summary(self._writer, summary, axis)
        if self._forward:
            self._forward(scalars, axis)
