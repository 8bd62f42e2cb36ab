"""However the Trainer is set up, the run is the same with StallWatch as without."""

import copy
import pickle
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from jobs import Batches, Net, fit, global_state, loader, script, trainer
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from lit_stallwatch import StallWatch


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[at].parameters(), lr=0.1) for at in (0, 2)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter([Batches(1)[0]] * 12)


class Pair(Net):
    def training_step(self, batch):
        return self.loss(batch["a"]) + self.loss(batch["b"])


class OwnFetch(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class SecondOrder(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class Skipping(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 11 else None


def logs(module, loss, _):
    module.log_dict({"loss": loss, "rate": 0.1}, prog_bar=True)


# The model, the data, the Trainer's options, and the steps that two epochs come to.
SETUPS = {
    "accumulation": (Net, lambda: loader(12), {"accumulate_grad_batches": 3}, 24),
    "manual, two optimizers": (Manual, lambda: loader(12), {}, 24),
    "mixed precision": (Net, lambda: loader(12), {"precision": "bf16-mixed", "gradient_clip_val": 1.0}, 24),
    "iterable": (Net, lambda: DataLoader(Stream(), batch_size=None), {}, 24),
    "combined": (Pair, lambda: CombinedLoader({"a": loader(12), "b": loader(5)}, "max_size_cycle"), {}, 24),
    "dataloader_iter": (OwnFetch, lambda: loader(12), {}, 24),
    "lbfgs": (SecondOrder, lambda: loader(12), {}, 24),
    "cut epochs": (Skipping, lambda: loader(20), {}, 24),
    "workers forked in a window": (Net, lambda: loader(6, num_workers=1), {}, 12),
    "fast_dev_run": (Net, lambda: loader(12), {"fast_dev_run": True}, 1),
    "simple profiler": (Net, lambda: loader(12), {"profiler": "simple"}, 24),
    "progress bar": (lambda: Net(extra=logs), lambda: loader(12), {"enable_progress_bar": True}, 24),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_weights_are_bit_identical_and_every_step_is_counted(setup):
    make_model, make_data, options, steps = SETUPS[setup]
    trainer(max_epochs=2, **options).fit(bare := make_model(), make_data())
    before = global_state()

    report = fit(watched := make_model(), make_data(), max_epochs=2, watch=StallWatch(wait=3), **options)

    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert report["loops"]["train"]["steps"] == steps
    assert report["loops"]["train"]["breakdown_ms"]["backward"] > 0
    assert len(report["windows"]) == 1
    assert global_state() == before


def test_resuming_mid_run_and_after_the_end():
    first = trainer(StallWatch(active=0))
    first.fit(Net(), loader(8))
    first.save_checkpoint("last.ckpt")
    assert not any("StallWatch" in key for key in torch.load("last.ckpt", weights_only=False)["callbacks"])

    for epochs, steps in ((2, {"train": 8}), (1, {})):
        trainer(watch := StallWatch(), max_epochs=epochs).fit(Net(), loader(8), ckpt_path="last.ckpt")
        assert {name: loop["steps"] for name, loop in watch.report().to_dict()["loops"].items()} == steps


def test_lr_find_is_not_taken_for_the_run():
    model, runner = Net(), trainer(watch := StallWatch(active=0))
    model.lr = 0.1
    Tuner(runner).lr_find(model, loader(20), num_training=15)
    runner.fit(model, loader(20))

    assert watch.report().to_dict()["loops"]["train"]["steps"] == 20
    assert not Path("stallwatch/run_2").exists()


class Pickler(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 18:
            watch = trainer.callbacks[0]
            self.copies = pickle.loads(pickle.dumps((watch, trainer.profiler, trainer.logger))), copy.deepcopy(watch)


def test_what_it_touches_can_be_pickled_in_the_middle_of_a_window():
    fit(watch=StallWatch(), callbacks=[pickler := Pickler()], logger=TensorBoardLogger("logs"))

    (watch, profiler, logger), _ = pickler.copies
    with profiler.profile("anything"):
        logger.log_metrics({"x": 1.0}, 0)
    assert fit(data=loader(5), watch=watch)["loops"]["train"]["steps"] == 5


def test_lightning_cli_builds_it_from_arguments():
    code = """
from jobs import Net, loader
from lightning.pytorch.cli import LightningCLI

class Job(Net):
    def __init__(self):
        super().__init__()
    def train_dataloader(self):
        return loader(8)

LightningCLI(Job, args=["fit", "--trainer.max_epochs=1", "--trainer.accelerator=cpu",
    "--trainer.callbacks+=lit_stallwatch.StallWatch", "--trainer.callbacks.dirpath=out",
    "--trainer.callbacks.active=0"])
"""
    done = script(code)

    assert done.returncode == 0, done.stderr
    assert Path("out/report.json").exists()


@pytest.mark.parametrize("whole_module", [False, True])
def test_it_adds_no_graph_and_no_recompile(whole_module):
    def graphs(*callbacks):
        torch.compiler.reset()
        made = []

        def backend(graph, _):
            made.append(len(graph.graph.nodes))
            return graph.forward

        model = Net(extra=None if whole_module else logs)
        if whole_module:
            model = torch.compile(model, backend=backend)
        else:
            model.net = torch.compile(model.net, backend=backend, fullgraph=True)
        trainer(*callbacks).fit(model, loader(10))
        return made

    assert graphs(StallWatch(wait=2)) == graphs() != []


def test_warnings_set_to_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
        report = fit(data=loader(25, fetch_ms=5), watch=StallWatch())

    assert len(report["windows"]) == 1


def test_a_log_folder_on_a_remote_file_system(tmp_path):
    remote = f"memory://{tmp_path.name}"
    for _ in range(2):
        fit(data=loader(10), watch=StallWatch(), default_root_dir=remote)

    files = fsspec.filesystem("memory")
    for name in ("report.json", "report.html", "raw/train_1/rank0.json.gz", "run_2/report.json"):
        assert files.exists(f"{remote}/stallwatch/{name}")
    assert list(Path().iterdir()) == []


def test_another_accelerator_falls_back_to_host_clocks_and_says_so():
    from lit_stallwatch import Watcher

    with Watcher(device="mps", active=0) as watch:
        for _ in watch.steps(range(5)):
            pass

    report = watch.report().to_dict()
    assert report["loops"]["train"]["hidden_data_wait_ms"] is None
    assert any("no device clock for mps" in caveat for caveat in report["caveats"])


def test_a_deep_copy_of_the_trainer_made_mid_run_works_and_is_not_measured():
    copies = []
    report = fit(
        Net(extra=lambda module, loss, step: step == 5 and copies.append(copy.deepcopy(module.trainer.profiler)))
    )

    with copies[0].profile("[Strategy]Any.backward") as name:
        assert name == "[Strategy]Any.backward"
    assert report["loops"]["train"]["steps"] == 40


def test_the_followed_step_leaves_autograd_alone():
    def step(module, loss, _):
        x = torch.ones(2, 8, requires_grad=True)
        (moved := (x * module.net[0].weight[0]).detach().requires_grad_().cpu()).sum().backward()
        with torch.no_grad():
            total = module.net(x).cpu()
        total += module.net(x)
        assert moved.grad is not None

    assert fit(Net(extra=step), loader(3))["loops"]["train"]["steps"] == 3


def test_a_fit_after_a_validation_is_a_run_of_its_own():
    runner = trainer(watch := StallWatch(active=0))
    runner.validate(Net(), loader(5), verbose=False)
    runner.fit(Net(), loader(5), loader(3))

    assert watch.report().to_dict()["loops"]["validate"]["steps"] == 3
