"""What `tune` has found, as text."""

from lit_stallwatch._model.tuning import Left, Trial, Tuning
from lit_stallwatch._report.phrases import wrapped
from lit_stallwatch._report.whole_run import whole_run_text
from lit_stallwatch._words import duration, file_name, listed, percent, plain

_SMALL_GAIN = 0.05


def tuning_text(tuning: Tuning) -> str:
    lines = [f"  As written, a step takes {duration(tuning.before_ms)}."] if tuning.before_ms else []
    for trial in tuning.trials:
        lines += _trial_lines(trial)
    if any(trial.step_ms for trial in tuning.trials):
        lines.append("  Each row is a trial of its own, which watching may slow, or ready batches speed up.")
    if inexact := [trial.title for trial in tuning.trials if trial.kept and trial.changes == "numerics"]:
        lines += wrapped(f"What can change rounding or random numbers: {listed(inexact, len(inexact))}.", 2, 4)
    if tuning.left:
        lines += [
            "",
            f"Left for you{', at their lines with the patch' if tuning.patch else ''}:",
            *(line for each in tuning.left for line in _left_lines(each)),
        ]
    lines.append("")
    for paragraph in (*tuning.notes, *_conclusion(tuning)):
        lines += wrapped(paragraph, 0)
    if tuning.apply_with:
        lines.append(f"Next: {tuning.apply_with}")
    if tuning.run_with:
        lines.append(f"{'Then' if tuning.apply_with else 'No file needs to change. Next'}, run: {tuning.run_with}")
    return "\n".join(map(plain, lines))


def _trial_lines(trial: Trial) -> list[str]:
    """Its step is given without it and with it, as they were timed in turns, beside the other fixes."""
    time = ""
    if trial.step_ms and trial.measured is not None:
        time = f"{duration(trial.step_ms / (1 - trial.measured))} -> {duration(trial.step_ms)}"
    return [f"  {trial.verdict:<9}{trial.title:<45}{time:>20}  {trial.place or ''}".rstrip(), *wrapped(trial.why, 11)]


def _left_lines(left: Left) -> list[str]:
    worth = "" if left.saving is None else ("up to " if left.is_ceiling else "") + percent(left.saving)
    place = f", at {left.place}" if left.place and file_name(left.place) not in left.title else ""
    return [f"  {worth:>9}  {left.title}{place}", *wrapped(left.fix, 13)]


def _was_a_chance_in_vain(trial: Trial) -> bool:
    """No finding had asked for it, and it gained nothing."""
    return trial.predicted is None and trial.measured is not None and trial.measured < _SMALL_GAIN


def _conclusion(tuning: Tuning) -> list[str]:
    if not ((tuning.patch or tuning.run_with) and tuning.before_ms and tuning.after_ms):
        if any(trial.unchecked for trial in tuning.trials):
            return ["There is no patch yet: some fixes pay, but the search ended before they were checked."]
        if any(trial.to_set for trial in tuning.trials):
            return ["There is no patch: what pays is set outside the source. Set it there, and tune again."]
        if tuning.trials and (tuning.left or tuning.notes or not all(map(_was_a_chance_in_vain, tuning.trials))):
            return ["There is no patch: no fix that was tried both paid and left the training the same."]
        if tuning.left or tuning.notes:
            return ["There is no patch: no fix was tried."]
        return ["There is no patch: the script is already fast, as far as StallWatch can tell."]
    ranks = f" on {tuning.ranks} ranks" if (tuning.ranks or 1) > 1 else " in one process"
    source = "confirmed by fresh runs" if tuning.confirmed else "in trials"
    doubt = "" if tuning.confirmed else " That is not confirmed by fresh runs."
    checked = f"These agree with the script as written: {listed(tuning.checked, len(tuning.checked))}."
    rehearsals = {"Rehearsed with the patch": tuning.rehearsed, "Not reached, so not rehearsed": tuning.not_rehearsed}
    speed_up, times = tuning.before_ms / tuning.after_ms, f"{duration(tuning.before_ms)} -> {duration(tuning.after_ms)}"
    gain = (
        f"{speed_up:.2f}x faster"
        if speed_up > 1
        else "Only the first batch of each shape is faster, and later ones not"
    )
    return [
        f"{gain}{ranks} ({times} a training step), {source}.{doubt}",
        *([whole_run_text(tuning.whole_run)] if tuning.whole_run else []),
        f"{checked if tuning.checked else 'No result could be checked.'} A short trial can't prove the final accuracy.",
        " ".join(f"{heading}: {listed(stages, len(stages))}." for heading, stages in rehearsals.items() if stages),
    ]
