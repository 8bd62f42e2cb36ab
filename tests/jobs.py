"""Small jobs for the tests, and ways to read what they left."""

import gc
import os
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch
from clocks import sleep
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, Dataset

from lit_stallwatch import StallWatch

QUIET = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
# For the start of a script that has workers and no main guard. From Python 3.14 on, they are not forked by default.
FORKS = "import multiprocessing; multiprocessing.set_start_method('fork', force=True); "
_MATRIX = torch.ones(256, 256)
_SCRIPT_LIMIT_S = 600  # only there to end a script that hangs


def multiply(products):
    """Real work for a healthy step in real time, where a sleep would be a stall. Each takes about 0.5 ms."""
    for _ in range(products):
        torch.mm(_MATRIX, _MATRIX)


class Batches(Dataset):
    """`fetch_ms` is a number, or a function of the batch's index."""

    def __init__(self, count, fetch_ms=0):
        self.count, self.fetch_ms = count, fetch_ms
        self.batch = (torch.linspace(-1, 1, 32).reshape(4, 8), torch.tensor([0, 1, 0, 1]))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        sleep(self.fetch_ms(index) if callable(self.fetch_ms) else self.fetch_ms)
        return self.batch


def loader(count=40, fetch_ms=0, **options):
    return DataLoader(Batches(count, fetch_ms), batch_size=None, **options)


class Net(pl.LightningModule):
    """`extra(module, loss, batch_idx)` runs in each training step.

    Forward takes `forward_ms` on the fake clock. In real time, give it matrix `products` to do.
    """

    def __init__(self, forward_ms=0, extra=None, products=0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 2))
        self.forward_ms, self.extra, self.products = forward_ms, extra, products

    def loss(self, batch):
        sleep(self.forward_ms)
        multiply(self.products)
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.extra:
            self.extra(self, loss, batch_idx)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def trainer(*callbacks, **options):
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "logger": False, "num_sanity_val_steps": 0}
    return pl.Trainer(callbacks=list(callbacks), **{**QUIET, **defaults, **options})


def fit(model=None, data=None, validation=None, *, watch=None, callbacks=(), **options):
    """The report of a fit. Unless a `watch` is given, there is no window."""
    watch = watch or StallWatch(active=0)
    trainer(watch, *callbacks, **options).fit(model or Net(), loader() if data is None else data, validation)
    return watch.report().to_dict()


def warned(report):
    return [finding["kind"] for finding in report["findings"] if finding["severity"] == "warning"]


def blamed(report):
    """`warned`, for a job in real time. A shared machine may slow down in the middle of one, and is rightly told so."""
    return [kind for kind in warned(report) if kind != "slowdown"]


def caveats(report):
    """Of a job in real time, without those that rightly tell of a busy machine."""
    of_the_machine = ("had a core for only", "far longer than any other", "it became slower")
    return [each for each in report["caveats"] if not any(words in each for words in of_the_machine)]


def finding(report, kind):
    return next(finding for finding in report["findings"] if finding["kind"] == kind)


def sites(report):
    return [site for finding in report["findings"] for site in finding["sites"]]


def sync_sites(report):
    kinds = ("sync", "blocking_copy", "allocator")
    return [site for finding in report["findings"] if finding["kind"] in kinds for site in finding["sites"]]


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def global_state():
    """All that StallWatch ever changes in a process."""
    import torch._dynamo.callback
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

    compiles = torch._dynamo.callback.callback_handler
    return {
        "gc": list(gc.callbacks),
        "filters": type(warnings.filters),
        "environment": [os.environ.get(name) for name in ("KINETO_LOG_LEVEL", "TEARDOWN_CUPTI")],
        "profile": sys.getprofile(),
        "profiler": (torch.autograd._profiler_enabled(), torch.autograd.profiler.profile._prepare_trace),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "operators": torch._ops.OpOverloadPacket.__call__,
        "backward": torch.autograd.backward,
        "optimizer": (len(optimizers._global_optimizer_pre_hooks), len(optimizers._global_optimizer_post_hooks)),
        "compiles": (list(compiles.start_callbacks), list(compiles.end_callbacks)),
        "loaders": (DataLoader.__iter__, dict(vars(torch.utils.data.dataloader._BaseDataLoaderIter))),
        "save": torch.serialization._open_zipfile_writer,
        "switching": sys.getswitchinterval(),
        "log": _ResultCollection.update_metrics,
        "cuda": torch.cuda.is_available() and (torch.cuda.get_sync_debug_mode(), torch._C._cuda_synchronize),
    }


def python(*arguments, input=None, **options):
    paths = [str(ROOT / "tests"), str(ROOT / "benchmarks"), *filter(None, sys.path)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **options.pop("env", {})}
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes, **options) as process:
        try:
            output = process.communicate(input, timeout=_SCRIPT_LIMIT_S)
        except BaseException:
            _kill_with_descendants(process.pid)
            raise
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _kill_with_descendants(pid):
    """torchrun starts each rank in a session of its own, which a signal to the group would miss."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def script(code, *launcher, **options):
    Path("job.py").write_text(code)
    return python(*launcher, "job.py", **options)
