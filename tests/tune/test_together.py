"""Choosing among fixes in a running job, whose steps are made up."""

import itertools
import random

import pytest
from projects import project_of, record_of

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.live_judge import LiveJudge
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.candidates import Candidate, Diagnosed
from lit_stallwatch._tune.together import Together

OF_THE_MODEL = ("tf32", "fused_optimizer", "graphed", "channels_last", "mixed_precision")
MOST_WORKERS = 15


class Job:
    """A step takes as long as the slowest of its launches, its kernels and its loader, which has two workers."""

    def __init__(self, launches_ms=1, kernels_ms=1, batch_ms=0, *, gains=None, slowness=(1,), breaks=()):
        vars(self).update(locals(), slowness=itertools.cycle(slowness), gains=gains or {})
        self.now, self.capture_s, self.captures, self.on = 0, 0, 0, {}

    def step_ms(self, block, cold_steps):
        on = block.fixes
        if any(name in on for name in self.breaks):
            raise TrialFailed("failed: RuntimeError")
        if "graphed" in on and on != self.on:
            self.now, self.captures = self.now + self.capture_s, self.captures + 1
        self.on = on
        launches_ms = self.launches_ms * (0.1 if "graphed" in on else 1)
        kernels_ms = self.kernels_ms * min((left for name, left in self.gains.items() if name in on), default=1)
        workers = on.get("num_workers", {}).get("num_workers", 2)
        loader_ms = 0 if block.has_ready_batches else self.batch_ms / workers
        return max(launches_ms, kernels_ms, loader_ms) * next(self.slowness)


def choose(job, names=(*OF_THE_MODEL, "num_workers", "pin_memory"), *, unwritten=(), source="pass"):
    """Each fix's verdict: True, or the number of workers, or why it was dropped."""
    found_in = Diagnosed(Variant(), Measured(Results(), record_of(project_of(source)), 1), [])

    def candidate(name):
        finding = Finding(kind="setting", title=name, message="", fix="", advised={name: MOST_WORKERS})
        return Candidate(found_in, finding, [fix_named(name)])

    together = Together(LiveJudge(job, 20, lambda: job.now), 2)
    together.choose(list(map(candidate, names)), list(map(candidate, unwritten)))
    return {
        each.fixes[0].name: verdict.why_dropped or each.finding.advised.get("num_workers", True)
        for each, verdict in together.verdicts.items()
    }


def kept(verdicts):
    return {name: verdict for name, verdict in verdicts.items() if not isinstance(verdict, str)}


def test_three_fixes_that_gain_nothing_alone_are_kept_together():
    job = Job(20, 20, 40, gains={"mixed_precision": 0.5})

    assert kept(choose(job)) == {"graphed": True, "mixed_precision": True, "num_workers": 6}
    assert [kept(choose(job, [name])) for name in ("graphed", "mixed_precision", "num_workers")] == [{}] * 3


@pytest.mark.parametrize(("with_tf32", "name"), [(0.5, "tf32"), (0.7, "mixed_precision")])
def test_of_two_that_gain_alike_the_less_intrusive_stays(with_tf32, name):
    assert kept(choose(Job(kernels_ms=20, gains={"tf32": with_tf32, "mixed_precision": 0.5}))) == {name: True}


def test_a_fix_that_crashes_is_blamed_alone():
    verdicts = choose(Job(20, breaks=["channels_last"]))

    assert (kept(verdicts), verdicts["channels_last"]) == ({"graphed": True}, "it failed: RuntimeError")


def test_a_script_that_fails_only_after_many_steps_is_started_again():
    class FailsLate(Job):
        blocks = itertools.count(1)

        def step_ms(self, block, cold_steps):
            if next(self.blocks) == 4:
                raise TrialFailed("failed: the loss is NaN")
            return super().step_ms(block, cold_steps)

    assert choose(FailsLate(20), ["graphed"]) == {"graphed": True}


def test_a_fix_that_the_loader_could_never_keep_up_with_stays_out_of_the_patch():
    verdicts = choose(Job(20, batch_ms=600))

    assert (kept(verdicts), verdicts["graphed"]) == (
        {"num_workers": MOST_WORKERS},
        "the loader would not keep up with it",
    )


@pytest.mark.parametrize(("source", "is_fused"), [("pass", True), ("fabric.clip_gradients()", False)])
def test_of_two_that_are_not_safe_together_the_larger_gain_stays(source, is_fused):
    class Both(Job):
        def step_ms(self, block, cold_steps):
            return (
                20 * (0.5 if "mixed_precision" in block.fixes else 1) * (0.8 if "fused_optimizer" in block.fixes else 1)
            )

    assert kept(choose(Both(), source=source)) == {"mixed_precision": True} | (
        {"fused_optimizer": True} if is_fused else {}
    )


def test_a_fix_with_no_place_in_the_patch_is_timed_but_nothing_builds_on_it():
    verdicts = choose(Job(20, 20, gains={"tf32": 0.5}), ["tf32"], unwritten=["graphed"])

    assert (verdicts, choose(Job(20), [], unwritten=["graphed"])) == (
        {"tf32": "no gain", "graphed": "no gain"},
        {"graphed": True},
    )


def noisy(seed):
    """As blocks were on an H100: 2% apart, with one in five slowed by the script's own logging."""
    rng = random.Random(seed)
    return [rng.lognormvariate(0, 0.02) * (1.7 if rng.random() < 0.2 else 1) for _ in range(100)]


def test_graphs_that_are_slow_to_capture_are_captured_less_often_for_the_same_choice():
    quick, slow = (Job(20, 20, gains={"mixed_precision": 0.5}) for _ in range(2))
    slow.capture_s = 2

    assert choose(slow, OF_THE_MODEL) == choose(quick, OF_THE_MODEL)
    assert slow.captures < quick.captures


@pytest.mark.parametrize(("left", "fewest", "most"), [(1, 0, 20), (0.88, 160, 200), (0.6, 195, 200)])
def test_noise_seldom_misleads_where_switching_is_slow(left, fewest, most):
    jobs = [Job(100, 20, gains={"tf32": left}, slowness=noisy(seed)) for seed in range(200)]
    for job in jobs:
        job.capture_s = 2

    assert fewest <= sum("tf32" in kept(choose(job, ["tf32", "graphed"])) for job in jobs) <= most


@pytest.mark.parametrize(("left", "fewest", "most"), [(1, 0, 20), (0.88, 170, 200)])
def test_noise_seldom_makes_a_gain_or_hides_one(left, fewest, most):
    jobs = (Job(kernels_ms=20, gains={"tf32": left}, slowness=noisy(seed)) for seed in range(200))

    assert fewest <= sum(bool(kept(choose(job, ["tf32"]))) for job in jobs) <= most
