"""Works out the time of the whole run for two forms of a job, from short runs of each."""

import math
from statistics import median

from msgspec.structs import replace

from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.whole_run import Speed, WholeRun
from lit_stallwatch._script.trial.record import Stage

_MOST_STEPS_A_VALIDATION_BATCH = 3  # where a rehearsal's few take longer, they were probably warming up
_Pair = tuple[float, float]  # before and after


def whole_run(timing: Timing, rehearsal: Measured | None = None, compiling_ms: float = 0.0) -> WholeRun | None:
    """None where the run's length is unknown.

    `rehearsal` is the first form's. `compiling_ms` is what the second took to compile before that was cached.
    """
    is_known = timing.after and timing.before[0].record.length.steps and timing.after[0].record.length.steps
    return _as_planned(timing, rehearsal, compiling_ms) if is_known else None


def no_surer_than_its_step(whole: WholeRun, timing: Timing) -> WholeRun:
    """For where the step's verdict is `timing.speed`: the whole run's must hold over all of the step's range."""
    if not (timing.speed and (savings := timing.saving_range)):
        return replace(whole, speed="alike")
    steps_ms = whole.parts_ms["steps"][1]
    speeds = {
        _speed(whole.before_ms - whole.after_ms - steps_ms * (timing.saving - saving) / (1 - timing.saving), 1e-6)
        for saving in (*savings, 0.0 if timing.speed == "alike" else timing.saving)
    }
    return whole if speeds == {whole.speed} else replace(whole, speed="alike")


def makes_whole_run_slower(timing: Timing, compiling_ms: float = 0.0) -> bool:
    """Beyond the noise. A run that may end sooner is slower if all its planned steps wouldn't make up the cost."""
    whole = _as_planned(timing, None, compiling_ms) if timing.after else None
    return bool(whole and whole.speed == "slower")


def added_once_ms(timing: Timing, compiling_ms: float = 0.0) -> float:
    """What the second form adds to a run of any length: to its start-up, and for new shapes. It may be negative."""
    parts = (_start_up(timing, compiling_ms), _pair(*(_new_shapes(runs) for runs in (timing.before, timing.after))))
    return sum(after - before for before, after in filter(None, parts))


def _as_planned(timing: Timing, rehearsal: Measured | None, compiling_ms: float) -> WholeRun | None:
    forms = timing.before, timing.after
    steps, own_steps = (runs[0].record.length.planned_steps for runs in forms)
    if not (steps and own_steps):
        return None
    parts = {
        "start_up": _start_up(timing, compiling_ms),
        "steps": (steps * timing.before_ms, own_steps * timing.own_after_ms),
        "new_shapes": _pair(*map(_new_shapes, forms)),
        "epoch_starts": _pair(*map(_epoch_starts, forms)),
        "validation": _pair(*[_validation(timing.before, rehearsal)] * 2),  # a few batches can't show a change
    }
    known = {name: pair for name, pair in parts.items() if pair}
    before_ms, after_ms = map(sum, zip(*known.values(), strict=True))
    return WholeRun(
        steps=steps,
        before_ms=before_ms,
        after_ms=after_ms,
        speed_up=before_ms / after_ms,
        speed=_speed(before_ms - after_ms, steps * timing.noise_ms),
        parts_ms=known,
        unknown=[name for name in parts if name not in known],
    )


def _speed(saved_ms: float, noise_ms: float) -> Speed:
    if abs(saved_ms) <= noise_ms:
        return "alike"
    return "faster" if saved_ms > 0 else "slower"


def _pair(before_ms: float | None, after_ms: float | None) -> _Pair | None:
    return None if before_ms is None or after_ms is None else (before_ms, after_ms)


def _start_up(timing: Timing, compiling_ms: float) -> _Pair:
    """A busy host only ever delays a start, so the quickest counts."""
    before_ms = min(run.start_up_ms - run.crowded_ms for run in timing.before)
    compiles = timing.after[0].is_compiled and not timing.before[0].is_compiled
    return before_ms, before_ms + max(timing.added_start_up_ms(compiles=compiles), compiling_ms)


def _new_shapes(runs: list[Measured]) -> float | None:
    if not any(run.record.shapes for run in runs):
        return 0.0
    totals = [run.new_shapes.total_ms(run.record.length.planned_steps) for run in runs if run.new_shapes]
    return median(totals) if totals else None


def _epoch_starts(runs: list[Measured]) -> float | None:
    """The first is part of start-up. A run that has reached others has their share in its steps."""
    length, starts_ms = runs[0].record.length, [run.record.epoch_start_ms for run in runs]
    if None in starts_ms:
        return None
    if not any(starts_ms) or (length.epoch_steps and all(run.loop.steps > length.epoch_steps for run in runs)):
        return 0.0
    if not (length.epoch_steps and length.planned_steps):
        return None
    return (math.ceil(length.planned_steps / length.epoch_steps) - 1) * min(each or 0 for each in starts_ms)


def _validation(timed: list[Measured], rehearsal: Measured | None) -> float | None:
    """A rehearsal hurries a Trainer, so only a timed run knows how much that validates."""
    runs = [*timed, *filter(None, [rehearsal])]
    counts = (run.record.length.validation_steps for run in (timed if timed[0].record.framework else runs))
    steps = next((each for each in counts if each is not None), None)
    loops = (run.results.loops.get("validate") for run in runs)
    step_ms = min((loop.step_ms for loop in loops if loop and loop.step_ms), default=None)
    if step_ms and step_ms > _MOST_STEPS_A_VALIDATION_BATCH * timed[0].step_ms:
        return None
    if steps is not None and (step_ms or not steps):
        return steps * (step_ms or 0)
    has_none = rehearsal and Stage.EPOCH_END in rehearsal.passed and Stage.VALIDATION not in rehearsal.passed
    return 0.0 if has_none and not steps else None
