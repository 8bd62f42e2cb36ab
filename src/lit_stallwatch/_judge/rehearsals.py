"""Rehearses a form of the script through what a timed trial doesn't reach, and sets that against the original."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace as replace_fields

from lit_stallwatch._judge import sameness
from lit_stallwatch._judge.failures import CannotCheck, TrialFailed
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._script.trial.record import Rehearsal, Stage
from lit_stallwatch._script.trial.rehearsal import EPOCH_BATCHES
from lit_stallwatch._source.sources import Sources
from lit_stallwatch._source.variant import Variant, is_editable
from lit_stallwatch._words import listed

_MOST_STEPS = 5 * EPOCH_BATCHES  # so that work which is done every few epochs comes twice
_RESUMES = re.compile(r"resume(_from)?(_checkpoint|_ckpt|_path|_training)?")  # the name of a flag's value
_THE_SCRIPTS_OWN = (Stage.EPOCH_END, Stage.VALIDATION, Stage.CHECKPOINT, Stage.RESUMING)


class Rehearsals:
    """`first` is a run of the original."""

    def __init__(self, runner: Runner, original: Variant, first: Measured) -> None:
        self._runner, self._original, self._layout = runner, original, first.record.layout
        self._first = first
        sources = Sources({path: original.text(path) for path in self._layout.files if is_editable(path)})
        uses_safetensors = first.record.framework == "transformers" or bool(sources.strict_safetensors_save())
        self._plan = Rehearsal(True, sources.may_resume, uses_safetensors, folder=runner.trials.files.folder)

    def rehearse(self, variant: Variant, trial: Measured, *, may_be_slow: bool = False) -> frozenset[Stage]:
        """Returns the stages that it has passed, and raises `TrialFailed`. `trial` is a timed run of the same form."""
        as_written, arguments = self.as_written
        run = self._rehearse(variant, self._plan, arguments, may_be_slow=may_be_slow)
        if missed := [stage.value for stage in Stage if stage in as_written.passed - run.passed]:
            raise TrialFailed(f"fails at {listed(missed)}" + (f": {run.error}" if run.error else ""))
        # What differs in the original's rehearsal too is the script's own doing.
        if lost := sorted(_changed_settings(trial, run) - _changed_settings(self._first, as_written)):
            raise TrialFailed(f"is undone by resuming from an earlier checkpoint, which changes {listed(lost)}")
        if not sameness.losses_agree(run.record.first_losses, as_written.record.first_losses):
            raise TrialFailed("gives other losses after resuming from an earlier checkpoint")
        return run.passed

    def expect_original(self) -> None:
        self._expect(self._original, replace_fields(self._plan, saves_state=True), None)

    def expect(self, variant: Variant) -> None:
        arguments = self._afresh[1]
        self._expect(variant, self._plan, arguments)

    @cached_property
    def as_written(self) -> tuple[Measured, tuple[str, ...] | None]:
        """The original's rehearsal, and the arguments with which it resumes by itself, if it does."""
        fresh, arguments = self._afresh
        if arguments is not None:
            with suppress(TrialFailed):  # the arguments were only a guess
                resumed = self._rehearse(self._original, self._plan, arguments)
                if resumed.passed >= fresh.passed | {Stage.RESUMING}:
                    return resumed, arguments
        self._afresh = fresh, None
        return fresh, None

    @cached_property
    def _afresh(self) -> tuple[Measured, tuple[str, ...] | None]:
        """The original's first rehearsal, and the arguments with which it may resume from that."""
        try:
            fresh = self._rehearse(self._original, replace_fields(self._plan, saves_state=True), None)
        except TrialFailed:  # it can't be hurried, or its validation takes too long
            self._plan = replace_fields(self._plan, hurries=False)
            try:
                fresh = self._rehearse(self._original, replace_fields(self._plan, saves_state=True), None)
            except TrialFailed as failure:
                raise CannotCheck(f"in a rehearsal, it {failure}") from None
        if not self._plan.loads_optimizers or Stage.CHECKPOINT not in fresh.passed or Stage.RESUMING in fresh.passed:
            return fresh, None
        self._runner.trials.files.set_outputs_apart()
        self._expect(self._original, self._plan, arguments := self._arguments_to_resume(fresh.record.checkpoint))
        return fresh, arguments

    def _arguments_to_resume(self, checkpoint: str | None) -> tuple[str, ...]:
        """Empty for a script that has no flag for it, and so may resume from what it finds."""
        flag = next((flag for name, flag in self._layout.flags.items() if _RESUMES.fullmatch(name)), None)
        if not flag or (flag.takes_value and not checkpoint):
            return ()
        is_one_of_several = Path(checkpoint or "").parent.name.startswith("checkpoint-")  # as a Trainer's files are
        value = str(Path(checkpoint or "").parent) if is_one_of_several else checkpoint or ""
        return (flag.names[-1], value) if flag.takes_value else (flag.names[-1],)

    def _rehearse(
        self, variant: Variant, plan: Rehearsal, resumes_with: tuple[str, ...] | None, *, may_be_slow: bool = False
    ) -> Measured:
        return self._runner.run(**self._run_of(variant, plan, resumes_with), may_be_slow=may_be_slow)

    def _expect(self, variant: Variant, plan: Rehearsal, resumes_with: tuple[str, ...] | None) -> None:
        self._runner.expect(**self._run_of(variant, plan, resumes_with))

    def _run_of(self, variant: Variant, plan: Rehearsal, resumes_with: tuple[str, ...] | None) -> dict[str, Any]:
        step_files = {path for path, _ in self._layout.step_places if is_editable(path)} if plan.hurries else set()
        return {
            "form": replace(variant, arguments=(*variant.arguments, *(resumes_with or ()))),
            "steps": _MOST_STEPS,
            "resumes": resumes_with is not None,
            "step_files": sorted(step_files),
            "diagnoses": False,
            "rehearsal": plan,
        }


def _changed_settings(trial: Measured, rehearsal: Measured) -> set[str]:
    before, after = trial.record.speed_settings, rehearsal.record.speed_settings
    return {name for name in before if after.get(name, before[name]) != before[name]}


def not_rehearsed(passed: frozenset[Stage]) -> list[str]:
    return [stage.value for stage in _THE_SCRIPTS_OWN if stage not in passed]
