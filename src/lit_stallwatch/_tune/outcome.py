"""Puts what a search has found to the user."""

import shlex
import traceback
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from lit_stallwatch._judge.failures import CannotCheck, TrialFailed
from lit_stallwatch._judge.rehearsals import not_rehearsed
from lit_stallwatch._judge.runner import FEWEST_STEPS, OutOfTime
from lit_stallwatch._judge.timing import LEAST_GAIN
from lit_stallwatch._judge.whole_run import added_once_ms, makes_whole_run_slower, whole_run
from lit_stallwatch._model.tuning import Trial, Tuning
from lit_stallwatch._model.whole_run import WholeRun
from lit_stallwatch._script.trial.record import Stage
from lit_stallwatch._source.command_line import arguments_in
from lit_stallwatch._tune.candidates import Diagnosed
from lit_stallwatch._tune.found import Found
from lit_stallwatch._tune.left import left_to_do
from lit_stallwatch._tune.patch import write_patch
from lit_stallwatch._words import counted, duration, percent

_TIMING_MS = 0.1  # measured: about what timing adds to each step of a fresh run
_NOTABLY_SLOWER = 1.25  # times. A quiet host drifts by less


def conclude(found: Found, patch: Path) -> Tuning:
    """Writes the patch, unless fresh runs speak against it."""
    fresh, first, best = found.fresh, found.original.run, found.best
    trials = sorted(_trials(found), key=lambda each: (not each.kept, each.verdict == "dropped", -(each.measured or 0)))
    notes = [*_notes_on_runs(found), *found.notes]
    before_ms = fresh.before_ms if fresh.after else _lasting_ms(found)
    saving = fresh.saving if fresh.after else 1 - best.run.step_ms / before_ms
    whole = whole_run(fresh, found.rehearsal, found.compiling_ms)
    if best.fixes and (why := _why_no_patch(found, saving, whole)):
        trials = [replace(each, kept=False, why=why) if each.kept else each for each in trials]
        best, saving, whole = found.original, 0.0, None
    elif not fresh.pairs_agree:
        low, high = min(fresh.pair_speed_ups), max(fresh.pair_speed_ups)
        notes.append(f"The machine's speed varied: pairs of fresh runs gave {low:.2f}x to {high:.2f}x.")
    if before_ms > first.step_ms * _NOTABLY_SLOWER:
        notes.append(f"The machine has slowed down: in the first run, a step took {duration(first.step_ms)}.")
    command = best.variant.command(found.script)
    tuning = Tuning(
        saving=saving,
        before_ms=before_ms,
        after_ms=(after_ms := before_ms * (1 - saving)),
        arguments=arguments_in(command, next(iter(first.record.layout.argv), "")),
        trials=trials,
        left=left_to_do(Diagnosed(best.variant, best.run, found.script), list(found.trials)),
        ranks=first.results.run.world_size,
        steps=first.loop.steps,
        notes=notes,
        whole_run=whole,
    )
    if not best.variant.differs:
        return tuning
    if after_ms * LEAST_GAIN < _TIMING_MS:
        notes.append(
            f"Timing adds about {_TIMING_MS} ms to a step, so with steps this short the patch gains a little more."
        )
    if fresh.after and not whole and saving > 0 and (once_ms := added_once_ms(fresh, found.compiling_ms)) > 0:
        steps = counted(fresh.steps_to_pay_off(once_ms), "step")
        notes.append(
            f"The run's length is unknown. The patch costs {duration(once_ms)} once, and has paid after {steps}."
        )
    notes += [each.caution for each in best.fixes if each.caution]
    return replace(
        tuning,
        patch=str(patch) if best.variant.edited else None,
        apply_with=write_patch(best.variant, patch) if best.variant.edited else None,
        run_with=_as_typed(command) if command != found.script else None,
        confirmed=bool(fresh.after),
        checked=best.checked,
        notes=list(dict.fromkeys(notes)),
        rehearsed=[stage.value for stage in Stage if stage in best.rehearsed],
        not_rehearsed=not_rehearsed(best.rehearsed),
    )


def _lasting_ms(found: Found) -> float:
    """The original's step in trials, without a cost that fades."""
    faded_ms = (found.trials[each].step_ms for each in found.best.fixes if each.fades)
    return next(faded_ms, None) or found.original.run.step_ms


def _why_no_patch(found: Found, saving: float, whole: WholeRun | None) -> str:
    fresh = found.fresh
    if not fresh.after:
        return "no fresh run showed a gain" if saving < LEAST_GAIN else ""
    if makes_whole_run_slower(fresh, found.compiling_ms):
        return "the run is too short to make up for what the patch costs at its start"
    if whole and whole.speed == "faster" and added_once_ms(fresh, found.compiling_ms) < 0:
        return ""  # it saves a cost that only new shapes have
    if saving < LEAST_GAIN:
        return "fresh runs showed no gain"
    return "" if fresh.every_pair_gains or fresh.gains_beyond_noise else "fresh runs showed no gain beyond the noise"


def _trials(found: Found) -> Iterator[Trial]:
    final = {name: value for each in found.best.fixes for name, value in each.finding.advised.items()}
    for candidate, trial in found.trials.items():
        if written := found.best.written.get(candidate):
            changed = [name for name, value in candidate.finding.advised.items() if final[name] != value]
            later = [f"a later fix makes that {name}={final[name]}" for name in changed]
            yield replace(trial, place=written.place, why="; ".join(filter(None, [trial.why, written.note, *later])))
        elif trial.kept:
            why = f"{trial.why}, but the search ended before it was checked"
            yield replace(trial, kept=False, unchecked=True, why=why)
        else:
            yield trial


def _as_typed(command: list[str]) -> str:
    needs_python = command[0].startswith("-") or command[0].endswith(".py")
    return shlex.join(["python", *command] if needs_python else command)


def _notes_on_runs(found: Found) -> list[str]:
    run = found.longer_run or found.original.run
    steps = counted(run.loop.steps, "step")
    if run.loop.steps < FEWEST_STEPS:
        return [f"It trains for only {steps}, which is too few to time."]
    ending = [f"As written, its training ends after {steps}: {run.error}"] if run.error else []
    if found.best.run.loop.uses_little_of_peak:
        ending.append(
            f"It uses only {percent(found.best.run.loop.flops_utilization or 0)} of the GPU's peak arithmetic."
        )
    return [*ending, *dict.fromkeys(map(_why_stopped, found.stops))]


def _why_stopped(stop: BaseException) -> str:
    if isinstance(stop, KeyboardInterrupt):
        return "It was interrupted, so more may be gained."
    if isinstance(stop, OutOfTime):
        return "The time ran out, so more may be gained: raise --minutes."
    if isinstance(stop, CannotCheck):
        return f"No fix could be checked, for a cause that is there even with no fix: {stop}."
    if isinstance(stop, TrialFailed):
        return f"It stopped early: a run that had worked before {stop}."
    where = traceback.extract_tb(stop.__traceback__)[-1]
    return f"It stopped early, on an error in StallWatch itself: {stop!r} at {where.filename}:{where.lineno}."
