"""Notices when a private call of torch's or Lightning's changes. The rest are used by every test that fits."""

import inspect
import sys

import torch
from jobs import Net, loader, trainer
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch.profiler import profile

from lit_stallwatch._capture import internals


def test_the_waits_that_give_no_warning_still_go_through_what_is_patched():
    assert "_cuda_synchronize" in inspect.getsource(torch.cuda.synchronize)
    assert "_cuda_emptyCache" in inspect.getsource(torch.cuda.empty_cache)
    assert "synchronize" in vars(torch.cuda.Event)


def test_marks_land_in_a_trace_and_a_running_profiler_is_seen():
    assert not internals.profiler_in_use()
    with profile() as profiler, internals.fast_mark("mine"):
        assert internals.profiler_in_use()

    assert "mine" in {event.name for event in profiler.events()}


def test_autograds_numbers_and_thread():
    seen, before = [], internals.sequence_number()
    y = torch.ones(1, requires_grad=True) * 2
    y.register_hook(lambda _: seen.append(internals.in_backward()))
    y.backward()

    assert (internals.sequence_number() - before, seen, internals.in_backward()) == (1, [True], False)
    assert "_engine_run_backward" in inspect.getsource(torch.autograd.backward)


def test_the_way_into_compiled_code_is_told_from_the_way_out():
    def entered(function):
        found = []
        sys.setprofile(lambda frame, event, _: found.append(internals.enters_compiled_code(frame.f_code)))
        try:
            function(torch.ones(1))
        finally:
            sys.setprofile(None)
        return any(found)

    (compiled := torch.compile(lambda x: x + 1, backend="eager"))(torch.ones(1))

    assert (entered(compiled), entered(torch.compiler.disable(lambda x: x))) == (True, False)
    assert internals.compile_callbacks() is not None


def test_lightnings_regions_keep_their_names():
    runner = trainer(profiler=(profiler := SimpleProfiler()))
    runner.fit(Net(), loader(2), loader(1))

    hooks = {name.rpartition(".")[2] for name in profiler.recorded_durations}
    assert {
        "train_dataloader_next",
        "val_next",
        "batch_to_device",
        "training_step",
        "backward",
        "optimizer_step",
    } <= hooks
    assert runner.fit_loop.epoch_loop._batches_that_stepped == 2
    assert "result_metric" in _ResultCollection.metrics.__code__.co_varnames
