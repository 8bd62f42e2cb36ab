"""Advice for syncs inside a library: those that the user's settings cause, and those that it always makes."""

import re
import sys
from dataclasses import dataclass
from functools import lru_cache

from packaging.version import InvalidVersion, Version

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.loader.pin_memory import PinMemory
from lit_stallwatch._fixes.syncs.keep_on_device import KeepOnDevice
from lit_stallwatch._fixes.syncs.log_a_tensor import LogATensor
from lit_stallwatch._fixes.syncs.no_progress_bar import NoProgressBar
from lit_stallwatch._fixes.syncs.non_blocking import NonBlocking
from lit_stallwatch._fixes.syncs.operations import DOWNLOAD, PRINT

_FRAME = re.compile(r"(?:.*(?:site|dist)-packages[/\\])?(.*):(\d+) in (.*)", re.DOTALL)
# These parts of torch have syncs of their own. The rest of it only does what its caller asked for.
_TORCH_COMPONENT = re.compile(
    r"torch/(optim|amp|cuda/amp|distributed|distributions|nn/parallel|nn/utils/rnn|nn/modules/(?!module\.py))"
)
_FORWARDING_PACKAGES = ("torch", "lightning_utilities", *sys.stdlib_module_names)
# These read the tensors that they are handed, so it is the user's call that makes the sync.
_LOGGERS = ("tqdm", "rich", "loguru", "absl", "wandb", "mlflow", "tensorboardX", "comet_ml", "neptune", "aim")
_ARRAY_USERS = ("numpy", "scipy", "sklearn", "pandas", "matplotlib")


@dataclass(frozen=True, slots=True)
class LibraryFrame:
    depth: int  # its place in the stack, where 0 is the innermost frame
    path: str  # such as torchvision/ops/boxes.py
    line: int
    function: str

    @property
    def package(self) -> str:
        return self.path.partition("/")[0].removesuffix(".py")


_NAN_CHECK = Advice(
    "torchmetrics checks each value for NaN",
    'From torchmetrics 1.6.2 on, make the metric with nan_strategy="disable", if you give it no weights. A NaN then '
    "makes the result NaN, and is no longer left out.",
    "training",
    'mean = torchmetrics.MeanMetric(nan_strategy="disable")',
)
_OLD_NAN_CHECK = Advice(
    _NAN_CHECK.what,
    "This version of torchmetrics can't switch that off. Upgrade it, or keep a sum of your own, which a NaN makes NaN.",
    "training",
    KeepOnDevice.advice.example,
)
# Syncs that a setting causes. Each key is a pattern for the library's frames, written as "path in function", one to a
# line and innermost first. It must match from the first line.
_SETTINGS = {
    r"(\w*lightning\w*/.*\n)*.*logger_connector/result\.py in metrics": NoProgressBar.advice,
    r"(\w*lightning\w*/.*\n)*.*logger_connector\.py in log_metrics": Advice(
        "Lightning reads the logged values back each time it writes to the logger",
        "Write less often: raise the Trainer's log_every_n_steps. In validation and test, don't log with on_step=True.",
        "training",
        "trainer = Trainer(log_every_n_steps=200)",
    ),
    r".*core/module\.py in __to_tensor": LogATensor.advice,
    r"(\w*lightning\w*/.*\n)*\w*lightning\w*/.* in \w*batch_to_device": PinMemory.advice,
    r"(.*\n)+.*apply_func\.py in batch_to\n(.*\n)*.* in \w*batch_to_device": Advice(
        "the batch is an object with a to() of its own, which Lightning calls without non_blocking",
        "Return plain tensors, or a dict of them, from collate_fn, and give the DataLoader pin_memory=True: pinning "
        "alone leaves this sync. The step then gets a dict, and must read it by key.",
        "nothing",
        'def collate_fn(texts):\n    return dict(tokenizer(texts, padding=True, return_tensors="pt"))',
        copy=True,
    ),
    r".*grad_scaler\.py": Advice(
        "GradScaler reads back whether the gradients are finite",
        "Use a fused Adam or AdamW, which checks on the GPU, unless Lightning clips the gradients: it refuses the two "
        "together. It raises after loading a checkpoint from before it was fused. Or, on a GPU that has it, use "
        'bfloat16, which needs no scaler (precision="bf16-mixed").',
        "numerics",
        "optimizer = torch.optim.AdamW(parameters, fused=True)",
    ),
    r"torchmetrics/aggregation\.py in _cast_and_nan_check_input": _NAN_CHECK,
    r"(torchmetrics/.*\n)*torchmetrics/functional/classification/.* in \w+_validation": Advice(
        "torchmetrics checks its input",
        "Make the metric with validate_args=False, once you know that its labels are in range.",
        "nothing",
        'accuracy = torchmetrics.Accuracy("multiclass", num_classes=10, validate_args=False)',
    ),
    r"torch/distributions/(constraints\.py|distribution\.py in (.*\n.* in )?(__init__|_validate_sample))": Advice(
        "torch.distributions checks its arguments",
        "Pass validate_args=False. A NaN or a value out of range then raises no error.",
        "nothing",
        "normal = torch.distributions.Normal(mean, deviation, validate_args=False)",
    ),
    r"torch/nn/modules/transformer\.py in _detect_is_causal_mask": Advice(
        "the mask is read back, to see whether it is causal",
        "Say so yourself, with is_causal (tgt_is_causal in a decoder). Give True only for exactly the causal mask: "
        "any other would be ignored.",
        "nothing",
        "output = encoder(x, mask=causal_mask, is_causal=True)",
    ),
    r"torch/(distributed/utils|nn/parallel/scatter_gather)\.py.*\n(.*\n)*torch/nn/parallel/distributed\.py": Advice(
        "DDP copies its input to the GPU, and waits for the copy",
        "Move the batch to the GPU yourself before you call the model, with non_blocking=True and from a DataLoader "
        "with pin_memory=True.",
        "nothing",
        NonBlocking.advice.example,
        copy=True,
    ),
    r".*throughput_monitor\.py": Advice(
        "ThroughputMonitor synchronises to time each step",
        "Remove ThroughputMonitor once you have its figures.",
        "training",
    ),
    r"(\w*lightning\w*/.*\n)*.*lightning\w*/.*callbacks/(timer|model_checkpoint|early_stopping)\.py": Advice(
        "a Lightning callback reads a value back to decide whether to stop or save",
        'Have it check less often: every_n_train_steps for checkpoints, Timer(interval="epoch") for max_time. The job '
        "may then run past its time by up to an epoch.",
        "training",
    ),
    r"((accelerate|transformers)/.*\n)*accelerate/data_loader\.py": Advice(
        "Accelerate copies each batch to the GPU, and waits for the copy",
        "Let the copy run in the background, from pinned memory. With an Accelerator of your own, that is "
        "DataLoaderConfiguration(non_blocking=True), and pin_memory=True on the DataLoader.",
        "nothing",
        'arguments = TrainingArguments("out", dataloader_pin_memory=True, accelerator_config={"non_blocking": True})',
        copy=True,
    ),
    r"transformers/trainer\.py in (_run_epoch|_inner_training_loop)": Advice(
        "the Trainer checks each loss for NaN, to keep it out of the logged mean",
        "If no loss is ever NaN, turn the check off with logging_nan_inf_filter=False. One NaN then stays in every "
        "later logged loss. It can also get into eval_loss, and so change early stopping and the best checkpoint.",
        "training",
        'arguments = TrainingArguments("out", logging_nan_inf_filter=False)',
    ),
    r"transformers/trainer\.py in _maybe_log_save_evaluate": Advice(
        "the Trainer reads the loss back to log it",
        "Log less often: raise logging_steps.",
        "training",
        'arguments = TrainingArguments("out", logging_steps=200)',
    ),
}
_UPSTREAM = "No edit of yours is known to remove these. A newer {library} may, or a report to its maintainers."
# Hints for a sync that the library makes by itself. None is sure to help, so no saving is promised.
_LIBRARY_HINTS = {
    r".* in _broadcast_sigterm_tensor": "On several ranks Lightning reads a shared shutdown flag before each batch, "
    "and no setting turns that off.",
    r"(.*\n)*.*prediction_loop\.py": "Lightning copies the predictions that it keeps to the host. With "
    "return_predictions=False it keeps none, and a callback of yours can gather them on the GPU.",
    r"torch/distributed/fsdp/_runtime_utils\.py in _unshard": "FSDP holds the host back on purpose, to bound its "
    "memory. Leave that, unless there is memory to spare for limit_all_gathers=False.",
    r"transformers/(masking_utils|modeling_attn_mask_utils)\.py": "transformers reads the attention mask back, to see "
    "whether anything is masked. If no batch has padding, pass no attention_mask. Compiling the model skips the check.",
    r"torchmetrics/": "If you call the metric or compute() at each step, call only update() there, and compute() once "
    f"an epoch. A sync inside update() stays. {_UPSTREAM}",
    r"torch/optim/": "A fused=True or foreach=True form of the optimizer, where it has one, may not read values back.",
    r"torch/nn/modules/": f"Another option of that module, or lengths given as a list, may avoid it. {_UPSTREAM}",
}
_SETTING_PATTERNS = [(re.compile(pattern), advice) for pattern, advice in _SETTINGS.items()]


@lru_cache(maxsize=4096)
def owner_of(frames: tuple[str, ...]) -> LibraryFrame | None:
    """Returns the innermost library frame that does more than forward a call.

    Returns None if they all only forward it, which makes the sync the caller's own.
    """
    return next((frame for frame in _parse_frames(frames) if not _only_forwards_call(frame)), None)


@lru_cache(maxsize=4096)
def recognise(frames: tuple[str, ...]) -> Advice | None:
    """Returns the advice for a sync inside a library, or None if the frames alone don't decide it.

    `frames` are those between the sync and the user's line, innermost first.
    """
    owner, parsed = owner_of(frames), _parse_frames(frames)
    if not owner:
        printed = any(frame.function in ("__format__", "__repr__", "_str") for frame in parsed)
        return PRINT if printed or any(frame.path.startswith("torch/utils/tensorboard") for frame in parsed) else None
    if owner.package in (*_LOGGERS, *_ARRAY_USERS):
        return PRINT if owner.package in _LOGGERS else DOWNLOAD
    text = "\n".join(f"{frame.path} in {frame.function}" for frame in parsed if not _only_forwards_call(frame))
    if setting := next((advice for pattern, advice in _SETTING_PATTERNS if pattern.match(text)), None):
        return setting
    library = "lightning" if "lightning" in owner.package else owner.package
    words = next((words for pattern, words in _LIBRARY_HINTS.items() if re.match(pattern, text)), _UPSTREAM)
    return Advice(f"{library} makes the host wait for the GPU", words.format(library=library), library=library)


def for_versions(advice: Advice, versions: dict[str, str]) -> Advice:
    """Returns the advice, or a substitute if the job's version of the library is too old to follow it."""
    return _OLD_NAN_CHECK if advice is _NAN_CHECK and at_least(versions, "torchmetrics", "1.6.2") is False else advice


def at_least(versions: dict[str, str], library: str, version: str) -> bool | None:
    """Whether the job had this version of the library or a later one. None if the run didn't record its version."""
    try:
        return Version(versions[library]) >= Version(version)
    except (KeyError, InvalidVersion):
        return None


def _parse_frames(frames: tuple[str, ...]) -> list[LibraryFrame]:
    matches = [(depth, _FRAME.fullmatch(frame)) for depth, frame in enumerate(frames)]
    return [LibraryFrame(depth, each[1].replace("\\", "/"), int(each[2]), each[3]) for depth, each in matches if each]


def _only_forwards_call(frame: LibraryFrame) -> bool:
    """Whether the frame only does what its caller asked for, so that a sync in it is the caller's doing."""
    # A trace names builtins in angle brackets, and the standard library and generated code by a whole path.
    is_helper = frame.package in _FORWARDING_PACKAGES or not frame.package.isidentifier()
    return is_helper and not _TORCH_COMPONENT.match(frame.path)
