"""The search, on made-up trials whose step times follow from the source that they are given."""

import dataclasses
import itertools
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._judge import judge
from lit_stallwatch._judge.failures import TimedOut, TrialFailed
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.sameness import Sameness
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Finding, Loop, Results, Run, Site
from lit_stallwatch._model.script_layout import Layout
from lit_stallwatch._model.tuning import Left, Trial, Tuning
from lit_stallwatch._report.tuning import tuning_text
from lit_stallwatch._script.trial.record import Behaviour, Length, Stage, TrialRecord
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune import search
from lit_stallwatch._tune.drafting import Drafting
from lit_stallwatch._tune.outcome import conclude

SAME = Sameness(True, "", ["the gradients"])


class Fix:
    """Its line is `name = False`, and the edit makes that True."""

    def __init__(
        self,
        name,
        factor,
        *,
        predicted_ms=30,
        changes="numerics",
        hidden_by=None,
        once_ms=0,
        does=None,
        breaks=None,
        sameness=SAME,
        rounds=False,
    ):
        vars(self).update(locals())


class FakeTrials:
    """Each run takes 10 s of a clock of its own."""

    script, loop, files, close, has_room = [], None, SimpleNamespace(folder=""), list, False
    expect = expect_original = forget_expected = lambda *_, **__: None

    def __init__(self, fixes, drift, planned_steps):
        self.length = Length(planned_steps)
        self.fixes, self.drift, self.now, self.path = fixes, itertools.cycle(drift), 0, str(Path("train.py").resolve())
        Path(self.path).write_text("".join(f"{fix.name} = False\n" for fix in fixes))

    def run(self, variant, steps, limit_s, *, rehearsal=None, **_):
        if rehearsal:
            return self.rehearse(variant)
        self.now += min(10, limit_s)
        if limit_s < 10:
            raise TimedOut("had not ended")
        made = [fix for fix in self.fixes if f"{fix.name} = True" in variant.text(self.path)]
        step_ms = 100 * next(self.drift)
        for fix in made:
            step_ms *= fix.factor
            if fix.does:
                fix.does()
        showing = [fix for fix in self.fixes if fix not in made and fix.hidden_by in (None, *(f.name for f in made))]
        loop = Loop(steps=steps, step_ms=step_ms, verdict="unknown", hidden_data_wait_ms=None, breakdown_ms={})
        results = Results(
            run=Run(world_size=2),
            loops={"train": loop},
            findings=list(map(self.finding, showing)),
            run_time_ms={"start_up": 8000 + sum(fix.once_ms for fix in made)},
        )
        return Measured(results, TrialRecord("", None, True, Behaviour(), Layout([self.path]), length=self.length), 10)

    def compare(self, variant, *, exact, may_be_slow):
        """It takes no time."""
        made = [fix for fix in self.fixes if f"{fix.name} = True" in variant.text(self.path)]
        if exact and any(fix.rounds for fix in made):
            return Sameness(False, "it rounds otherwise", [])
        return next((fix.sameness for fix in made if not fix.sameness.same), SAME)

    def rehearse(self, variant):
        """It takes no time."""
        broken = {fix.breaks for fix in self.fixes if f"{fix.name} = True" in variant.text(self.path)}
        passed = frozenset({Stage.EPOCH_END, Stage.VALIDATION} - broken)
        return Measured(Results(), TrialRecord("", None, True, Behaviour(), Layout()), 0, passed=passed)

    def finding(self, fix):
        line, text = self.fixes.index(fix) + 1, f"{fix.name} = "
        site = Site(
            file=self.path, line=line, text=text + "False", replacement=text + "True", fix="", changes=fix.changes
        )
        words = {"subject": fix.name, "title": fix.name, "message": "", "fix": "Do it."}
        return Finding(
            kind="setting",
            severity="warning",
            loop="train",
            saved_ms=fix.predicted_ms,
            saving=0.3,
            sites=[site],
            **words,
        )


@pytest.fixture
def tune(monkeypatch):
    def run(*fixes, drift=(1,), limit_s=6000, exact=False, planned_steps=None):
        trials = FakeTrials(fixes, drift, planned_steps)
        monkeypatch.setattr(judge, "Reference", lambda *_: trials)
        trials.runner = Runner(trials, limit_s, lambda: trials.now)
        found = search.search(trials.runner, lambda _: None, exact=exact)
        tuning = conclude(found, Path("a.patch"))
        assert trials.now <= limit_s and Path("a.patch").exists() == bool(tuning.patch)
        return tuning

    return run


def verdicts(tuning):
    return [(trial.title, trial.kept or trial.why) for trial in tuning.trials]


def fail(error):
    raise error


@pytest.mark.parametrize(("factor", "is_said"), [(0.02, True), (0.1, False)])
def test_it_says_where_its_own_timing_hides_some_of_the_gain(tune, factor, is_said):
    assert ("Timing adds about 0.1 ms" in tuning_text(tune(Fix("a", factor)))) == is_said


@pytest.mark.parametrize(
    ("fix", "why"),
    [
        (Fix("a", 1), "no gain"),
        (Fix("a", 1.2), "it is slower"),
        (Fix("a", 0.5, does=lambda: fail(TrialFailed("failed: OutOfMemoryError"))), "it failed: OutOfMemoryError"),
        (Fix("a", 0.5, does=lambda: fail(TimedOut("had not ended after 80 s"))), "it had not ended after 80 s"),
        (Fix("a", 0.5, sameness=Sameness(False, "b differs", [])), "it changes the training: b differs"),
        (Fix("a", 0.5, sameness=Sameness(None, "no step", [])), "it may change the training: no step"),
    ],
)
def test_a_fix_is_dropped_with_its_reason(tune, fix, why):
    tuning = tune(fix)

    assert (tuning.trials[0].why[: len(why)], tuning.saving, tuning.patch, tuning.left) == (why, 0, None, [])


@pytest.mark.parametrize(("changes", "is_kept"), [("numerics", True), ("nothing", False)])
def test_only_a_fix_that_changes_numerics_may_change_the_rounding(tune, changes, is_kept):
    tuning = tune(Fix("a", 0.5, changes=changes, rounds=True))

    assert (tuning.trials[0].kept, tuning.checked) == (is_kept, SAME.checked if is_kept else [])


@pytest.mark.parametrize("drift", [(1, 1, 1, 0.85, 0.85, 0.85, 0.85, 0.85, 0.85), (1, 1.1, 1.15, 0.95, 0.9)])
def test_a_host_that_drifts_gives_no_gain(tune, drift):
    assert tune(Fix("a", 1), drift=drift).patch is None


@pytest.mark.parametrize(("predicted_ms", "verdict"), [(30, True), (10, "it is slower")])
def test_a_promising_fix_outlives_one_run_on_a_busy_host(tune, predicted_ms, verdict):
    tuning = tune(Fix("a", 0.7, predicted_ms=predicted_ms), drift=(1, 1, 1, 2, *[1] * 20))

    assert verdicts(tuning) == [("a", verdict)]


@pytest.mark.parametrize(
    ("last_runs", "speed_up", "note"),
    [
        ((1, 1.05, 1, 1.05, 1, 1.05, 9, 9), 1.9, None),
        ((0.92, 1, 0.92, 1, 1.08, 1, 1.08, 1, 1, 1, 9, 9), 2.0, "1.84x to 2.16x"),
        ((1, 1.25, 1, 0.8, 1, 1.15, 1, 0.8, 1, 1, 9, 9), 2.0, "1.60x to 2.50x"),
    ],
    ids=["steady", "two agree by chance", "unsteady"],
)
def test_the_last_runs_go_on_until_they_agree_and_their_spread_is_told(tune, last_runs, speed_up, note):
    tuning = tune(Fix("a", 0.5), drift=(1, 1, 1, 1, *last_runs))

    assert tuning.before_ms / tuning.after_ms == pytest.approx(speed_up, abs=0.01)
    assert [note in each for each in tuning.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("speed_ups", "verdict"),
    [
        ((0.96, 1.10, 1.02, 1.10, 1.05), "fresh runs showed no gain beyond the noise"),
        ((1.02, 1.30, 1.25, 1.35, 1.30), True),
        ((1.10, 3.00, 1.10, 1.10, 1.10), True),
    ],
)
def test_a_gain_that_the_last_runs_cannot_tell_from_noise_gets_no_patch(tune, speed_ups, verdict):
    last_runs = [drift for speed_up in speed_ups for drift in (1, 2 / speed_up)]

    tuning = tune(Fix("a", 0.5), drift=(1, 1, 1, 1, *last_runs))

    assert (verdicts(tuning), tuning.confirmed) == ([("a", verdict)], verdict is True)


@pytest.mark.parametrize("factor", [0.5, 1])
def test_a_patch_with_cuda_graphs_says_what_a_trial_cannot_show(tune, monkeypatch, factor):
    finding = FakeTrials.finding
    monkeypatch.setattr(FakeTrials, "finding", lambda *args: replace(finding(*args), advised={"cuda_graphs": True}))

    assert ("overwrites the outputs" in " ".join(tune(Fix("compile", factor)).notes)) == (factor < 1)


def test_only_what_is_allowed_is_tried_and_the_rest_is_left(tune):
    fixes = Fix("exact", 0.5, changes="nothing"), Fix("rounds", 0.5), Fix("trains", 0.5, changes="training")

    tuning = tune(*fixes, exact=True)

    assert verdicts(tuning) == [("exact", True)]
    assert [(left.title, left.place) for left in tuning.left] == [("rounds", "train.py:2"), ("trains", "train.py:3")]


@pytest.mark.parametrize(("in_use", "verdict"), [(["compile"], True), ([], "torch compiled nothing")])
def test_a_gain_is_not_put_down_to_compiling_that_did_not_happen(tune, monkeypatch, in_use, verdict):
    monkeypatch.setattr(sys.modules[__name__], "Loop", partial(Loop, operators=["linear"], settings_in_use=in_use))

    assert verdicts(tune(Fix("compile", 0.9))) == [("compile", verdict)]


def test_a_patch_that_fails_in_its_last_run_is_not_called_confirmed(tune):
    runs = itertools.count(1)
    tuning = tune(Fix("fix", 0.8, does=lambda: SAME if next(runs) < 4 else fail(TrialFailed("was killed"))))

    assert (next(runs), tuning.confirmed) == (5, False) and "was killed" in tuning.notes[0]


def test_fixes_that_are_priced_share_a_trial_and_uncover_the_next(tune):
    tuning = tune(Fix("small", 0.9, predicted_ms=16), Fix("large", 0.5), Fix("later", 0.8, hidden_by="large"))

    assert verdicts(tuning) == [("large", True), ("small", True), ("later", True)]
    assert (tuning.saving, tuning.after_ms, tuning.confirmed) == (pytest.approx(0.64), pytest.approx(36), True)
    assert [round(trial.measured, 2) for trial in tuning.trials] == [0.55, 0.55, 0.2]
    assert "2.78x faster" in (text := tuning_text(tuning)) and "on 2 ranks" in text
    assert text.endswith("Next: git apply a.patch")


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"sameness": Sameness(False, "b differs", [])}, "it changes the training: b differs"),
        ({"breaks": Stage.VALIDATION}, "in a rehearsal, it fails at a validation"),
        ({"does": lambda: fail(TrialFailed("was killed"))}, "it was killed"),
    ],
)
def test_the_one_fix_at_fault_is_found_and_the_others_stay(tune, place, fault, why):
    tuning = tune(*(Fix(f"fix{each}", 0.7, **fault if each == place else {}) for each in range(4)))

    assert dict(verdicts(tuning)) == {f"fix{each}": why if each == place else True for each in range(4)}
    assert len(tuning.trials) == 4
    assert (tuning.after_ms, Path("a.patch").read_text().count("= True")) == (pytest.approx(34.3), 3)
    assert tuning.rehearsed == ["the end of an epoch", "a validation"]


def test_no_fix_is_blamed_where_the_script_itself_cannot_be_checked(tune, monkeypatch):
    monkeypatch.setattr(FakeTrials, "compare", lambda *_, **__: Sameness(None, "no update was seen", []))

    tuning = tune(Fix("a", 0.5), Fix("b", 0.5))

    assert ([each.verdict for each in tuning.trials], tuning.patch) == (["not yet", "not yet"], None)
    assert "even with no fix: it may change the training: no update was seen" in tuning.notes[0]


def test_no_fix_is_blamed_for_an_error_that_the_script_gets_to_by_itself(tune, monkeypatch):
    def fails_later(trials, variant, steps, *args, **options):
        return run(trials, variant, steps, *args, **options) if next(runs) < 2 else fail(TrialFailed("failed: typo"))

    run, runs = FakeTrials.run, itertools.count()
    monkeypatch.setattr(FakeTrials, "run", fails_later)

    tuning = tune(Fix("a", 0.5), Fix("b", 0.5))

    assert tuning.trials == [] and tuning.notes[0].endswith("even with no fix: it failed: typo.")


def test_a_fix_is_tried_again_where_its_error_is_the_end_of_the_scripts_own_training(tune, monkeypatch):
    def ends_in_an_error(trials, variant, steps, *args, **options):
        number, measured = next(runs), run(trials, variant, steps, *args, **options)
        if number == 2:
            raise TrialFailed("failed: typo")
        return dataclasses.replace(measured, error="typo") if number == 3 else measured

    run, runs = FakeTrials.run, itertools.count()
    monkeypatch.setattr(FakeTrials, "run", ends_in_an_error)

    tuning = tune(Fix("a", 0.5))

    assert (verdicts(tuning), tuning.notes[0]) == ([("a", True)], "As written, its training ends after 40 steps: typo")


def test_fixes_that_have_failed_together_are_not_said_to_pay_when_the_search_is_cut_off(tune, monkeypatch):
    answers = iter([Sameness(False, "b differs", [])] * 2)
    monkeypatch.setattr(FakeTrials, "compare", lambda *_, **__: next(answers, None) or fail(KeyboardInterrupt()))

    tuning = tune(*(Fix(f"fix{each}", 0.7) for each in range(3)))

    assert [(each.title, each.verdict) for each in tuning.trials if "b differs" in each.why] == [
        ("fix0", "dropped"),
        ("fix1", "dropped"),
    ]


@pytest.mark.parametrize(("fixes", "has_room"), [(1, False), (4, False), (4, True)])
def test_a_script_that_fails_its_own_rehearsal_ends_the_search_at_once(tune, monkeypatch, fixes, has_room):
    rehearsed = []
    monkeypatch.setattr(FakeTrials, "has_room", has_room)
    monkeypatch.setattr(FakeTrials, "rehearse", lambda _, form: rehearsed.append(form) or fail(TrialFailed("hung")))

    tuning = tune(*(Fix(f"fix{each}", 0.7) for each in range(fixes)))

    assert [each.verdict for each in tuning.trials] == ["not yet"] * fixes
    assert [form.differs for form in rehearsed] == [False, False]  # hurried, and then at its own pace
    assert " ".join(tuning_text(tuning).split()).count("even with no fix: in a rehearsal, it hung.") == 1


@pytest.mark.parametrize("name", ["compile", "fused"])
@pytest.mark.parametrize(("planned_steps", "has_patch"), [(1000, False), (10_000, True), (None, True)])
def test_no_patch_makes_the_whole_run_slower(tune, name, planned_steps, has_patch):
    tuning = tune(Fix(name, 0.5, once_ms=90_000), planned_steps=planned_steps)

    assert bool(tuning.patch) == has_patch
    assert ("The whole run of 10,000 steps" in tuning_text(tuning)) == (planned_steps == 10_000)
    assert ("has paid after 1,800 steps" in " ".join(tuning.notes)) == (planned_steps is None)


def test_compiling_is_charged_its_first_start_though_later_runs_find_a_cache(tune):
    delays_ms = iter([15_000])
    fix = Fix("compile", 0.75, does=lambda: setattr(fix, "once_ms", next(delays_ms, 0)))

    assert [(trial.kept, trial.pays_after_steps) for trial in tune(fix).trials] == [(True, 600)]


def test_the_time_limit_leaves_a_checked_and_confirmed_patch(tune):
    tuning = tune(Fix("first", 0.5), Fix("second", 0.5, predicted_ms=10), limit_s=75)

    assert (verdicts(tuning), tuning.confirmed, tuning.saving) == ([("first", True)], True, 0.5)
    assert "raise --minutes" in tuning.notes[0]


def test_ctrl_c_leaves_the_best_patch_that_has_been_checked(tune):
    def interrupted(name):
        return tune(Fix("first", 0.5), Fix(name, 0.5, predicted_ms=10, does=lambda: fail(KeyboardInterrupt())))

    unchecked, checked = interrupted("second"), interrupted("compile")

    assert (unchecked.patch, "before it was checked" in unchecked.trials[0].why) == (None, True)
    assert unchecked.trials[0].verdict == "not yet" and "no patch yet: some fixes pay" in tuning_text(unchecked)
    assert (checked.patch, checked.saving) == ("a.patch", 0.5)
    assert "not confirmed by fresh runs" in " ".join(tuning_text(checked).split())


def test_an_error_of_our_own_is_told_and_leaves_the_patch_that_has_been_checked(tune):
    tuning = tune(Fix("first", 0.5), Fix("compile", 0.5, does=lambda: fail(KeyError("x"))))

    assert (tuning.saving, tuning.confirmed) == (0.5, True)
    assert "error in StallWatch itself: KeyError('x')" in tuning.notes[0]


@pytest.mark.parametrize(
    ("predicted", "measured", "is_fast"), [(None, 0.01, True), (0.2, 0.01, False), (None, 0.4, False)]
)
def test_a_trial_on_the_chance_that_gains_nothing_leaves_a_script_fast(predicted, measured, is_fast):
    trial = Trial(title="Fused", changes="numerics", predicted=predicted, measured=measured, kept=False, why="")

    assert ("already fast" in tuning_text(Tuning(trials=[trial]))) == is_fast


def test_a_script_that_is_fast_is_told_so(tune):
    assert "already fast" in tuning_text(tune())


def test_one_that_uses_little_of_the_gpu_is_not(tune, monkeypatch):
    monkeypatch.setitem(globals(), "Loop", partial(Loop, flops_utilization=0.04))
    text = tuning_text(tune())

    assert "only 4.0% of the GPU's peak" in text and "already fast" not in text


def test_a_trial_is_shown_against_the_step_that_it_was_timed_beside():
    trial = Trial(title="TF32", changes="numerics", predicted=None, measured=-0.225, step_ms=9.8, kept=False, why="")

    assert "8.0 ms -> 9.8 ms" in tuning_text(Tuning(before_ms=10, trials=[trial]))


@pytest.mark.parametrize(
    ("busy", "planned_steps", "compiles"), [(0.9, None, True), (0.5, None, False), (0.9, 10_000, False)]
)
def test_compiling_follows_graphs_only_in_a_long_run_whose_gpu_is_busy(
    tune, monkeypatch, busy, planned_steps, compiles
):
    monkeypatch.setitem(globals(), "Loop", partial(Loop, device_busy=busy))
    monkeypatch.setattr(type(fix_named("graphed")), "needs_fresh_process", True)

    tuning = tune(Fix("graphed", 0.5), Fix("compile", 0.3), planned_steps=planned_steps)

    assert [trial.title for trial in tuning.trials if trial.kept] == ["compile" if compiles else "graphed"]


def test_beside_graphs_that_gain_much_only_one_way_to_compile_is_tried(tune, monkeypatch):
    monkeypatch.setitem(globals(), "Loop", partial(Loop, device_busy=0.9))
    monkeypatch.setattr(type(fix_named("graphed")), "needs_fresh_process", True)

    compiling, try_fresh, tried = Drafting.compiling, Drafting.try_fresh, []
    monkeypatch.setattr(Drafting, "compiling", lambda *args: 2 * compiling(*args))
    monkeypatch.setattr(
        Drafting, "try_fresh", lambda it, group, **on: tried.extend(group) or try_fresh(it, group, **on)
    )

    def ways_tried(graphs_leave):
        tried.clear()
        tune(Fix("graphed", graphs_leave), Fix("compile", 1))
        return sum(each.compiles for each in tried)

    assert (ways_tried(0.5), ways_tried(0.85)) == (1, 2)


def test_an_unconfirmed_figure_leaves_out_a_gain_that_fades(tune):
    fixes = Fix("cudnn_attention", 0.1), Fix("a", 0.5), Fix("compile", 0.5, does=lambda: fail(KeyboardInterrupt))

    tuning = tune(*fixes)

    assert (tuning.confirmed, tuning.before_ms, tuning.after_ms) == (False, 10, 5)


def test_the_last_of_the_time_goes_to_checking_a_first_patch_and_not_to_confirming_it(tune, monkeypatch):
    def compare(trials, *_, **__):
        for _ in range(5):
            trials.runner.run(Variant())
        return SAME

    monkeypatch.setattr(FakeTrials, "compare", compare)

    tuning = tune(Fix("a", 0.5), limit_s=100)

    assert (verdicts(tuning), tuning.confirmed) == ([("a", True)], False)


def test_a_place_that_a_title_has_is_not_said_again():
    left = Left(title="Graph breaks, at model.py:7", place="/far/model.py:7", saving=0.1, is_ceiling=False, fix="Go.")

    assert tuning_text(Tuning(left=[left])).count("model.py:7") == 1


@pytest.mark.parametrize("slowness", [1, 2])
def test_fresh_runs_that_are_far_slower_than_the_first_are_explained(tune, slowness):
    tuning = tune(Fix("a", 0.5), drift=(1, 1, 1, 1, *[slowness] * 10))

    assert tuning.notes == ["The machine has slowed down: in the first run, a step took 100 ms."] * (slowness > 1)


def test_a_value_that_a_later_fix_changes_again_is_not_shown_as_the_last_word(tune, monkeypatch):
    finding, workers = FakeTrials.finding, {"a": 2, "b": 4}
    monkeypatch.setattr(
        FakeTrials, "finding", lambda it, fix: replace(finding(it, fix), advised={"n": workers[fix.name]})
    )

    first, second = tune(Fix("a", 0.5), Fix("b", 0.6, hidden_by="a")).trials

    assert first.why.endswith("a later fix makes that n=4") and "later" not in second.why
