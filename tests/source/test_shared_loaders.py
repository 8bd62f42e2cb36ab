"""An edit to a line that makes several loaders changes the training's alone."""

import runpy
from pathlib import Path

import pytest
import torch
from projects import advising, record_of, write
from torch.utils.data import DataLoader, TensorDataset

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._model.script_layout import Caller, Flag, Layout
from lit_stallwatch._script.trial.callers import callers_with
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.candidates import Diagnosed
from lit_stallwatch._tune.left import left_to_do

START = """\
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args([])
sets = {"train": rows, "test": held}
"""
MAKE = "def make(dataset, shuffle=False):\n    return DataLoader(dataset, batch_size=2, shuffle=shuffle)\n"
BOTH = "train = make(rows)\ntest = make(held)\n"
SCRIPTS = {
    "a function": MAKE + BOTH,
    "one line": MAKE + "train, test = make(rows), make(held)\n",
    "one line, with no name for a dataset": MAKE + "test, train = make(sets['test']), make(sets['train'])\n",
    "two functions deep": MAKE
    + "def load(name):\n    return make(sets[name])\ntrain = load('train')\ntest = load('test')",
    "a literal": "def make(dataset):\n    return DataLoader(dataset, batch_size=2, num_workers=0)\n" + BOTH,
    "a flag": "def make(dataset):\n    return DataLoader(dataset, batch_size=2, num_workers=args.workers)\n" + BOTH,
    "a parameter": "def make(dataset, count=0):\n    return DataLoader(dataset, 2, num_workers=count)\n" + BOTH,
    "a parameter by position": "def make(dataset, count):\n    return DataLoader(dataset, 2, num_workers=count)\n"
    "train = make(rows, args.workers)\ntest = make(held, args.workers)\n",
    "its own options": "def make(dataset, **options):\n    return DataLoader(dataset, **options)\n" + BOTH,
    "shared options": "options = {}\ndef make(dataset):\n    return DataLoader(dataset, **options)\n" + BOTH,
    "a method": "class Data:\n    def make(self, dataset):\n        return DataLoader(dataset, 2)\n"
    "train = Data().make(rows)\ntest = Data().make(held)\n",
    "a method of an object that a config makes": "class Data:\n    def make(self, dataset):\n"
    "        return DataLoader(dataset, 2)\nkind = Data\ndata = kind()\n"
    "train = data.make(rows)\ntest = data.make(held)\n",
    "a dict comprehension": "train, test = {split: DataLoader(sets[split], 2) for split in sets}.values()\n",
    "a list comprehension": "test, train = [DataLoader(each, 2) for each in (held, rows)]\n",
    "a function in a comprehension": MAKE
    + "train, test = {name: make(each) for name, each in sets.items()}.values()\n",
    "a loop": "made = []\nfor split in sets:\n    dataset = sets[split]\n    made.append(DataLoader(dataset, 2))\n"
    "train, test = made\n",
    "a registry": "def make(split):\n    return DataLoader(sets[split], 2)\nmakers = [make]\n"
    "train = makers[0]('train')\ntest = make('test')\n",
    "a registry and a truth value": "def make(dataset, is_train):\n    return DataLoader(dataset, 2)\nmakers = [make]\n"
    "train = makers[0](rows, True)\ntest = make(held, False)\n",
    "a lambda": "first = rows\nmake = lambda dataset: DataLoader(dataset)\n" + BOTH,
    "one constant": "N = 0\ntrain = DataLoader(rows, 2, num_workers=N)\ntest = DataLoader(held, 2, num_workers=N)\n",
    "one flag": "train = DataLoader(rows, num_workers=args.workers)\n"
    "test = DataLoader(held, num_workers=args.workers)\n",
    "one dictionary": "options = {'num_workers': 0}\ntrain = DataLoader(rows, **options)\n"
    "test = DataLoader(held, **options)\n",
}


def run(source):
    """Gives the script's variables, and what a trial records of the training's loader."""
    rows, layout = TensorDataset(torch.arange(6)), Layout([path := str(Path("train.py").resolve())])
    layout.flags = {"workers": Flag(["--workers"], True)}

    def recording(dataset, *args, **options):
        if dataset is rows:
            callers = [each for each in callers_with(dataset) if each.place[0] == path]
            layout.loaders, layout.loader_callers = [callers[0].place], [callers]
            layout.given_keywords = list(options)
        layout.made_beside.append(dataset is rows)
        return DataLoader(dataset, *args, **options)

    Path(path).write_text(source)
    return runpy.run_path(path, {"DataLoader": recording, "rows": rows, "held": [0, 1, 2]}), layout


def project_of(source, framework=None):
    return Project(Variant(), run(source)[1], [], framework)


@pytest.mark.parametrize(
    ("choice", "is_edited"),
    [
        ("if epoch == 15:\n        dataset = held", False),
        ("dataset = rows if epoch < 15 else held", False),
        ("dataset = [rows, held][epoch // 15]", False),
        ("rate = 1 if epoch < 15 else 0.1", True),
    ],
)
@pytest.mark.parametrize("making", ["DataLoader(dataset, 2)", "make(dataset)"])
def test_no_workers_for_a_line_that_gets_another_dataset_in_a_late_epoch(choice, making, is_edited):
    first = "" if choice.startswith("dataset") else "dataset = rows\n"
    loop = f"for epoch in range(2):\n    {choice}\n    loader = {making}\n"

    project = project_of(MAKE + first + loop)

    assert bool(write(project, "num_workers", 2)) == is_edited
    assert (fix_named("num_workers").why_not_written(project, advising("num_workers", 2)) is None) == is_edited


def edited(change):
    assert not change.to_set
    (text,) = change.applied_to(Variant()).edited.values()
    return text


@pytest.mark.parametrize("name", SCRIPTS)
def test_only_the_trainings_loader_gets_workers_and_can_get_more(name):
    source = START + SCRIPTS[name]
    for workers in (1, 2):
        source = edited(write(project_of(source), "num_workers", workers))

        names = run(source)[0]

        assert (names["train"].num_workers, names["test"].num_workers) == (workers, 0), source


@pytest.mark.parametrize("name", SCRIPTS)
def test_two_settings_go_to_the_trainings_loader_together(name):
    project = project_of(START + SCRIPTS[name])

    names = run(edited(write(project, "num_workers", 2) + write(project, "pin_memory", True)))[0]

    assert [(names[each].num_workers, names[each].pin_memory) for each in ("train", "test")] == [(2, True), (0, False)]


def test_a_shared_function_gets_a_parameter_with_the_old_value_as_its_default():
    source = edited(write(project_of(START + MAKE + BOTH), "num_workers", 2))

    assert "def make(dataset, shuffle=False, num_workers=0):" in source and "make(rows, num_workers=2)" in source


@pytest.mark.parametrize("name", ["a function", "a dict comprehension", "a function in a comprehension"])
def test_a_dataset_that_is_no_table_is_still_indexed_row_by_row(name):
    names = run(edited(write(project_of(START + SCRIPTS[name]), "index_by_batch")))[0]

    assert names["train"].batch_size is None and [each[0].tolist() for each in names["train"]] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]
    assert [each.tolist() for each in names["test"]] == [[0, 1], [2]]


@pytest.mark.parametrize(
    "script",
    [
        MAKE + "train = make(rows)\n",
        MAKE + "train = spawn(make) if args.workers else make(rows)\n",
        "for epoch in range(2):\n    dataset = rows\n    train = DataLoader(dataset, 2)\n",
    ],
)
def test_a_line_that_makes_only_the_trainings_loader_is_edited_in_place(script):
    assert len(write(project_of(START + script), "num_workers", 2).edits) == 1


def test_a_helper_in_another_file_keeps_its_value_for_scripts_that_never_ran():
    Path("helper.py").write_text("from torch.utils.data import DataLoader\n" + MAKE)
    Path("train.py").write_text("from helper import make\nmake(rows)\n")
    helper, train = (str(Path(name).resolve()) for name in ("helper.py", "train.py"))
    layout = Layout([helper, train], loaders=[(helper, 3)], loader_callers=[[Caller((helper, 3)), Caller((train, 2))]])
    change = write(Project(Variant(), layout, [], None), "num_workers", 2)

    texts = change.applied_to(Variant()).edited
    assert "num_workers=0" in texts[helper] and "make(rows, num_workers=2)" in texts[train]


@pytest.mark.parametrize(
    "script",
    [
        MAKE + "train, test = map(make, (rows, held))\nmake(held)\n",
        MAKE + "train, test = map(make, (rows, held))\n",
        "train, test = [DataLoader(each) for each in sets.values()]\n",
        "make = lambda dataset: DataLoader(dataset)\n" + BOTH,
    ],
)
def test_where_the_loaders_cannot_be_told_apart_the_result_says_so(script):
    project = project_of(START + script)
    words = {"title": "It waits", "message": "", "fix": "Set num_workers=2."}
    waits = Finding(kind="data_wait", severity="warning", advised={"num_workers": 2}, **words)

    (left,) = left_to_do(Diagnosed(Variant(), Measured(Results(findings=[waits]), record_of(project), 10), []), [])

    assert write(project, "num_workers", 2) is None and "makes other loaders too" in left.fix


@pytest.mark.parametrize(("held_out", "is_edited"), [("Rows", True), ("Held", False)])
def test_a_trainer_gets_no_workers_where_it_evaluates_a_dataset_that_was_not_looked_at(held_out, is_edited):
    classes = "".join(f"class {name}:\n    def __getitem__(self, index): ...\n" for name in {"Rows", held_out})
    Path("train.py").write_text(classes + f'Trainer(TrainingArguments("out"), Rows(), eval_dataset={held_out}())\n')
    layout = Layout([str(Path("train.py").resolve())], dataset_classes=["Rows", "object"])

    project = Project(Variant(), layout, [], "transformers")

    assert bool(write(project, "num_workers", 2)) == is_edited


def test_what_is_left_to_set_has_the_number_of_workers_that_was_timed():
    workers = fix_named("num_workers")
    (finding := workers.worth_a_trial(2)).advised.update(num_workers=6)

    assert workers.words_for(finding) == "Give the training's loader num_workers=6."
