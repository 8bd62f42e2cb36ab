"""All that differs between the supported versions of Python, torch, Lightning and Transformers.

Importing it imports none of those libraries.
"""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from itertools import islice
from types import CodeType
from typing import Any

# Python 3.10 copies a frame's variables for each call of the hook, and writes them back afterwards. That keeps
# tensors alive, and can undo another thread's assignment.
PROFILE_HOOK_IS_HARMLESS = sys.version_info >= (3, 11)


def position_of(code: CodeType, offset: int) -> tuple[int, int, int, int] | None:
    """An instruction's first and last line, and its first and last column in bytes. Python 3.10 doesn't keep them."""
    if not hasattr(code, "co_positions") or offset < 0:
        return None
    position: Any = next(islice(code.co_positions(), offset // 2, None), [None])
    return None if None in position else position


def filters_in_force() -> tuple[Any, str]:
    """The object and attribute that hold the warning filters. From Python 3.14 on, that may be a context."""
    if getattr(sys.flags, "context_aware_warnings", False):
        context = warnings._get_context()  # type: ignore[attr-defined]
        if context._filters is not warnings.filters:
            return context, "_filters"
    return warnings, "filters"


def eager() -> AbstractContextManager[Any]:
    """Runs compiled code eagerly for now, from torch 2.6 on. A dispatch mode would make it do so for good."""
    import torch

    may_compile = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if may_compile else nullcontext()


def uses_tf32(backend: Any, operation: str | None = None) -> bool:
    """Of `cuda.matmul`, or of `cudnn` and "conv". Reading `allow_tf32` raises once `fp32_precision` has been set."""
    precision = getattr(getattr(backend, operation, None) if operation else backend, "fp32_precision", None)
    return bool(backend.allow_tf32 if precision is None else precision == "tf32")


def asks_for_ieee_precision() -> bool:
    """From torch 2.9, "highest" and allow_tf32 = False show as "ieee". Before that, they look like the default."""
    from torch import backends

    cudnn = backends.cudnn
    owners = [backends, backends.cuda.matmul, cudnn, getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None)]
    return any(getattr(owner, "fp32_precision", None) == "ieee" for owner in owners)


def assigns_scalars_on_device() -> bool:
    """From torch 2.15, `x[index] = number` uploads no number, and reads back no index that is a scalar on the GPU."""
    import torch
    from packaging.version import Version

    return Version(torch.__version__).release >= (2, 15)


def memory_fraction(device: Any) -> float:
    """The share of a GPU's memory to which the job has limited itself. Before torch 2.6 it can't be read."""
    import torch

    with suppress(AttributeError, RuntimeError):  # or a custom allocator has none
        return float(torch.cuda.get_per_process_memory_fraction(device))
    return 1.0


def end_capture(graph: Any, device: Any, pool: Any) -> None:
    """Where CUDA has rejected a capture, torch leaves its allocator and its generator as if that still went on."""
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a graph that is empty
            graph.capture_end()
    except RuntimeError:
        end = getattr(torch._C, "_cuda_endAllocateToPool", None) or torch._C._cuda_endAllocateCurrentStreamToPool  # type: ignore[attr-defined]
        with suppress(RuntimeError):  # a newer torch has done it
            end(device.index, pool)
        (harmless := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        harmless.capture_end()
        raise


def detaching_cupti_can_crash() -> bool:
    """Such crashes have been reported below CUDA 12.6."""
    from torch.version import cuda

    return cuda is not None and tuple(map(int, cuda.split(".")[:2])) < (12, 6)


def callback_bases() -> tuple[type, ...]:
    """Lightning's `Callback` in each of its namespaces: older Trainers accept only that of their own."""
    bases = []
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(import_module(namespace).Callback)
        except ImportError:
            if namespace == "pytorch_lightning" and not bases:
                raise
    return tuple(bases)


def is_a(value: Any, class_name: str) -> bool:
    """`isinstance` by name, as each of Lightning's two namespaces has its own classes."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def epoch_method(trainer: Any) -> str | None:
    """The method of a Hugging Face Trainer that runs one epoch. Older ones have none."""
    return "_run_epoch" if hasattr(trainer, "_run_epoch") else None


def library_versions() -> dict[str, str]:
    """Of the imported libraries for which the advice depends on the version."""
    from torch.torch_version import TorchVersion

    modules = {"pytorch_lightning": "lightning", "lightning": "lightning", "torchmetrics": "torchmetrics"}
    versions: dict[str, str] = {}
    for module, name in modules.items():
        if isinstance(version := getattr(sys.modules.get(module), "__version__", None), str):
            # Either of Lightning's two packages may be the Trainer's, so the older one counts.
            versions[name] = min(version, versions.get(name, version), key=TorchVersion)
    return versions
