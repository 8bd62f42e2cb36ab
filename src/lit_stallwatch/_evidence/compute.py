"""What is known of the inside of a loop's compute."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from lit_stallwatch._evidence.backward_passes import BackwardPass, find_backward_passes
from lit_stallwatch._evidence.gpu_speeds import HALF, GpuSpeeds, speeds_of
from lit_stallwatch._evidence.host_timeline import HostTimeline
from lit_stallwatch._evidence.operators import COMPILED, Operator, Piece, find_operators
from lit_stallwatch._evidence.work import input_bytes, reads_its_inputs
from lit_stallwatch._model.journal import CallSite, TracedCalls, WindowEntry
from lit_stallwatch._model.report import ComputeRow
from lit_stallwatch._model.settings import Settings
from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.layout import Layout

_MAX_TABLE_ROWS = 15
_CPU_FLOPS_PER_US, _CPU_BYTES_PER_US = 60e3, 10e3  # an estimate, for a core or two
_DENSE_FLOPS_PER_BYTE = 16  # with more, arithmetic is all that a call spends its time on, however slow the CPU is


@dataclass(frozen=True)
class Compute:
    """Empty for a loop with no trace."""

    operators: list[Operator] = field(default_factory=list)
    steps: int = 1
    on_gpu: bool = False
    speeds: GpuSpeeds | None = None
    traced_ms: float = 0.0  # a step on the host, under the profiler
    tuning_ms: float = 0.0  # the part of that in which cuDNN was timing its algorithms
    optimizer: str | None = None  # the name of its class
    replays_graphs: bool = False  # the operators in a CUDA graph are not seen
    shows_compiler: bool = False  # the trace has a span or a kernel of torch.compile's
    passes: list[BackwardPass] = field(default_factory=list)
    # A trace file has none of these.
    calls: TracedCalls = field(default_factory=TracedCalls)
    settings: Settings | None = None
    host: HostTimeline | None = None
    first_step: int = 0  # the loop's step with which the trace begins

    def pieces(self) -> Iterator[tuple[Operator, Piece]]:
        return ((operator, piece) for operator in self.operators for piece in operator.pieces)

    @property
    def sizes_vary(self) -> bool:
        """From step to step, as the arithmetic of their forward passes shows."""
        flops = Counter[int]()
        for operator, piece in self.pieces():
            if piece.counted and operator.part == Part.FORWARD:
                flops[operator.step] += round(piece.counted.flops)
        return len(set(flops.values())) > 1

    def per_step_ms(self, us: float) -> float:
        return us / self.steps / 1e3

    @cached_property
    def total_ms(self) -> float:
        return self.per_step_ms(sum(operator.us for operator in self.operators))

    @cached_property
    def is_compiled(self) -> bool:
        """Or graphed. A kernel that no operator launches may also be an extension's."""
        launches = ((piece.name, kernel) for _, piece in self.pieces() for _, kernel, _ in piece.launches)
        has_kernels = any(name == COMPILED or "triton_" in kernel for name, kernel in launches)
        return has_kernels and (self.shows_compiler or self.replays_graphs)

    @property
    def bytes_per_us(self) -> float:
        return self.speeds.bytes if self.speeds else _CPU_BYTES_PER_US

    def least_us(self, piece: Piece) -> float:
        """What its arithmetic or its reading takes at the device's speed, with no cost for the call itself."""
        if work := piece.counted:
            if not self.on_gpu and work.flops > _DENSE_FLOPS_PER_BYTE * work.bytes:
                return piece.us
            precision = "half" if work.dtype in HALF else "float32"
            return min(work.flops / (self.speeds.flops[precision] if self.speeds else _CPU_FLOPS_PER_US), piece.us)
        reads = piece.inputs and reads_its_inputs(piece.name)
        return min(input_bytes(piece.inputs) / self.bytes_per_us, piece.us) if piece.inputs and reads else 0.0

    def table(self, name_of: Callable[[Operator], str | None], most_ms: float) -> list[ComputeRow]:
        """By name and line. The total is held to `most_ms`: kernels overlap, and the profiler slows a CPU."""
        groups: dict[tuple[str, CallSite | None], list[Operator]] = defaultdict(list)
        for operator in self.operators:
            if (name := name_of(operator)) and operator.us > 0:
                groups[name, line_of(operator)].append(operator)
        scale = min(most_ms / max(self.total_ms, 1e-9), 1.0)
        rows = [self._row(name, line, group, scale) for (name, line), group in groups.items()]
        return sorted(rows, key=lambda row: -row.ms)[:_MAX_TABLE_ROWS]

    def _row(self, name: str, line: CallSite | None, group: list[Operator], scale: float) -> ComputeRow:
        counted = [(piece.counted.flops, piece.us) for each in group for piece in each.pieces if piece.counted]
        ms, counted_us = self.per_step_ms(sum(each.us for each in group)), sum(us for _, us in counted)
        is_mostly_counted = self.per_step_ms(counted_us) > ms / 2
        return ComputeRow(
            name=name,
            file=line.file if line else None,
            line=line.line if line else None,
            text=line.text if line else None,
            ms=ms * scale,
            backward_ms=self.per_step_ms(sum(each.us for each in group if each.is_node)) * scale,
            share=ms / self.total_ms,
            flops_per_s=sum(flops for flops, _ in counted) / counted_us * 1e6 if is_mostly_counted else None,
        )


def line_of(operator: Operator) -> CallSite | None:
    """Equal for all the operators of one line."""
    at = operator.location
    return CallSite(at.file, at.line, at.text, function=at.function) if at and at.in_step else None


def read_compute(
    trace: Trace,
    layout: Layout,
    steps: list[int],
    window: WindowEntry | None = None,
    sites: list[CallSite] | None = None,
    settings: Settings | None = None,
) -> Compute:
    if not steps:
        return Compute()
    operators, on_gpu = find_operators(trace, layout, steps, window, sites), bool(len(layout.work))
    tuned = [each for each in operators if each.tunes]
    tuning_us = sum(float(trace.end[each.row] - trace.start[each.row]) for each in tuned)
    return Compute(
        operators,
        len(steps),
        on_gpu,
        speeds_of(trace) if on_gpu else None,
        float((layout.end - layout.start)[steps].mean()) / 1e3,
        tuning_us / len(steps) / 1e3 if len({each.step for each in tuned}) > 1 else 0.0,
        next((label.owner for label in trace.labels if label.owner), None),
        len(trace.rows(Role.GRAPH_LAUNCH)) > 0,
        any(label.compiled or "triton_" in label.name for label in trace.labels),
        find_backward_passes(trace, layout, steps),
        window.traced_calls if window else TracedCalls(),
        settings,
        HostTimeline(trace, layout, steps),
        window.first_step if window else 0,
    )
