"""Whether two forms train the same: on made-up records, on records from an H100, and on real scripts."""

import lzma
import math
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from jobs import FORKS
from msgspec.structs import replace
from same_training import edits, later_edits
from same_training.run import edited, source_of

from lit_stallwatch._judge.failures import FailedAtOnce, TrialFailed
from lit_stallwatch._judge.reference import Reference
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.trial import weights
from lit_stallwatch._script.trial.record import DROPOUT, WHOLE_STEP, Behaviour, Check, Epoch, Length, Step
from lit_stallwatch._source.variant import Variant

RECORDED = Path(__file__).parents[1] / "data" / "behaviours"
FORM = Variant(edited={__file__: ""})


class MadeUpRunner:
    """`behave` is given whether the form is edited, and the `Check`."""

    trials = SimpleNamespace(files=SimpleNamespace(folder=""))

    def __init__(self, behave):
        self.behave, self.usual_s, self.checks = behave, [], []

    def run(self, form, check=None, **_):
        self.checks.append(check)
        record = SimpleNamespace(behaviour=self.behave(bool(form.edited), check or Check()))
        return SimpleNamespace(record=record, error=None, took_s=1)


def sketch_of(values):
    return weights.sketches_of({"": weights.projection_of(values)})[""]


def behaviour(*, error=0.0, in_steps=range(8), seed=1, loss=2.0, gradient=1.0, update=1.0, lr=0.1, draws=0, **fields):
    """Eight steps of one parameter. `error` turns its gradient by that angle, which leaves its size as it is."""
    steps, across = [], torch.randn(4000, generator=torch.Generator().manual_seed(seed))
    for number in range(8):
        values = torch.randn(4000, generator=torch.Generator().manual_seed(100 + number))
        angle = error if number in in_steps else 0
        gradients = {"w": sketch_of(gradient * (values * math.cos(angle) + across * math.sin(angle)))}
        settings = {WHOLE_STEP: {DROPOUT: []}, "w": {"lr": [lr]}}
        steps.append(Step(draws, settings, [loss], gradients, {"w": sketch_of(update * values)}))
    return Behaviour(**{"steps": steps, "names": ["w"], "weights_rounding": 2**-24} | fields)


def compare(tried, *, rerun=None, exact=False, original=None):
    """Returns the answer, and the number of runs that it took."""

    def behave(is_edited, check):
        return tried if is_edited else rerun if rerun and not check.is_original else original or behaviour()

    runner = MadeUpRunner(behave)
    return Reference(runner, Variant()).compare(FORM, exact=exact), len(runner.checks)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"error": 0.01}, "from step 1, the gradient of w differs by 1"),
        ({"error": 0.01, "in_steps": (4, 7)}, "from step 5, the gradient of w differs by 1"),
        ({"error": 0.5, "in_steps": (6,)}, "from step 7, the gradient of w differs by"),
        ({"gradient": 0}, "from step 1, w gets no gradient"),
        ({"gradient": math.nan}, "from step 1, the gradient of w is not finite"),
        ({"gradient": 8, "loss": 16}, "from step 1, the loss is 16 in place of 2"),
        ({"update": 1.01}, "from step 1, the update of w is 1.01 times as large"),
        ({"update": -1}, "from step 1, the update of w differs by"),
        ({"lr": 0.100001}, "from step 1, the lr of w is 0.100001 in place of 0.1"),
        ({"start_otherwise": ["w"]}, "the first values of w differ"),
    ],
)
def test_it_says_where_the_training_first_differs(changes, why):
    found, _ = compare(behaviour(**changes))

    assert (found.same, found.why[: len(why)], found.checked) == (False, why, [])


@pytest.mark.parametrize(
    "changes",
    [{}, {"error": 1e-5}, {"error": 0.02, "in_steps": (3,)}, {"loss": 3.0}],
    ids=["identical", "rounding", "one flipped ReLU", "a constant in the loss"],
)
def test_two_runs_are_enough_where_there_is_no_doubt(changes):
    found, runs = compare(behaviour(**changes))

    assert (found.same, runs, "the losses" in found.checked) == (True, 2, "loss" not in changes)
    assert found.why.endswith("no DataLoader reached its end") and "the end of an epoch" not in found.checked


@pytest.mark.parametrize(("error", "scatter", "same"), [(0.01, 0.01, True), (0.1, 0.01, False), (0.4, 0.4, None)])
def test_a_reruns_scatter_is_allowed_until_it_would_hide_anything(error, scatter, same):
    found, runs = compare(behaviour(error=error), rerun=behaviour(error=scatter, seed=2))

    assert (found.same, runs) == (same, 3)


@pytest.mark.parametrize(("loss", "same"), [(2.1, None), (4.0, False)])
def test_other_random_numbers_leave_it_unknown_unless_chance_is_too_small(loss, same):
    def behave(is_edited, check):
        if check.other_draws:
            return behaviour(error=0.3, seed=2, loss=1.9)
        return behaviour(error=0.3, draws=1, loss=loss) if is_edited else behaviour()

    assert Reference(MadeUpRunner(behave), Variant()).compare(FORM, exact=False).same is same


@pytest.mark.parametrize(("first_without", "same"), [(4, False), (0, None)])
def test_dropout_that_stops_is_a_difference_but_one_that_never_shows_may_be_done_by_hand(first_without, same):
    tried, original = behaviour(), behaviour()
    for number, (one, other) in enumerate(zip(tried.steps, original.steps, strict=True)):
        other.settings[WHOLE_STEP][DROPOUT] = [0.2]
        one.settings[WHOLE_STEP][DROPOUT], one.draws = ([0.2], 0) if number < first_without else ([], 1)

    found, _ = compare(tried, original=original)

    assert (found.same, found.why) == (same, f"from step {first_without + 1}, dropout's rate is none in place of 0.2")


def test_another_batch_size_is_named_before_what_follows_from_it():
    tried, original = behaviour(error=1, loss=3, epochs=[Epoch(0, 64, 32)]), behaviour(epochs=[Epoch(0, 64, 8)])

    assert compare(tried, original=original)[0].why.startswith("a batch has 32 samples in place of 8, and from step 1")


def test_a_loop_that_may_end_sooner_is_not_called_the_same():
    tried, original = (behaviour(length=Length(None, True, {limit: ("train.py", 1)})) for limit in ("9", "90"))

    found = compare(tried, original=original)[0]

    assert (found.same, "train.py:1 may end its training loop" in found.why) == (None, True)


@pytest.mark.parametrize(("is_random", "same"), [(True, True), (False, False)])
def test_only_first_weights_that_are_random_may_differ(is_random, same):
    rerun = behaviour(drawn_otherwise=["w"] if is_random else [])

    assert compare(behaviour(drawn_otherwise=["w"]), rerun=rerun)[0].same is same


@pytest.mark.parametrize(
    ("as_written", "exact", "why"),
    [
        ({"error": 0.02}, False, "losses, gradients and updates agree"),
        ({"error": 0.02}, True, "it changes the rounding"),
        ({"error": 0.5}, False, "with bfloat16, from step 1, the gradient of w differs"),
        ({"loss": 2.2}, False, "with bfloat16, its losses differ by 10%"),
    ],
)
def test_fewer_digits_are_judged_apart_from_the_rest_of_an_edit(as_written, exact, why):
    def behave(is_edited, check):
        return behaviour(arithmetic=["bfloat16"], **{} if check.is_plain else as_written) if is_edited else behaviour()

    assert Reference(MadeUpRunner(behave), Variant()).compare(FORM, exact=exact).why.startswith(why)


@pytest.mark.parametrize(
    ("tried", "original", "same"),
    [
        ({"steps": behaviour().steps[:5], "has_ended": True}, {}, False),
        ({"steps": behaviour().steps[:5]}, {}, None),
        ({}, {"steps": behaviour().steps[:5], "has_ended": True}, False),
        ({}, {"steps": behaviour().steps[:2]}, None),
        ({"gradient": math.nan}, {"gradient": math.nan}, None),
        ({"length": Length(500)}, {"length": Length(1000)}, False),
        ({"length": Length(500, True, {"9": ("a.py", 1)})}, {"length": Length(1000, True)}, None),
        (
            {"length": Length(None, True, {"50": ("a.py", 1)})},
            {"length": Length(None, True, {"90": ("a.py", 1)})},
            None,
        ),
        (
            {"length": Length(None, True, {"90": ("b.py", 7)})},
            {"length": Length(None, True, {"90": ("a.py", 1)})},
            True,
        ),
        ({"length": Length(90, False, {"90": ("a.py", 1)})}, {"length": Length(90, False, {"9": ("a.py", 1)})}, True),
        ({}, {"epochs": [Epoch(0, 10**6, 32)]}, None),
        ({}, {"epochs": [Epoch(0, 160, 32), Epoch(5, 160, 32)]}, True),
    ],
    ids=[
        "ends sooner",
        "is hidden",
        "goes on",
        "too short",
        "not finite",
        "plans less",
        "plans less, but may break first",
        "another limit",
        "a limit has moved",
        "other loops of one length",
        "no loader",
        "no loader, followed",
    ],
)
def test_what_was_not_seen_is_not_called_the_same(tried, original, same):
    assert compare(behaviour(**tried), original=behaviour(**original))[0].same is same


@pytest.mark.parametrize("is_broken", [True, False])
def test_a_form_that_fails_only_in_float32_is_run_as_it_is_written(is_broken):
    def behave(is_edited, check):
        if is_edited and (is_broken or (check.is_plain and check.steps)):
            raise TrialFailed("failed: OutOfMemoryError")
        return behaviour()

    reference = Reference(runner := MadeUpRunner(behave), Variant())

    if is_broken:
        with pytest.raises(TrialFailed):
            reference.compare(FORM, exact=False)
        assert len(runner.checks) == 3
    else:
        assert reference.compare(FORM, exact=False).same


def test_a_form_that_casts_its_inputs_for_autocast_is_not_tried_in_float32_again():
    def behave(is_edited, check):
        if is_edited and check.is_plain:
            raise FailedAtOnce("failed: RuntimeError: mat1 and mat2 must have the same dtype")
        return behaviour()

    assert Reference(runner := MadeUpRunner(behave), Variant()).compare(FORM, exact=False).same
    assert [check.is_plain for check in runner.checks] == [True, True, False, False]


@pytest.mark.parametrize("path", sorted(RECORDED.iterdir()), ids=lambda path: path.name.partition(".")[0])
def test_runs_from_a_gpu(path):
    runs = msgspec.msgpack.decode(lzma.decompress(path.read_bytes()), type=list[tuple[bool, Check, Behaviour]])
    by_check = {(is_edited, replace(check, folder="")): found for is_edited, check, found in runs}
    harmless = [f"{edit[0]} {name}.msgpack.xz".replace(" ", "_") for name, edit in edits.HARMLESS.items()]

    found = Reference(MadeUpRunner(lambda *key: by_check[key]), Variant()).compare(FORM, exact=False)

    assert found.same is (path.name in harmless), found.why


@pytest.mark.parametrize(("hides_calls", "same"), [(False, False), (True, True)])
def test_a_dropout_that_is_not_seen_counts_unless_a_graph_may_hide_it(hides_calls, same):
    original = behaviour()
    for step in original.steps:
        step.settings[WHOLE_STEP][DROPOUT] = [0.1]

    assert compare(behaviour(hides_calls=hides_calls), original=original)[0].same is same


def test_a_sketch_keeps_the_distance_of_two_tensors_that_differ_in_one_row():
    table = torch.randn(5000, 64, generator=torch.Generator().manual_seed(0))
    other = table.index_add(0, torch.tensor([4321]), torch.ones(1, 64))

    one, two = (
        torch.frombuffer(bytearray(sketch_of(each.flatten()).direction), dtype=torch.float32) for each in (table, other)
    )

    assert float(one.dist(two)) == pytest.approx(8, rel=0.3)


def test_fused_and_split_layers_get_the_originals_names_and_values():
    def named(**layers):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(4, size) for name, size in layers.items()})
        return model, weights.find(model.modules(), [])

    (apart, own_apart), (fused, own_fused) = named(q=2, k=3, out=5), named(out=5, qk=5)

    for each in weights.rename(own_fused, saved := {each.name: (False, each.values().clone()) for each in own_apart}):
        each.fill(saved[each.name][1])
    split = weights.rename(own_apart, {each.name: (False, each.values()) for each in own_fused})

    assert torch.equal(fused.qk.weight, torch.cat([apart.q.weight, apart.k.weight]))
    assert torch.equal(fused.out.bias, apart.out.bias)
    assert [(each.name, each.values().tolist()) for each in split] == [
        (each.name, each.values().tolist()) for each in own_fused
    ]


@pytest.mark.parametrize(
    ("scale", "shift", "is_alike"), [(1, 0, True), (1.2, 0, False), (1, 0.2, False), (0, 0, False)]
)
def test_first_weights_of_another_distribution_are_noticed(scale, shift, is_alike):
    one, other = torch.randn(2, 10_000, generator=torch.Generator().manual_seed(0))

    assert weights.may_be_drawn_alike(one * scale + shift, other) == is_alike


@pytest.mark.parametrize(
    "expected",
    [
        {
            "more workers": "",
            "layers made in another order": "",
            "a dropped last batch": "an epoch has 992 samples in place of 1,000",
            "an augmentation cached as it is used": "each epoch gives a sample the same values",
        },
        {"one layer for q, k and v": "", "fused attention": "", "fused attention with no dropout": "from step 1, the"},
        {"noise drawn at once": "", "a skipped zero_grad": "from step 2, the gradient of critic."},
        {"an optimizer in place of a loop": "", "weights of edges computed once": "from step 1, strength gets no"},
        {
            "a schedule by steps": "from step 2, the count of steps of its ExponentialLR is 1 in place of 0",
            "no sanity check, and less logging": "",
            "half of each epoch": "it plans 2,300 steps in place of 4,700",
        },
    ],
    ids=["images", "text", "gan", "graphs", "Lightning"],
)
def test_edits_of_real_scripts(expected):
    cases = [(edits.HARMLESS | edits.WRONG | later_edits.HARMLESS | later_edits.WRONG)[name] for name in expected]
    (path := Path("train.py").resolve()).write_text(FORKS + source_of(cases[0][0]))
    trials = Trials(["train.py"])
    reference = Reference(Runner(trials, 1200), Variant())

    answers = [reference.compare(Variant(edited={str(path): FORKS + edited(*case)}), exact=False) for case in cases]

    first = trials.runs[0].record.behaviour
    trials.discard()
    for found, why in zip(answers, expected.values(), strict=True):
        assert (found.same, found.why[: len(why)]) == (not why, why)
    assert [(each.first_step, each.is_cut) for each in first.epochs[:1]] == [(0, True)]


ENDLESS = """
import torch
from torch.utils.data import DataLoader, RandomSampler

rows, model = torch.arange(400.0).reshape(100, 4).sin(), torch.nn.Linear(4, 1)
sampler = RandomSampler(rows, replacement=True, num_samples=10**10)
for step, batch in zip(range(20), DataLoader(rows, 48, sampler=sampler, num_workers=0)):
    model(batch + torch.randn(4)).square().mean().backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
    model.zero_grad()
    with torch.inference_mode():
        model(next(iter(DataLoader(rows))))
"""


def test_workers_may_draw_ahead_from_a_sampler_that_is_too_long_to_list():
    (path := Path("train.py").resolve()).write_text(FORKS + ENDLESS)
    reference = Reference(Runner(Trials(["train.py"]), 1200), Variant())

    def compare_with(old, new):
        return reference.compare(Variant(edited={str(path): FORKS + ENDLESS.replace(old, new)}), exact=True)

    assert (found := compare_with("num_workers=0", "num_workers=1")).same, found.why
    assert not compare_with("RandomSampler(rows,", "RandomSampler(rows[:10],").same


SCALES_IN_ITS_DATASET = """
import torch

class Rows(torch.utils.data.Dataset):
    scale = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))

    def __len__(self):
        return 40

    @torch.no_grad()
    def __getitem__(self, index):
        self.scale[0].weight.fill_(torch.rand(()))
        return self.scale(torch.ones(4))

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(Rows(), 4, num_workers=0):
    model(batch).square().mean().backward()
    optimizer.step()
"""


def test_the_weights_of_a_datasets_transform_are_not_the_trainings():
    (path := Path("train.py").resolve()).write_text(code := FORKS + SCALES_IN_ITS_DATASET)
    with_workers = Variant(edited={str(path): code.replace("num_workers=0", "num_workers=1")})

    found = Reference(Runner(Trials(["train.py"]), 1200), Variant()).compare(with_workers, exact=True)

    assert found.same, found.why


WITH_COMPILERS = """
import torch
import torch.nn.functional as F


@torch.jit.script
def noisy(x):
    return F.dropout(x, 0.1, True) + torch.rand(1)


class Net(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.MSELoss()(F.dropout(super().forward(x + torch.randn_like(x)), 0.2), x)


with torch.device("meta"):
    assert torch.randn(2).is_meta
model = Net(16, 16)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(6):
    model(noisy(torch.randn(256, 16))).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_torchscript_and_the_compiler_work_with_what_stands_in_for_random_numbers():
    (path := Path("train.py").resolve()).write_text(WITH_COMPILERS)
    compiled = WITH_COMPILERS.replace(
        "optimizer = ", "model.compile(backend='aot_eager', fullgraph=True)\noptimizer = "
    )

    found = Reference(Runner(Trials(["train.py"]), 1200), Variant()).compare(
        Variant(edited={str(path): compiled}), exact=False
    )

    if hasattr(torch.compiler, "set_stance"):
        assert (found.same, found.checked[-1:]) == (True, ["the same with compiling"]), found.why
    else:  # compiled code can't be made to run eagerly, and so draws its own numbers
        assert found.same is None and "other random numbers" in found.why
