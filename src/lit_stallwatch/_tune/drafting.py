"""Adds to a draft the fixes that make it faster: tried live where they can be switched, and otherwise in fresh runs."""

import math
from collections.abc import Callable
from dataclasses import replace

from lit_stallwatch._judge.failures import CannotCheck, TrialFailed
from lit_stallwatch._judge.judge import Judge
from lit_stallwatch._judge.live_judge import LiveJudge
from lit_stallwatch._judge.live_trial import LiveTrial
from lit_stallwatch._judge.runner import OutOfTime, Runner
from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._model.report import Effect
from lit_stallwatch._tune.candidates import Candidate, Diagnosed, asked_for, on_the_chance
from lit_stallwatch._tune.draft import Draft
from lit_stallwatch._tune.found import Found, why_no_gain
from lit_stallwatch._tune.together import WORKERS, Together
from lit_stallwatch._words import counted, duration, listed

_PROMISING_GAIN = 0.15  # a fix that should save this much is not dropped on one run's word
_LEAST_FRESH_GAIN = 0.05  # fresh runs of one form differ by more


class Drafting:
    """`draft` is the fastest so far. It stays if the time runs out."""

    def __init__(
        self,
        runner: Runner,
        judge: Judge,
        found: Found,
        tell: Callable[[str], None],
        allowed: tuple[Effect, ...],
        expect_checks: Callable[[], None],
    ) -> None:
        self._runner, self._judge, self._found, self._tell, self._allowed = runner, judge, found, tell, allowed
        self._expect_checks = expect_checks
        self.draft: Draft = found.best
        self.barred: set[object] = set()  # the `kind` of each fix that has failed a check
        self._tried_live: set[object] = set()
        self._tried_fresh: set[object] = set()

    def start_again(self, draft: Draft) -> None:
        """A fix that gained nothing may do so now, in place of one that has been barred."""
        self.draft, self._tried_live, self._tried_fresh = draft, set(), set()

    def add_all_but_compiling(self) -> None:
        """A large gain that needs a fresh run comes first: a sync may keep graphs off, and workers hide a slow line."""
        self.try_fresh([each for each in self._offered() if each.fades])
        self.try_fresh([each for each in self._offered() if _is_promising(each) and not each.is_switchable])
        self._try_live()
        self.add_what_findings_ask_for()

    def add_what_findings_ask_for(self) -> None:
        while self.draft.run and (offered := self._offered()):
            together = [each for each in offered if _is_priced(each)]
            is_worth_a_run = sum(each.predicted or 0 for each in together) >= _LEAST_FRESH_GAIN
            if not (group := together if is_worth_a_run else [each for each in offered if each not in together][:1]):
                return
            self.try_fresh(group)

    def compiling(self, draft: Draft) -> list[Candidate]:
        return [each for each in self._permitted(asked_for(self._diagnosed(draft))) if each.compiles]

    def _offered(self) -> list[Candidate]:
        """For a fresh run. What has been tried live is tried again only if the findings promise much."""
        return [
            each
            for each in self._permitted(asked_for(self._diagnosed(self.draft)))
            if not (each.compiles or each.kind in self._tried_fresh) and self.draft.plus(each)
            if _is_promising(each) or not any(fix.name in self._tried_live for fix in each.fixes)
        ]

    def _permitted(self, candidates: list[Candidate]) -> list[Candidate]:
        return [
            each
            for each in candidates
            if each.changes in self._allowed and not any(map(each.clashes_with, self.draft.fixes))
            if self.barred.isdisjoint([each.kind, *((fix.name,) for fix in each.fixes)])
        ]

    def _diagnosed(self, draft: Draft) -> Diagnosed:
        assert draft.run
        return Diagnosed(draft.variant, draft.run, self._found.script)

    def _try_live(self) -> None:
        before, offered = self._diagnosed(self.draft), self._offered_live()
        switchable = [each for each in offered if each.is_switchable]
        step_ms = before.run.step_ms
        if switchable:
            names = [fix.name for each in switchable for fix in each.fixes]
            self._tell(f"trying together, in one process: {listed(names, len(names))}")
            try:
                step_ms = self._choose_together(
                    before, switchable, [each for each in offered if not each.is_switchable]
                )
            except TrialFailed as failure:
                self._tell(f"with fixes switched on and off, the script {failure}. They get fresh runs")
                self._tried_live = set()
                self.try_fresh([each for each in switchable if not each.has(WORKERS) and self.draft.plus(each)])
                return
        try:  # a longer run than the first, which may reach the end of an epoch
            self._tell("running it with those that pay" if self.draft.run is None else "running it for longer")
            if self.draft.fixes:
                self._expect_checks()
            self.draft = self._run(self.draft, step_ms)
        except TrialFailed:
            if self.draft.run:
                raise

    def _run(self, draft: Draft, step_ms: float) -> Draft:
        """Where a value that was changed at its origin misses its loader, it is written in the loader's call."""
        run = self._runner.trial(draft.variant, step_ms, may_be_slow=draft.compiles)
        if not draft.variant.has_missed(run.record.layout, self._found.original.run.record.layout):
            return replace(draft, run=run)
        if not draft.follows_values:
            raise TrialFailed("doesn't set the training's loader alone")
        return self._run(draft.with_only(draft.fixes, follows_values=False), step_ms)

    def _offered_live(self) -> list[Candidate]:
        """A finding's own candidate has a prediction, and may ask for more workers than there are cores."""
        diagnosed = self._diagnosed(self.draft)
        asked = asked_for(diagnosed)
        settings = [each for each in asked if each.is_switchable and each.finding.kind == "setting"]
        offered = {each.kind: each for each in on_the_chance(diagnosed)}
        for each in settings:
            offered[each.kind] = each.advising(**offered.get(each.kind, each).finding.advised)
        if workers := offered.get((WORKERS,)):
            most = max(each.finding.advised.get(WORKERS, 0) for each in (workers, *asked))
            offered[workers.kind] = workers.advising(num_workers=most)
        return [each for each in self._permitted(list(offered.values())) if each.kind not in self._kinds_in_draft()]

    def _kinds_in_draft(self) -> set[object]:
        return {each.kind for each in self.draft.fixes}

    def _choose_together(self, before: Diagnosed, offered: list[Candidate], with_workers: list[Candidate]) -> float:
        """Returns the step with those that it has added. `with_workers` are added along with more workers."""
        written = [each for each in offered if (change := each.change_of(before.variant)) and not change.to_set]
        loader = before.run.evidence and before.run.evidence.times.entry.loader
        self._tried_live |= {fix.name for each in offered for fix in each.fixes}
        with LiveTrial(self._runner, before.variant) as trial:
            together = Together(LiveJudge(trial, before.run.step_ms), loader.workers if loader else None)
            try:
                together.choose(written, [each for each in offered if each not in written])
            except OutOfTime:
                self._write_down(together, with_workers)
                raise
        self._write_down(together, with_workers)
        return together.step_ms

    def _write_down(self, together: Together, with_workers: list[Candidate]) -> None:
        for candidate, turns, why_dropped in sorted(together.verdicts.values(), key=lambda it: it.candidate.intrusion):
            if candidate.has(WORKERS) and not why_dropped:
                both = (candidate.joined_by(other) for other in with_workers)
                candidate = next((it for it in both if it.kind not in self.barred and self.draft.plus(it)), candidate)
            saving, step_ms = (turns.saving, turns.after_ms) if turns else (None, None)
            why = why_dropped or f"{saving:.0%} less time than without it"
            if self._note(candidate, saving, step_ms, why, pays=not why_dropped):
                if draft := self.draft.plus(candidate):
                    self.draft = draft
                else:
                    self._note(candidate, saving, step_ms, "it can't be written beside the others", pays=False)

    def try_fresh(self, group: list[Candidate], *, onto: Draft | None = None) -> None:
        """Together, and one by one if that fails. They are written `onto` another draft, if one is given."""
        base, draft = self.draft, onto or self.draft
        self._tried_fresh |= {each.kind for each in group}
        for candidate in group:
            draft = (not any(map(candidate.clashes_with, draft.fixes)) and draft.plus(candidate)) or draft
        if not (group := [each for each in group if each in draft.fixes]):
            return
        self._tell(f"trying {listed([each.title for each in group], len(group))}")
        assert base.run
        timing, why_dropped = Timing([base.run]), ""
        try:
            draft = self._run(draft, timing.before_ms)
            why_dropped = self._why_not_faster(draft, group, timing)
        except TrialFailed as failure:
            if self._finds_own_error():
                self.try_fresh(group, onto=onto)
                return
            if len(group) > 1:
                for candidate in group:
                    self.try_fresh([candidate])
                return
            why_dropped = f"it {failure}"
        saving, step_ms = (timing.saving, timing.after_ms) if timing.after else (None, None)
        why = why_dropped or f"{saving:.0%} less time"
        if not why_dropped and (len(group) > 1 or group[0].fades):
            why += " at first, which fades" if group[0].fades else ", with the others of its trial"
        once_ms = timing.added_start_up_ms(compiles=True) if group[0].compiles and not why_dropped else 0
        pays_after_steps = timing.steps_to_pay_off(once_ms) if once_ms else None
        if pays_after_steps:
            why += f"; it costs {duration(once_ms)} once, and has paid after {counted(pays_after_steps, 'step')}"
            if pays_after_steps > (base.run.record.length.planned_steps or math.inf):
                why = why_dropped = f"{why}, which is more than the run has"
        are_kept = [self._note(each, saving, step_ms, why, pays=not why_dropped) for each in group]
        if pays_after_steps:
            self._found.note_cost(group[0], once_ms, pays_after_steps)
        self.draft = replace(draft, run=timing.after[-1]) if all(are_kept) else replace(base, run=timing.before[-1])

    def _finds_own_error(self) -> bool:
        """The original's first run may have been too short to reach one. Once it is known, it fails no trial."""
        if self._found.longer_run or self.draft.fixes:
            return False
        try:
            self._found.longer_run = self._runner.trial(self._found.original.variant, self._found.original.run.step_ms)
        except TrialFailed as failure:
            raise CannotCheck(f"it {failure}") from None
        return bool(self._found.longer_run.error)

    def _why_not_faster(self, draft: Draft, group: list[Candidate], timing: Timing) -> str:
        first = draft.run
        assert first

        def screen() -> bool:
            is_expected = all(map(_is_priced, group))
            return self._judge.screen(
                self.draft.variant, draft.variant, timing, is_expected=is_expected, may_be_slow=draft.compiles
            )

        timing.after.append(first)
        if group[0].compiles and first.loop.operators and not first.is_compiled:
            return "torch compiled nothing"
        if screen():
            return ""
        if len(timing.after) == 1 and any(map(_is_promising, group)):  # its only run may have met a busy moment
            timing.after[:] = [self._runner.trial(draft.variant, timing.before_ms, may_be_slow=draft.compiles)]
            if screen():
                return ""
        return why_no_gain(timing.saving)

    def _note(self, candidate: Candidate, saving: float | None, step_ms: float | None, why: str, *, pays: bool) -> bool:
        trial = self._found.note_trial(candidate, saving, step_ms, why, pays=pays)
        self._tell(f"{'pays' if trial.kept else trial.verdict}: {trial.title}: {trial.why}")
        return trial.kept


def _is_priced(candidate: Candidate) -> bool:
    """Its saving has been predicted, and a patch can hold it."""
    change = candidate.change_of(candidate.found_in.variant)
    return bool(candidate.predicted and not candidate.is_ceiling and change and not change.to_set)


def _is_promising(candidate: Candidate) -> bool:
    return (candidate.predicted or 0) >= _PROMISING_GAIN and not (candidate.is_ceiling or candidate.compiles)
