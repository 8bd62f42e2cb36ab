"""Every example is run beside the code that it stands in for: the results agree, and the example has no sync."""

import math
import sys

import pytest
import torch
import torchmetrics
from edited import DEVICE, line_of, run, script, site_at
from jobs import Net
from lightning.pytorch import Trainer
from packaging.version import Version
from syncs import skip_unless_it_syncs

from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes import FIXES, fix_named
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Fix
from lit_stallwatch._fixes.syncs import libraries, operations
from lit_stallwatch._fixes.syncs.choose import advise
from lit_stallwatch._fixes.syncs.fill_element import FillElement
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._torch.blocking_ops import operation_of_subscript


def given(dtype):
    def on(values, dtype=dtype):
        return torch.tensor(values, dtype=dtype, device=DEVICE)

    return {
        "x": on([0.5, 2.0, 1.5, 4.0, 3.0, 1.0]),
        "values": on([9.0, 8, 7, 6, 5, 4]),
        "holey": on([1.0, math.nan, 2.0, math.nan, 0.5, 1.0]),
        "prediction": on([0.5, 1.0, 1.0, 2.0, 2.0, 4.0]).requires_grad_(),
        "mask": on([True, False, True, False, True, True], torch.bool),
        "ids": on([3, 0, 3, 1], torch.long),
        "candidates": on(list(range(1, 60, 2)), torch.long),
        "repeats": on([1, 0, 2, 1, 1, 3], torch.long),
        "length": on(2, torch.long),
        "matrix": torch.eye(6, device=DEVICE) * 2 + 0.1,
        "a": on(1.5),
        "b": on(2.5),
    }


# What is set up first, the code with a sync, and what both it and the example then leave to compare.
CASES = {
    "read": ("total, steps, loss = 0.0, 1, a", "mean = math.sqrt(loss.item() ** 2)", "mean"),
    "branch": ("condition, if_true, if_false = a > 0, a, b", "result = if_true if condition else if_false", "result"),
    "max": ("", "largest = max(a, b)", "largest"),
    "size": ("x = torch.cat([x[:3], holey[1:2]])", "total = x[:length].sum()", "total"),
    "tolist": ("kept, tensor = [], x", "values = [tensor.tolist()]", "values"),
    "download": ("kept, tensor = [], x", "values = [tensor.cpu()]", "values"),
    "upload": ("batch = torch.ones(3)", "batch = batch.to(device)", "batch"),
    "number": ("number = 0.25", "tensor = torch.tensor(number, device=device)", "tensor"),
    "list index": ("", "rows = x[[0, 2, 5]]", "rows"),
    "element": ("number = 7.0", "x[0] = number", "x"),
    "masked loss": (
        "target = holey",
        "loss = torch.nn.functional.mse_loss(prediction[mask], target[mask])",
        "loss.to(x), torch.autograd.grad(loss, prediction)",
    ),
    "masked assignment": ("chosen = values[[0, 2, 4, 5]]", "x[mask] = chosen", "x"),
    "nonzero": ("x = holey", "hits = mask.nonzero(); total = x[hits].sum()", "total"),
    "unique": ("classes = 5", "seen = (torch.arange(5, device=device)[:, None] == ids.unique()).any(1)", "seen"),
    "isin": ("", "found = torch.isin(ids, candidates)", "found"),
    "bincount": ("classes = 4", "counts = ids.bincount()", "counts"),
    "histc": ("x, bins, low, high = x.float(), 4, 0.5, 4.0", "counts = torch.histc(x, bins)", "counts"),
    "repeat_interleave": ("total = 8", "repeated = x.repeat_interleave(repeats)", "repeated"),
    "one_hot": ("classes = 4", "hot = torch.nn.functional.one_hot(ids)", "hot"),
    "inv": ("", "result = torch.linalg.inv(matrix)", "result"),
    "cholesky": ("", "result = torch.linalg.cholesky(matrix)", "result"),
    "solve": ("x = x.float()", "result = torch.linalg.solve(matrix, x)", "result"),
    "allclose": ("", "same = torch.allclose(a, b)", "bool(same)"),
    "fill value": ("value = a", "x = x.masked_fill(mask, value)", "x"),
    "distribution": ("mean, deviation = a, b", "normal = torch.distributions.Normal(mean, deviation)", "normal.mean"),
    "causal mask": (
        "encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), 1)\n"
        "encoder, x = encoder.to(device), matrix[None]\n"
        "causal_mask = torch.full((6, 6), -math.inf, device=device).triu(1)",
        "output = encoder(x, mask=causal_mask)",
        "output",
    ),
}  # fmt: skip
# Those that can't be set beside other code in that way have tests of their own, below or in test_gpu.py.
TESTED_APART = [
    operations.PRINT,
    operations.NOT_FINITE,
    operations.BACKWARD,
    operations.EXPLICIT,
]
PLAIN_EDITS = [fix_named(name).advice for name in ("keep_on_device", "non_blocking", "make_on_device", "fill_element")]
EDITED = [fix.advice for fix in FIXES if type(fix).rewrite is not Fix.rewrite]
ALL = [
    *(each for module in (operations, libraries) for each in vars(module).values() if isinstance(each, Advice)),
    *operations._BY_NAME.values(),
    *EDITED,
    *libraries._SETTINGS.values(),
]


def example_with(words):
    (example,) = {each.example for each in ALL if words in (each.example or "")}
    return example


def program(setup, code, result):
    setup = "".join(f"    {line}\n" for line in [*filter(None, setup.split("\n")), "pass"])
    return script("") + f"with allow_syncs():\n{setup}{code}\nwith allow_syncs():\n    result = {result}\n"


def example_for(name):
    if name == "size" and sys.version_info < (3, 11):
        pytest.skip("Python 3.10 gives only a sync's line")
    if name == "element":
        skip_unless_it_syncs("assign_number_to_element")
    setup, code, result = CASES[name]
    source = program(setup, f"{code}  # sync", result)
    site = site_at(run(source, **given(torch.float32))[1], source)
    return site.example or next(each.example for each in ALL if each.fix == site.fix)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_an_example_gives_the_same_result_with_no_sync(name, dtype):
    if (name, dtype) == ("masked loss", torch.bfloat16) and torch.__version__ < "2.5":
        pytest.skip("mse_loss has no bfloat16 form on the CPU")
    setup, code, result = CASES[name]
    example = example_for(name)
    before, _ = run(program(setup, code, result), **given(dtype))

    source = program(setup, example, result)
    after, left = run(source, **given(dtype))

    torch.testing.assert_close(after["result"], before["result"])
    once = line_of(source + "# after the loop", "# after the loop")
    assert [site.text for site in left if site.line < once and "# once" not in site.text] == []


def test_every_example_of_an_operation_has_a_test():
    examples = {
        each.example
        for each in (*vars(operations).values(), *operations._BY_NAME.values(), *PLAIN_EDITS)
        if isinstance(each, Advice)
    }

    assert examples - {None} == {*(each.example for each in TESTED_APART), *map(example_for, CASES)} & examples
    assert all(each.changes for each in ALL if each.example)


SUBSCRIPTS = [
    ("x[:length]", operations.SIZE),
    ("x[0] = 0.5", FillElement.advice),
    ("x[[0, 2]]", operations.HOST_INDEX),
    ("x[mask]", operations.MASK),
    ("x[mask] = values[:4]", operations.MASKED_ASSIGN),
]


@pytest.mark.parametrize(("code", "advice"), SUBSCRIPTS)
def test_a_subscript_gets_its_advice_where_only_the_source_is_known(code, advice):
    location = CallSite("job.py", 1, code)

    assert advise(Sync(location, code=UserCode({"job.py": code}, [location]))) is advice


@pytest.mark.parametrize(
    ("code", "advice"), [*SUBSCRIPTS, ("x[length]", operations.SIZE), ("x[number] = value", FillElement.advice)]
)
def test_a_subscript_gets_its_advice_from_its_index(code, advice):
    ops = []

    class Indexed:
        def __getitem__(self, index):
            ops.append(operation_of_subscript("__getitem__", index))

        def __setitem__(self, index, _):
            ops.append(operation_of_subscript("__setitem__", index))

    exec(code, {**given(torch.float32), "x": Indexed(), "number": 1, "value": 0.5})
    location = CallSite("job.py", 1, code)

    assert advise(Sync(location, ops[0], code=UserCode({"job.py": code}, [location]))) is advice


def test_printing_less_often(capsys):
    source = script("for step in range(400):\n    loss = a\n    " + operations.PRINT.example.replace("\n", "\n    "))

    (site,) = run(source, **given(torch.float32))[1]

    assert (site.per_step, capsys.readouterr().out) == (2, "loss 1.5000\n" * 2)


def test_a_product_of_positive_numbers():
    variables, left = run(program("", operations.BACKWARD.example, "product"), **given(torch.float32))

    assert (variables["result"].item(), left) == (pytest.approx(18), [])


SKIPPING = """
with allow_syncs():
    model = torch.nn.Linear(6, 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    {once}
for inputs in [x, holey, values] * 3:
    optimizer.zero_grad()
    loss = model(inputs).square().sum()
    {step}
result = model.weight.detach()
"""


def test_a_batch_with_nan_is_still_skipped():
    once, *step = operations.NOT_FINITE.example.split("\n")
    guard = "if not torch.isfinite(loss):  # sync\n        continue\n    loss.backward()\n    optimizer.step()"
    source = script(SKIPPING.format(once="", step=guard))
    before, found = run(source, **given(torch.float32))

    after, left = run(script(SKIPPING.format(once=once, step="\n    ".join(step))), **given(torch.float32))

    assert (site_at(found, source).example, site_at(found, source).replacement) == (operations.NOT_FINITE.example, None)
    torch.testing.assert_close(after["result"], before["result"])
    assert left == []


def executed(words, **variables):
    variables |= {"torch": torch, "torchmetrics": torchmetrics}
    exec(example_with(words), variables)
    return variables


@pytest.mark.parametrize(
    ("words", "name", "plain", "arguments"),
    [
        ("nan_strategy", "mean", "MeanMetric()", "a"),
        ("Accuracy", "accuracy", "Accuracy('multiclass', num_classes=10)", "ids, ids.flip(0)"),
    ],
)
def test_a_metric_gives_the_same_value_without_its_check(words, name, plain, arguments):
    if words == "nan_strategy" and Version(torchmetrics.__version__) < Version("1.6.2"):
        pytest.skip("this version gets other advice")

    def updated(make):
        setup = f"import torchmetrics\n{make}\n{name}.to(device)"
        return run(program(setup, f"{name}.update({arguments})", f"{name}.compute()"), **given(torch.float32))

    before, found = updated(f"{name} = torchmetrics.{plain}")
    after, left = updated(example_with(words))

    assert found[0].example == example_with(words)
    assert (after["result"], [site for site in left if site.changes]) == (before["result"], [])


def test_the_settings_are_ones_that_lightning_and_torch_take():
    def step(module, loss, _):
        executed("prog_bar", self=module, loss=loss)
        executed("torch.full((), float(rate)", module=module, rate=3)

    runner = Trainer(max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    runner.fit(
        Net(extra=step),
        executed("DataLoader", DataLoader=torch.utils.data.DataLoader, dataset=[(torch.ones(8), 1)])["loader"],
    )

    assert (runner.callback_metrics["rate"], runner.progress_bar_metrics) == (3, {})
    assert executed("log_every_n_steps", Trainer=Trainer)["trainer"].log_every_n_steps == 200
    assert executed("AdamW", parameters=Net().parameters())["optimizer"].defaults["fused"]


def test_the_settings_are_ones_that_transformers_takes():
    transformers = pytest.importorskip("transformers")

    def arguments(words):
        return executed(words, TrainingArguments=transformers.TrainingArguments)["arguments"]

    def tokenizer(texts, **_):
        return transformers.BatchEncoding({"input_ids": torch.ones(len(texts))})

    assert arguments('non_blocking": True').accelerator_config.non_blocking
    assert (arguments("logging_nan").logging_nan_inf_filter, arguments("logging_steps").logging_steps) == (False, 200)
    assert type(executed("collate_fn", tokenizer=tokenizer)["collate_fn"](["a", "b"])) is dict
