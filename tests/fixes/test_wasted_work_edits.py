"""Each edit and example for wasted work is run, and gives what the code that it replaces gave."""

import random

import pytest
import torch
import torch.nn.functional as F
from edited import pasted
from projects import advising, project_of, setup_of
from torch.utils.data import DataLoader

from lit_stallwatch._findings.wasted_work.graph_breaks import ONE_GRAPH
from lit_stallwatch._fixes import slow_code
from lit_stallwatch._fixes.wasted_work.optimizer_groups import MergeGroups
from lit_stallwatch._fixes.wasted_work.padding import GroupByLength, PadToTheLongest
from lit_stallwatch._fixes.wasted_work.recompute import KeepActivations
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.variant import Variant

TRAINING = """import torch
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 4))
groups = [{"params": [each], "weight_decay": 0.1 * each.dim()} for each in model.parameters()]
optimizer = torch.optim.AdamW(groups)
for _ in range(3):
    checkpoint(model, torch.randn(2, 4), use_reentrant=False).sum().backward()
    optimizer.step()
"""


def ran(code, **names):
    exec(code, names)
    return names


def train_alike(one, other):
    return all(map(torch.equal, one["model"].parameters(), other["model"].parameters()))


def test_calling_a_layer_directly_trains_as_checkpointing_it_did():
    (fix := KeepActivations()).calls = [CallSite("train.py", 8)]

    (site,) = fix.sites(setup_of(TRAINING), fix.advice)

    assert site.replacement == "model(torch.randn(2, 4)).sum().backward()"
    assert train_alike(ran(TRAINING), ran(pasted(TRAINING, site)))


@pytest.mark.parametrize(
    ("source", "framework", "replacement"),
    [
        ("model.gradient_checkpointing_enable({})", None, "model.gradient_checkpointing_disable()"),
        (
            "TrainingArguments(gradient_checkpointing=True)",
            "transformers",
            "TrainingArguments(gradient_checkpointing=False)",
        ),
        ("TrainingArguments(gradient_checkpointing=args.it)", "transformers", None),
        ("model.activation_checkpointing_enable()", None, "model.activation_checkpointing_disable()"),
        (
            "TrainingArguments(activation_checkpointing=True)",
            "transformers",
            "TrainingArguments(activation_checkpointing=False)",
        ),
        ("model.set_grad_checkpointing()", None, None),
    ],
)
def test_a_librarys_checkpointing_is_turned_off_where_it_is_turned_on(source, framework, replacement):
    (site,) = KeepActivations().sites(setup_of(source, framework), KeepActivations.advice)

    assert site.replacement == replacement


def test_checkpointing_that_a_trainer_has_by_default_is_turned_off_in_its_arguments():
    project = project_of("arguments = TrainingArguments('out')\n", framework="transformers")

    variant = KeepActivations().write(project, advising("recompute")).applied_to(Variant())

    assert (
        variant.text(project.layout.files[0]) == "arguments = TrainingArguments('out', gradient_checkpointing=False)\n"
    )


def test_merged_groups_train_as_the_many_did():
    project = project_of(TRAINING)
    variant = MergeGroups().write(project, advising("optimizer_groups")).applied_to(Variant())

    merged = ran(variant.text(project.layout.files[0]))

    assert len(merged["optimizer"].param_groups) == 2 and train_alike(ran(TRAINING), merged)
    assert len(ran(MergeGroups.advice.example, **ran(TRAINING))["optimizer"].param_groups) == 2


@pytest.mark.parametrize("more", ['optimizer.param_groups[3]["lr"] = 0', "optimizer.load_state_dict(saved)"])
def test_groups_that_the_script_tells_apart_or_loads_are_not_merged(more):
    assert MergeGroups().write(project_of(TRAINING + more), advising("optimizer_groups")) is None


@pytest.mark.parametrize(("function", "padding"), [("collate", '"longest"'), ("tokenize_one", None)])
def test_a_tokenizer_pads_to_the_longest_only_where_it_gets_the_whole_batch(function, padding):
    source = f'def {function}(texts):\n    return tokenizer(texts, padding="max_length")\n'

    (site,) = PadToTheLongest(512).sites(setup_of(source), PadToTheLongest.advice)

    assert (site.line, site.replacement) == (2, padding and f"return tokenizer(texts, padding={padding})")


def test_the_examples_for_padding_keep_every_sample_and_pad_less():
    lengths = [1, 9, 2, 8, 1, 9]
    dataset = [torch.ones(length) for length in lengths]

    def collate(samples):
        return ran(PadToTheLongest.advice.example, torch=torch, samples=samples)["batch"]

    given = {"lengths": lengths, "batch_size": 2, "random": random, "DataLoader": DataLoader}
    batches = list(ran(GroupByLength.advice.example, dataset=dataset, collate=collate, **given)["loader"])

    assert sorted(batch.size(1) for batch in batches) == [1, 8, 9]
    assert sum(batch.sum() for batch in batches) == sum(lengths)


@pytest.mark.parametrize("limit", [1.0, 9.0])
def test_selecting_gives_what_the_branch_gave(limit):
    x = torch.tensor([1.0, 4.0])

    selected = ran(ONE_GRAPH.example, torch=torch, x=x, peak=x.max(), limit=limit)["x"]

    assert torch.equal(selected, x / x.max() if x.max() > limit else x)


def test_one_call_gives_the_loss_of_the_loop():
    logits, targets = torch.randn(2, 3, 5), torch.randint(5, (2, 3))
    losses = [F.cross_entropy(logits[row, at], targets[row, at]) for row in range(2) for at in range(3)]

    loss = ran(slow_code.TINY_OPERATIONS.example, F=F, logits=logits, targets=targets)["loss"]

    assert torch.allclose(loss, sum(losses) / 6)
