"""Judges a change to the user's files: one since a commit, or one in a patch."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._judge import forms
from lit_stallwatch._judge.failures import TimedOut, TrialFailed
from lit_stallwatch._judge.judge import Judge
from lit_stallwatch._judge.parked import Parked
from lit_stallwatch._judge.runner import FEWEST_STEPS, OutOfTime, Runner
from lit_stallwatch._judge.sameness import Sameness
from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._judge.trials import Measured, Trials
from lit_stallwatch._judge.whole_run import added_once_ms, no_surer_than_its_step, whole_run
from lit_stallwatch._model.verification import FormFigures, Verification
from lit_stallwatch._script.command import files_named_by
from lit_stallwatch._source import git_commit, unified_diff
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._words import counted, duration, listed, nearby

_OPENINGS = {True: "The same training", False: "Not the same training", None: "It may not be the same training"}


def verify(
    script: list[str], change: str | Path, limit_s: float, tell: Callable[[str], None], *, exact: bool
) -> Verification:
    """`change` is a git ref, or a patch's path. It raises `StallWatchError` where the forms can't be judged."""
    with ExitStack() as stack:
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stallwatch-")))
        before, after, changed = _forms(script, change, staging)
        tell(f"the two forms differ in {listed(list(map(nearby, changed)))}. Each is started a few times, contained.")
        both, parked = [], stack.enter_context(Parked())
        for form in (before, after):
            # Each has its own, as what one form has prepared, such as a tokenized dataset, must not serve the other.
            both.append(Trials(list(form.script), form.name, watched=changed, parked=parked))
            stack.callback(both[-1].discard)
        for path in (path for path in files_named_by(script) if path in changed and not both[0].is_overlaid(path)):
            raise StallWatchError(f"{nearby(path)} differs, and with no overlay {script[0]} can't be shown both forms.")
        runner = Runner(both[0], limit_s, others=both[1:], announce=tell)
        try:
            return _judge(runner, before, after, changed, tell, exact=exact)
        except OutOfTime:
            why = f"The time ran out at the form '{runner.latest.name}'. It hangs, or needs more --minutes."
            if runner.trials_of(runner.latest).runs:
                why = "The time ran out before the training was checked. Raise --minutes."
        except TrialFailed as failure:
            why = f"The form '{runner.latest.name}' {str(failure).rstrip('.')}."
            missing = [nearby(path) for path, file in runner.latest.stand_ins.items() if not file]
            if missing and runner.latest is before and not isinstance(failure, TimedOut):
                why += f" It lacks {listed(missing)}. Have git ignore what both forms need."
        raise StallWatchError(why)


def _forms(script: list[str], change: str | Path, staging: Path) -> tuple[Variant, Variant, list[str]]:
    if isinstance(change, Path):
        stand_ins = forms.really_different(unified_diff.files_with(change, staging))
        before, after = forms.two_forms(stand_ins, script, staging, ("unpatched", "patched"))
        identical = f"{change} changes nothing."
    else:
        stand_ins = forms.really_different(git_commit.files_at(change, Path.cwd(), staging))
        after, before = forms.two_forms(stand_ins, script, staging, ("working tree", change))
        identical = f"The working tree is the same as {change}. Name an earlier commit with --against."
    if not stand_ins:
        raise StallWatchError(identical)
    return before, after, sorted(stand_ins, key=lambda path: (not path.endswith(".py"), path))


def _judge(
    runner: Runner, before: Variant, after: Variant, changed: list[str], tell: Callable[[str], None], *, exact: bool
) -> Verification:
    old, new = runner.trials_of(before), runner.trials_of(after)
    first = runner.find_loop(before)
    runner.expect_runs_like(first)
    may_be_slow = first.is_compiled or forms.mentions_compiling(after, changed)
    loop = old.loop and forms.same_place(old.loop, before, after)
    runner.find_loop(after, may_be_slow=may_be_slow)
    new.loop = loop or new.loop
    judge = Judge(runner, before)
    sameness = judge.sameness(after, exact=exact, may_be_slow=may_be_slow)
    read = [nearby(path) for path in changed if path in {*old.read, *new.read, *files_named_by(old.script)}]
    if sameness.same is not False and not read:
        names = listed(list(map(nearby, changed)))
        raise StallWatchError(f"The script never used what changed: in a short run, it didn't read {names}.")
    tell(_why(sameness, ""))
    old.watched = new.watched = []
    old_run, new_run = (max(each.runs, key=lambda run: run.loop.steps) for each in (old, new))
    runner.usual_s += [old_run.took_s, new_run.took_s]
    new.loop = new_run.loop_place
    timing, notes = Timing(by_samples=True), old.notes() or new.notes()
    is_out_of_time = True
    with suppress(OutOfTime):
        judge.decide((before, old_run), (after, new_run), timing)
        is_out_of_time = False
    if not timing.after:
        return Verification(
            same=sameness.same,
            why=_why(sameness, "There was no time left to time it: raise --minutes."),
            checked=sameness.checked,
            files=read,
        )
    speed, doubt = timing.speed, ""
    if (steps := min(run.loop.steps for run in (*timing.before, *timing.after))) < FEWEST_STEPS:
        speed, doubt = None, f"It trains for only {counted(steps, 'step')}, which is too few to time."
    elif not speed and timing.saving_range and not is_out_of_time:
        doubt = "Its speed is unknown, as runs of one form differ too much. Try again when the machine is less busy."
    elif not speed:
        doubt = "The time ran out before its speed was known: raise --minutes."
    compiling_ms = _compiling_ms(old, new) if may_be_slow else 0.0
    whole = whole_run(timing, compiling_ms=compiling_ms) if speed else None
    if speed == "faster" and (once_ms := added_once_ms(timing, compiling_ms)) > 0:
        paid = counted(timing.steps_to_pay_off(once_ms), "step")
        notes.append(f"It costs {duration(once_ms)} once, and has made up for that after {paid}.")
    return Verification(
        before_ms=timing.before_ms,
        after_ms=timing.after_ms,
        saving=timing.saving,
        saving_range=timing.saving_range if speed else None,
        speed=speed,
        same=sameness.same,
        why=_why(sameness, doubt),
        checked=sameness.checked,
        files=read,
        before=_figures(old, timing.before, whole.before_ms if whole else None),
        after=_figures(new, timing.after, whole.after_ms if whole else None),
        notes=notes,
        whole_run=whole and no_surer_than_its_step(whole, timing),
    )


def _why(sameness: Sameness, doubt: str) -> str:
    return f"{_OPENINGS[sameness.same]}: {sameness.why}. {doubt}".rstrip()


def _compiling_ms(old: Trials, new: Trials) -> float:
    """The slowest start of each is the one that has filled the compiler's cache."""
    before, after = ([max(each.runs, key=lambda run: run.start_up_ms)] for each in (old, new))
    return Timing(before, after).added_start_up_ms(compiles=True)


def _figures(trials: Trials, runs: list[Measured], whole_run_ms: float | None) -> FormFigures:
    latest, start_up_ms = runs[-1], min(run.start_up_ms for run in runs)  # a busy host only ever delays a start
    parts = [part for part, ms in latest.loop.breakdown_ms.items() if ms is not None]
    return FormFigures(
        name=trials.name,
        runs_ms=[run.step_ms for run in runs],
        breakdown_ms={part: fmean(run.loop.breakdown_ms[part] or 0 for run in runs) for part in parts},
        samples=latest.samples,
        start_up_ms=start_up_ms,
        first_start_up_ms=trials.runs[0].start_up_ms,
        whole_run_ms=whole_run_ms,
        peak_memory_bytes=latest.record.peak_memory_bytes,
    )
