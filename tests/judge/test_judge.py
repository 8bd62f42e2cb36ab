"""The judge, on a fake clock, with made-up runs."""

import contextlib
import itertools
import math
import random
from dataclasses import replace

import pytest

from lit_stallwatch._judge.failures import TimedOut
from lit_stallwatch._judge.judge import Judge
from lit_stallwatch._judge.runner import OutOfTime, Runner
from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Loop, Results, Run
from lit_stallwatch._model.script_layout import Layout
from lit_stallwatch._script.trial.record import Behaviour, TrialRecord
from lit_stallwatch._source.variant import Variant

BEFORE, AFTER = Variant(name="before"), Variant(name="after")
RUN_S, ROUNDS = 10, 1000


def measured(step_ms, *, batch_size=8, other_cores=1.0, prefetched=0, ranks=1):
    figures = {"verdict": "unknown", "hidden_data_wait_ms": None, "breakdown_ms": {}}
    loop = Loop(steps=100, step_ms=step_ms, step_error_ms=0.005 * step_ms, **figures)
    results = Results(run=Run(batch_size=batch_size, world_size=ranks), loops={"train": loop})
    record = TrialRecord("", None, True, Behaviour(), Layout(prefetched=prefetched))
    return Measured(results, record, RUN_S, other_cores=other_cores)


class Machine:
    """`slowness` has a factor for each run in turn. A step of the first form takes 100 ms."""

    has_room = False

    def __init__(self, after_ms=100, slowness=(1,), *, limit_s=600, after_batch_size=8, other_cores=1.0):
        self.now, self.asked, self.slowness, self.other_cores = 0, [], itertools.cycle(slowness), other_cores
        self.forms = {"before": (100, 8), "after": (after_ms, after_batch_size)}
        self.expected = []
        self.runner = Runner(self, limit_s, lambda: self.now)
        self.judge = Judge(self.runner, BEFORE)

    def run(self, variant, steps, limit_s, **plan):
        self.asked.append((variant.name, steps, plan))
        step_ms, batch_size = self.forms[variant.name]
        if math.isinf(step_ms) or limit_s < RUN_S:
            self.now += limit_s
            raise TimedOut(f"had not ended after {limit_s:.0f} s")
        self.now += RUN_S
        return measured(step_ms * next(self.slowness), batch_size=batch_size, other_cores=self.other_cores)

    def expect(self, variant, steps, **_):
        self.expected.append(variant.name)

    def decide(self):
        self.judge.decide((BEFORE, measured(100)), (AFTER, measured(100)), timing := Timing(by_samples=True))
        return timing


def scatter(size):
    return lambda rng: [rng.lognormvariate(0, size) for _ in range(10)]


def drift(rng):
    rate = rng.uniform(-0.08, 0.08)
    return [math.exp(rate * run + rng.gauss(0, 0.01)) for run in range(10)]


def wander(rng):
    return [math.exp(level) for level in itertools.accumulate(rng.gauss(0, 0.1) for _ in range(10))]


def busy_spells(rng):
    """Before three runs in ten, a neighbour starts or stops. It doubles a step."""
    toggles = itertools.accumulate(rng.random() < 0.3 for _ in range(10))
    return [(1 + count % 2) * rng.lognormvariate(0, 0.03) for count in toggles]


def hiccups(rng):
    return [(1.5 if rng.random() < 0.2 else 1) * rng.lognormvariate(0, 0.03) for _ in range(10)]


NOISES = {"2%": scatter(0.02), "10%": scatter(0.1), "30%": scatter(0.3)}
NOISES |= {each.__name__: each for each in (drift, wander, busy_spells, hiccups)}


def timings(after_ms, noise, **options):
    rng = random.Random(0)
    return [Machine(after_ms, noise(rng), **options).decide() for _ in range(ROUNDS)]


@pytest.mark.parametrize("noise", NOISES)
def test_forms_that_are_alike_are_told_apart_less_than_once_in_twenty(noise):
    assert sum(timing.speed in ("faster", "slower") for timing in timings(100, NOISES[noise])) < ROUNDS / 20


def test_on_a_quiet_machine_whose_host_drifts_they_are_not_told_apart_either():
    assert (
        sum(timing.speed in ("faster", "slower") for timing in timings(100, scatter(0.05), other_cores=0)) < ROUNDS / 20
    )


@pytest.mark.parametrize(
    ("after_ms", "noise", "speed"),
    [(90, "2%", "faster"), (110, "2%", "slower"), (50, "10%", "faster"), (200, "drift", "slower")],
)
def test_a_real_change_is_found_and_its_range_holds_the_truth(after_ms, noise, speed):
    found = timings(after_ms, NOISES[noise])

    assert sum(timing.speed == speed for timing in found) > 0.95 * ROUNDS
    assert sum(low <= 1 - after_ms / 100 <= high for low, high in (each.saving_range for each in found)) > 0.95 * ROUNDS


@pytest.mark.parametrize(
    ("after_ms", "slowness", "other_cores", "speed", "pairs"),
    [
        (50, (1,), 0, "faster", 1),
        (50, (1,), 1, "faster", 3),
        (50, (1,), -1, "faster", 3),
        (90, (1,), 0, "faster", 2),
        (100, (1,), 0, "alike", 2),
        (98, (1,), 0, "alike", 2),
        (100, (1, 1.3, 1.3, 1), 1, "alike", 5),
        (100, (1, 8, 8, 1), 1, None, 5),
    ],
)
def test_more_runs_are_made_only_where_there_is_doubt(after_ms, slowness, other_cores, speed, pairs):
    machine = Machine(after_ms, slowness, other_cores=other_cores)

    assert machine.decide().speed == speed
    assert [name for name, *_ in machine.asked] == ["before", "after"] * pairs


@pytest.mark.parametrize(("after_ms", "saving"), [(150, 0.25), (300, -0.5)])
def test_forms_with_other_batch_sizes_are_compared_by_samples(after_ms, saving):
    assert Machine(after_ms, after_batch_size=16).decide().saving == pytest.approx(saving)


def test_at_the_limit_the_whole_pairs_are_kept_and_one_pair_on_a_busy_machine_decides_nothing():
    machine, timing = Machine(50, limit_s=35), Timing()

    with pytest.raises(OutOfTime):
        machine.judge.decide((BEFORE, measured(100)), (AFTER, measured(50)), timing)

    assert (machine.now, len(timing.before), len(timing.after), timing.speed) == (35, 1, 1, None)


@pytest.mark.parametrize(("may_be_slow", "ending", "waited_s"), [(False, TimedOut, 80), (True, OutOfTime, 600)])
def test_a_form_has_hung_after_five_times_as_long_as_usual_unless_it_may_be_slow(may_be_slow, ending, waited_s):
    machine = Machine(math.inf)
    machine.runner.usual_s = [RUN_S]

    with pytest.raises(ending):
        machine.runner.run(AFTER, may_be_slow=may_be_slow)

    assert (machine.now, machine.runner.latest) == (waited_s, AFTER)


@pytest.mark.parametrize(
    ("earlier", "steps", "enough_s"),
    [(measured(100), 2000, 3), (measured(100, prefetched=10), 2000, 8), (measured(10, ranks=2), 300, None)],
    ids=["plain", "workers that get ahead", "ranks"],
)
def test_the_length_of_a_timed_run(earlier, steps, enough_s):
    machine = Machine()

    machine.runner.timed_run(AFTER, earlier)

    assert [(count, plan.get("enough_s")) for _, count, plan in machine.asked] == [(steps, enough_s)]


@pytest.mark.parametrize(("after_ms", "is_faster", "more_runs"), [(50, True, 0), (80, True, 2), (99, False, 0)])
def test_screening_takes_as_few_runs_as_it_can(after_ms, is_faster, more_runs):
    machine, timing = Machine(after_ms), Timing([measured(100)], [measured(after_ms)])

    assert (machine.judge.screen(BEFORE, AFTER, timing, may_be_slow=False), len(machine.asked)) == (
        is_faster,
        more_runs,
    )


@pytest.mark.parametrize(("later_ms", "once_ms"), [(30_000, 30_000), (1000, 0)])
def test_work_before_a_trainer_starts_is_a_cost_too_unless_it_may_be_chance(later_ms, once_ms):
    before, after = (replace(measured(100), until_first_step_ms=8000 + ms) for ms in (0, later_ms))

    assert Timing([before], [after]).added_start_up_ms(compiles=False) == once_ms


@pytest.mark.parametrize("has_room", [True, False])
def test_a_run_that_may_have_started_ahead_is_asked_for_even_when_time_is_short(has_room):
    machine = Machine(limit_s=RUN_S + 1)
    machine.has_room, machine.runner.usual_s = has_room, [2 * RUN_S]

    with contextlib.suppress(OutOfTime):
        machine.runner.run(AFTER)

    assert bool(machine.asked) == has_room


@pytest.mark.parametrize(("limit_s", "pairs"), [(600, 3), (45, 2), (15, 1)])
def test_only_as_many_pairs_start_ahead_as_there_is_time_for(limit_s, pairs):
    machine = Machine(50, limit_s=limit_s)

    with contextlib.suppress(OutOfTime):
        machine.judge.confirm((BEFORE, measured(100)), (AFTER, measured(50)), Timing())

    assert machine.expected == ["before", "after"] * pairs
