"""A sync inside a library: the setting that removes it, or else the library's own line, with no saving promised."""

from pathlib import Path

import pytest
import torch
import torchmetrics
from edited import DEVICE, run, script, site_at
from jobs import Net, fit, loader

from lit_stallwatch import StallWatch, find_syncs
from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.syncs.choose import advise
from lit_stallwatch._model.journal import CallSite

FSDP = "torch/distributed/fsdp/fully_sharded_data_parallel.py:851 in forward"
DDP = ("torch/nn/parallel/distributed.py:1570 in _pre_forward", "torch/nn/parallel/distributed.py:1640 in forward")
MOVE = (
    "lightning/fabric/utilities/apply_func.py:104 in batch_to",
    "lightning/fabric/utilities/apply_func.py:110 in move_data_to_device",
)
TRANSFER = (*MOVE, "lightning/pytorch/core/hooks.py:620 in transfer_batch_to_device")
NAN_CHECK = ("torchmetrics/aggregation.py:93 in _cast_and_nan_check_input",)


def advice_for(frames, **versions):
    return advise(Sync(CallSite("train.py", 1, "y = model(x)", library=frames), code=UserCode(versions=versions)))


@pytest.mark.parametrize(
    ("frames", "library", "words"),
    [
        (("torch/distributed/fsdp/_runtime_utils.py:290 in _unshard", FSDP), "torch", "limit_all_gathers"),
        (("transformers/models/llama/modeling_llama.py:9 in forward", FSDP), "transformers", "newer transformers"),
        (DDP, "torch", "No edit of yours"),
        (("torch/distributed/utils.py:120 in to_map", *DDP), None, "Move the batch to the GPU yourself"),
        (TRANSFER, None, "Give the DataLoader pin_memory=True."),
        (("transformers/tokenization_utils_base.py:800 in to", *TRANSFER), None, "pinning alone leaves this sync"),
        ((*MOVE, "lightning/pytorch/loops/prediction_loop.py:270 in _predict_step"), "lightning", "predictions"),
        (("transformers/masking_utils.py:291 in _ignore_causal_mask_sdpa",), "transformers", "If no batch has padding"),
        (("torch/optim/lbfgs.py:330 in step", "torch/amp/grad_scaler.py:360 in step"), "torch", "fused=True"),
        (("torch/_tensor.py:1100 in __format__", "logging/__init__.py:360 in getMessage"), None, "Print less often"),
        (("wandb/util.py:600 in json_friendly",), None, "Print less often"),
        (("torch/_tensor.py:1100 in __format__", "timm/layers/a.py:6 in forward"), "timm", "newer timm"),
    ],
)
def test_the_innermost_library_decides(frames, library, words):
    advice = advice_for(frames)

    assert (advice.library, advice.fixable, words in advice.fix) == (library, library is None, True)
    assert "dimensional" not in advice.fix


@pytest.mark.parametrize(("version", "offered"), [("1.6.1", False), ("1.6.2", True), ("1.10.0.dev0", True)])
def test_an_option_is_offered_only_to_a_version_that_has_it(version, offered):
    advice = advice_for(NAN_CHECK, torchmetrics=version)

    assert ("nan_strategy" in advice.fix + advice.example) == offered


def test_a_metric_with_no_validate_args_is_not_told_to_use_it():
    metric, x = torchmetrics.R2Score().to(DEVICE), torch.arange(4.0, device=DEVICE)

    with find_syncs([metric, x]) as found:
        metric(x, x * 2)

    assert found.sites
    assert all("torchmetrics" in site.file and "validate_args" not in site.fix for site in found.sites)
    assert {site.changes for site in found.sites} == {None}


def test_a_librarys_lines_are_one_note_with_their_own_text():
    metric = torchmetrics.R2Score()

    def step(module, loss, _):
        metric(module.net[0].weight[0].detach(), module.net[0].weight[1].detach())

    report = fit(Net(extra=step), loader(6), watch=StallWatch(simulate_gpu=True, active=0))

    (note,) = [each for each in report["findings"] if each["sites"]]
    assert (note["subject"], note["severity"], note["saving"]) == ("torchmetrics", "note", None)
    assert "test_library_syncs.py" in note["message"]
    assert len({site["line"] for site in note["sites"]}) == len(note["sites"]) > 1
    for site in note["sites"]:
        assert site["text"] == Path(site["file"]).read_text().splitlines()[site["line"] - 1].strip()


@pytest.mark.parametrize("code", ["torch.linalg.eigh(x)", "torch.linalg.svd(x)"])
def test_an_operation_with_no_other_form_is_not_given_one(code):
    source = script(f"{code}  # sync")

    site = site_at(run(source, x=torch.eye(3, device=DEVICE))[1], source)

    assert ("no form of it" in site.fix, site.example, site.changes) == (True, None, None)


@pytest.mark.parametrize(
    ("source", "op", "words", "fixable"),
    [
        ("sparse = x.to_sparse()", "aten::to_sparse", "no form of it", False),
        ("torch.cuda.synchronize()\nbegan = time.time()", "torch.cuda.synchronize", "Keep it if the host", True),
        ("done.synchronize()\ny = x.to('cpu', non_blocking=True)", "Event.synchronize", "Keep it: this file", False),
    ],
)
def test_what_only_a_gpu_shows(source, op, words, fixable):
    location = CallSite("train.py", 1, source.split("\n")[0])

    advice = advise(Sync(location, op, code=UserCode({"train.py": source})))

    assert (words in advice.fix, advice.fixable) == (True, fixable)
