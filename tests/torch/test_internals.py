"""Notices when a private call of torch's or Lightning's changes. The rest are used by every test that fits."""

import argparse
import inspect
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest
import torch
from jobs import Net, loader, trainer
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch._subclasses import FakeTensorMode
from torch.profiler import profile

from lit_stallwatch import StallWatch
from lit_stallwatch._torch import loader_internals, torch_internals


def test_the_waits_that_give_no_warning_still_go_through_what_is_patched():
    assert "_cuda_synchronize" in inspect.getsource(torch.cuda.synchronize)
    assert "_cuda_emptyCache" in inspect.getsource(torch.cuda.empty_cache)
    assert "synchronize" in vars(torch.cuda.Event)


def test_marks_land_in_a_trace_and_a_running_profiler_is_seen():
    assert not torch_internals.profiler_in_use()
    with profile() as profiler, torch_internals.fast_mark("mine"):
        assert torch_internals.profiler_in_use()

    assert "mine" in {event.name for event in profiler.events()}


def test_autograds_numbers_and_thread():
    seen, before = [], torch_internals.sequence_number()
    y = torch.ones(1, requires_grad=True) * 2
    y.register_hook(lambda _: seen.append(torch_internals.in_backward()))
    y.backward()

    assert (torch_internals.sequence_number() - before, seen, torch_internals.in_backward()) == (1, [True], False)
    assert "_engine_run_backward" in inspect.getsource(torch.autograd.backward)


def test_a_partial_backward_pass_and_a_gradients_readers_are_seen():
    seen, x = [], torch.ones(1, requires_grad=True)
    has_readers = torch_internals.watch_for_gradient_readers(y := x * 2)
    had_readers = has_readers()
    y.register_hook(lambda _: seen.append(torch_internals.in_partial_backward()))
    loss = y * 2
    del y

    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()

    assert (had_readers, has_readers(), seen) == (False, True, [True, False])


def test_the_compiler_has_its_callbacks():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    assert torch_internals.compile_callbacks() is not None


def test_a_profiler_shows_whether_it_has_finished_and_its_trace_can_be_freed():
    with profile() as profiler:
        assert not torch_internals.has_finished(profiler.profiler)
    assert torch_internals.has_finished(profiler.profiler)

    trace = weakref.ref(profiler.profiler)
    torch_internals.forget_trace(profiler)
    assert trace() is None


def test_a_profiler_can_stop_without_parsing_its_events():
    with profile() as profiler:
        torch.ones(1)
        torch_internals.skip_parsing(profiler)
    profiler.export_chrome_trace("trace.json")

    assert (list(profiler.events()), "aten::ones" in Path("trace.json").read_text()) == ([], True)


def test_a_trace_of_the_host_has_no_device_events():
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(1)
        torch_internals.skip_parsing(profiler)

    assert not torch_internals.has_device_events(profiler)


def test_another_thread_can_end_a_session_and_start_its_own():
    ours = torch_internals.new_profiler([torch.profiler.ProfilerActivity.CPU], sync_records=False)
    ours.prepare_trace()

    def take_over():
        torch_internals.end_session(ours)
        with profile() as theirs:
            torch.ones(1)
        return {event.name for event in theirs.events()}

    with ThreadPoolExecutor() as pool:
        assert "aten::ones" in pool.submit(take_over).result()


def test_a_tensor_with_its_own_dispatch_is_told_from_a_plain_one():
    with FakeTensorMode():
        fake = torch.ones(1)

    assert list(map(torch_internals.has_own_dispatch, [torch.ones(1), torch.nn.Parameter(), fake])) == [
        False,
        False,
        True,
    ]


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


def test_a_loaders_iterator_shows_its_settings():
    table = torch.utils.data.TensorDataset(torch.ones(12, 2))
    iterator = iter(torch.utils.data.DataLoader(table, batch_size=4, num_workers=1, prefetch_factor=3))

    settings, prefetch, sampler = loader_internals.settings_of(iterator)

    assert (settings.workers, settings.batch_size, settings.iterable, prefetch, len(sampler)) == (1, 4, False, 3, 3)
    assert loader_internals.dataset_of(iterator) is table and loader_internals.fetches_tensor_rows(iterator)
    assert loader_internals.is_unused(iterator) and next(iterator) and not loader_internals.is_unused(iterator)


def test_the_functions_by_which_a_fetch_is_told_apart_are_still_there():
    source = inspect.getsource(torch.utils.data.dataloader)

    for name in ("_get_data", "_try_get_data", "_next_index", "_shutdown_workers"):
        assert f"def {name}(" in source
    assert "self._worker_init_fn = " in source and f"worker.{loader_internals.WORKER_LOOP}" in source


def test_saving_goes_through_its_writer():
    assert f"with {torch_internals.SAVE_WRITER[1]}(" in inspect.getsource(torch.save)


def test_a_compiled_module_is_known_in_both_of_its_forms():
    plain, in_place = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    in_place.compile(backend="eager")

    forms = [plain, torch.compile(plain, backend="eager"), in_place]
    assert list(map(torch_internals.is_compiled, forms)) == [False, True, True]


def test_each_optimizers_step_is_wrapped_by_the_function_that_we_replace():
    assert "self.profile_hook_step(" in inspect.getsource(torch.optim.Optimizer._patch_step_function)


def test_each_stage_of_a_trainer_attaches_its_callbacks_through_the_connector():
    assert "_callback_connector._attach_model_callbacks()" in inspect.getsource(type(trainer())._run)
    assert _CallbackConnector._reorder_callbacks([]) == []


def test_a_main_script_can_be_run_from_its_code_and_a_parser_shows_its_flags():
    (parser := argparse.ArgumentParser(add_help=False)).add_argument("--workers")

    assert runpy._run_module_code(compile("x = __file__", "a.py", "exec"), None, "m", script_name="a.py")["x"] == "a.py"
    assert [action.option_strings for action in parser._actions] == [["--workers"]]


def test_the_callbacks_own_hooks_are_hidden_from_the_compiler(monkeypatch):
    hook, skipped = StallWatch.on_train_batch_start, []
    monkeypatch.setattr(import_module("torch._dynamo.eval_frame"), "skip_code", skipped.append)

    torch_internals.hide_from_compiler(set())

    assert hook.__code__ in skipped


def test_a_new_hook_shows_its_dictionary_and_a_mode_stops_our_operators():
    assert "hooks_dict" in torch_internals.NEW_HOOK.co_varnames
    assert torch_internals.may_run_operators()
    with FakeTensorMode():
        assert not torch_internals.may_run_operators()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 keeps no record of a function that it gives up")
def test_the_compiler_tells_where_it_broke_a_graph_even_in_a_loop():
    def in_a_loop(x):
        for _ in range(2):
            x = x * 2 if x.sum() > 0 else x
        return x

    torch.compiler.reset()
    torch.compile(in_a_loop, backend="eager")(torch.ones(2))
    places = [stack[-1][:2] for _, stack in torch_internals.graph_breaks()]
    torch.compiler.reset()

    assert (__file__, in_a_loop.__code__.co_firstlineno + 2) in places
